// Package metrics serves Prometheus metrics, liveness and readiness. It is the
// only package that knows Prometheus. No label holds text that a caller chose.
package metrics

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/fleetpki/fleetpki/internal/base/version"
	"github.com/fleetpki/fleetpki/internal/link/listener"
)

const (
	// scrapeTimeout is below Prometheus's own, so that a stalled store shows as such.
	scrapeTimeout = 5 * time.Second
	// maxScrapes bounds the work that a port without authentication can cause.
	maxScrapes = 4
)

// buckets run from 0.1 ms, a signature with an EC key, to 26 s, a slow catalog.
var buckets = prometheus.ExponentialBuckets(0.0001, 4, 10)

var (
	buildInfo = newGauge("build_info", "Always 1; the labels say what is running.", "role", "version", "goversion")
	ready     = newGauge("ready", "Whether /readyz succeeds.")
)

// Monitor is the monitoring port of one server. A nil Monitor is switched off:
// it wraps nothing and hands out no hooks, and so costs nothing.
type Monitor struct {
	registry  *prometheus.Registry
	requests  *prometheus.CounterVec
	durations *prometheus.HistogramVec
	logger    *slog.Logger
	isReady   atomic.Pointer[func() bool]
	stop      func()
}

// Start serves on address until Close, so that it also answers while its server
// starts and stops. The end of ctx only ends readiness. An empty address gives nil.
func Start(ctx context.Context, address, role string, logger *slog.Logger) (*Monitor, error) {
	if address == "" {
		return nil, nil
	}
	port, err := listener.Listen(ctx, address, "--metrics-listen")
	if err != nil {
		return nil, err
	}
	m := newMonitor(ctx, role, logger)
	serving, cancel := context.WithCancel(context.WithoutCancel(ctx))
	ended := make(chan struct{})
	m.stop = func() {
		cancel()
		<-ended
	}
	go func() {
		defer close(ended)
		if err := listener.ServeHTTP(serving, port, m.handler(ctx), m.logger); err != nil {
			m.logger.Error("the metrics port no longer answers", "error", err)
		}
	}()
	m.logger.Info("serving metrics", "address", port.Addr().String())
	return m, nil
}

func newMonitor(running context.Context, role string, logger *slog.Logger) *Monitor {
	if logger == nil {
		logger = slog.New(slog.DiscardHandler)
	}
	m := &Monitor{
		registry: prometheus.NewRegistry(),
		logger:   logger,
		requests: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "fleetpki_requests_total", Help: "Requests that have ended.",
		}, []string{"api", "route", "outcome", "code"}),
		durations: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "fleetpki_request_duration_seconds", Help: "How long requests took, gRPC streams aside.", Buckets: buckets,
		}, []string{"api", "route"}),
	}
	m.registry.MustRegister(m.requests, m.durations,
		collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}),
		atScrape(func(s scrape) {
			s.set(buildInfo, 1, role, version.String(), runtime.Version())
			s.flag(ready, m.ready(running))
		}))
	return m
}

// Close gives up the port.
func (m *Monitor) Close() {
	if m != nil {
		m.stop()
	}
}

func (m *Monitor) ready(running context.Context) bool {
	isReady := m.isReady.Load()
	return isReady != nil && running.Err() == nil && !listener.Stopping(running) && (*isReady)()
}

func (m *Monitor) handler(running context.Context) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(m.registry, promhttp.HandlerOpts{
		ErrorLog: slog.NewLogLogger(m.logger.Handler(), slog.LevelDebug), MaxRequestsInFlight: maxScrapes,
	}))
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "alive") })
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if !m.ready(running) {
			http.Error(w, "not ready", http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ready")
	})
	// A client that stops reading must not keep its place among the scrapes.
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		control, deadline := http.NewResponseController(w), time.Now().Add(3*scrapeTimeout)
		_, _ = control.SetReadDeadline(deadline), control.SetWriteDeadline(deadline)
		mux.ServeHTTP(w, r)
	})
}
