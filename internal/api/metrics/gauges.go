package metrics

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/flow"
)

func newGauge(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("fleetpki_"+name, help, labels, nil)
}

// atScrape collects gauges by reading their source, so none is stale and nothing has to update them.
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

var (
	storeUp  = newGauge("store_up", "Whether this scrape could read the store. If not, the gauges that come from it are absent.")
	revision = newGauge("revision", "The last change in the log.")
	warnings = newGauge("warnings", "The authority's findings about its CAs, its policy files and a restore.")
	hosts    = newGauge("hosts", "Names in each state.", "kind", "state")
	waiting  = newGauge("waiting", "Names that wait for a decision.", "kind")

	findings    = newGauge("findings", "Findings in `fleetpki status`.", "code", "level", "frontend")
	hostsEnding = newGauge("hosts_expiring", "Signed hosts whose certificates end within three weeks.")
	hostsEnded  = newGauge("hosts_expired", "Signed hosts whose certificates have ended.")

	caExpiry   = newGauge("ca_expiry_timestamp_seconds", "When a CA's certificate ends.", "issuer", "position")
	crlExpiry  = newGauge("crl_expiry_timestamp_seconds", "The nextUpdate of a CA's CRL.", "issuer", "position")
	crlTTL     = newGauge("crl_ttl_seconds", "The --crl-ttl that a CA's CRL was signed for, if any.", "issuer", "position")
	crlEntries = newGauge("crl_entries", "Certificates on a CA's CRL.", "issuer", "position")

	frontendConnected = newGauge("frontend_connected", "Whether a frontend follows the log.", "frontend")
	frontendLag       = newGauge("frontend_lag_changes", "Changes that a frontend has yet to enforce.", "frontend")
	frontendInStep    = newGauge("frontend_in_step", "Whether a frontend last reported the authority's chain, CRLs and Salt keys.", "frontend")
	frontendProblems  = newGauge("frontend_problems", "Problems that a frontend last reported.", "frontend")
	frontendExpiry    = newGauge("frontend_expiry_timestamp_seconds", "When a frontend's certificate for calling the authority ends.", "frontend")
)

// Timers returns the hooks to tell how long each signature and each commit took.
func (m *Monitor) Timers() (signed, committed func(time.Duration)) {
	if m == nil {
		return nil, nil
	}
	return m.timer("fleetpki_signing_duration_seconds", "How long a CA's key took over a certificate, CRL or OCSP signature."),
		m.timer("fleetpki_commit_duration_seconds", "How long a change took from joining the queue to being durable or refused.")
}

func (m *Monitor) timer(name, help string) func(time.Duration) {
	histogram := prometheus.NewHistogram(prometheus.HistogramOpts{Name: name, Help: help, Buckets: buckets})
	m.registry.MustRegister(histogram)
	return func(took time.Duration) { histogram.Observe(took.Seconds()) }
}

// WatchAuthority has each scrape report an authority's status.
func (m *Monitor) WatchAuthority(isReady func() bool, status func(context.Context) (*pb.StatusResponse, error)) {
	if m == nil {
		return
	}
	var failures flow.LogQuota
	m.registry.MustRegister(atScrape(func(s scrape) {
		ctx, cancel := context.WithTimeout(context.Background(), scrapeTimeout)
		defer cancel()
		current, err := status(ctx)
		s.flag(storeUp, err == nil)
		if err != nil {
			failures.Spend(m.logger).Warn("a scrape could not read the store", "error", err)
			return
		}
		s.set(revision, float64(current.GetRevision()))
		s.set(warnings, float64(len(current.GetWarnings())))
		s.counts(current.GetCounts())
		s.issuers(current.GetIssuers())
		s.frontends(current.GetFrontends())
		for labels, count := range countFindings(current.GetFindings(), current.GetFrontends()) {
			s.set(findings, count, labels[:]...)
		}
		if expiry := current.GetHostExpiry(); expiry != nil {
			s.set(hostsEnding, float64(expiry.GetEnding()))
			s.set(hostsEnded, float64(expiry.GetEnded()))
		}
	}))
	m.isReady.Store(&isReady)
}

