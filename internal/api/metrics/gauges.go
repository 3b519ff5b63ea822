package metrics

import (
	"strings"

	"github.com/prometheus/client_golang/prometheus"
)

func newGauge(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("fleetpki_"+name, help, labels, nil)
}

// atScrape collects gauges by reading their source, so none is stale and none needs upkeep.
type atScrape func(scrape)

// Describe names nothing, since which gauges there are depends on the state.
func (atScrape) Describe(chan<- *prometheus.Desc) {}

func (read atScrape) Collect(to chan<- prometheus.Metric) { read(to) }

type scrape chan<- prometheus.Metric

func (s scrape) set(gauge *prometheus.Desc, value float64, labels ...string) {
	for i, label := range labels {
		labels[i] = strings.ToValidUTF8(label, "\uFFFD")
	}
	s <- prometheus.MustNewConstMetric(gauge, prometheus.GaugeValue, value, labels...)
}

func (s scrape) flag(gauge *prometheus.Desc, on bool, labels ...string) {
	value := 0.0
	if on {
		value = 1
	}
	s.set(gauge, value, labels...)
}