func (s scrape) counts(counts []*pb.Count) {
	for _, count := range counts {
		kind, state := display.Word(count.GetKind()), display.Word(count.GetState())
		s.set(hosts, float64(count.GetNames()), kind, state)
		if count.GetState() == pb.State_STATE_REQUESTED || count.GetState() == pb.State_STATE_PENDING {
			s.set(waiting, float64(count.GetNames()), kind)
		}
	}
}

// countFindings counts by code, level and frontend. No other subject becomes a label, since hosts choose their names.
func countFindings(found []*pb.HealthFinding, frontends []*pb.FrontendStatus) map[[3]string]float64 {
	counts := map[[3]string]float64{}
	for _, f := range found {
		labels := [3]string{f.GetCode(), display.Word(f.GetLevel())}
		if slices.ContainsFunc(frontends, func(frontend *pb.FrontendStatus) bool { return frontend.GetName() == f.GetSubject() }) {
			labels[2] = f.GetSubject()
		}
		counts[labels]++
	}
	return counts
}

// issuers go by their id, because a CA's subject often holds a host name.
func (s scrape) issuers(issuers []*pb.IssuerStatus) {
	for _, issuer := range issuers {
		position := "intermediate"
		if issuer.GetRoot() {
			position = "root"
		}
		s.set(caExpiry, float64(issuer.GetNotAfter().GetSeconds()), issuer.GetId(), position)
		s.set(crlEntries, float64(issuer.GetRevoked()), issuer.GetId(), position)
		if ttl := issuer.GetCrlTtl(); ttl != nil {
			s.set(crlTTL, ttl.AsDuration().Seconds(), issuer.GetId(), position)
		}
		// An outside CA's CRL may have no end.
		if end := issuer.GetCrlNextUpdate().GetSeconds(); end > 0 {
			s.set(crlExpiry, float64(end), issuer.GetId(), position)
		}
	}
}

func (s scrape) frontends(frontends []*pb.FrontendStatus) {
	for _, f := range frontends {
		s.flag(frontendConnected, f.GetConnected(), f.GetName())
		s.set(frontendLag, float64(f.GetLag()), f.GetName())
		s.flag(frontendInStep, f.GetSameChain() && f.GetSameCrls() && f.GetSameKeys(), f.GetName())
		s.set(frontendProblems, float64(len(f.GetReport().GetProblems())), f.GetName())
		if end := f.GetNotAfter(); end != nil && f.GetPool() == nil { // In a pool the end is always near.
			s.set(frontendExpiry, float64(end.GetSeconds()), f.GetName())
		}
	}
}

var (
	replicaLinkUp   = newGauge("replica_link_up", "Whether this frontend follows the authority's log.")
	replicaRevision = newGauge("replica_revision", "The last change that this frontend has in force.")
	replicaProblems = newGauge("replica_problems", "Problems that this frontend has with its replica and mirrors.")
	replicaFindings = newGauge("replica_findings", "Findings in `fleetpki status` with this frontend's directory.", "code", "level")
)

// Frontend is a frontend as it sees itself.
type Frontend interface {
	Ready() bool
	Own() *pb.OwnStatus
}

// WatchFrontend has each scrape report on f.
func (m *Monitor) WatchFrontend(f Frontend) {
	if m == nil {
		return
	}
	m.registry.MustRegister(atScrape(func(s scrape) {
		own := f.Own()
		s.flag(replicaLinkUp, own.GetConnected())
		s.set(replicaRevision, float64(own.GetReport().GetRevision()))
		s.set(replicaProblems, float64(len(own.GetReport().GetProblems())))
		for labels, count := range countFindings(own.GetFindings(), nil) {
			s.set(replicaFindings, count, labels[:2]...)
		}
	}))
	m.isReady.Store(new(f.Ready))
}
