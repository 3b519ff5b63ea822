package metrics

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"runtime"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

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

// The outcomes mean the same in every API, so that one alert covers all.
const (
	succeeded   = "ok"
	refused     = "refused"     // the caller's doing
	unavailable = "unavailable" // something that the server needs is away
	failed      = "failed"
	aborted     = "aborted" // cut off before the reply was whole
)

// HTTP counts and times the requests of next. route must return one of a fixed set of names.
func (m *Monitor) HTTP(api string, route func(*http.Request) string, next http.Handler) http.Handler {
	if m == nil {
		return next
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		name, reply, start := route(r), &recorder{ResponseWriter: w}, time.Now()
		outcome, code := aborted, "none"
		defer func() {
			m.requests.WithLabelValues(api, name, outcome, code).Inc()
			m.durations.WithLabelValues(api, name).Observe(time.Since(start).Seconds())
		}()
		next.ServeHTTP(reply, r)
		sent := cmp.Or(reply.status, http.StatusOK)
		outcome, code = httpOutcome(sent), strconv.Itoa(sent)
	})
}

func httpOutcome(code int) string {
	switch {
	case code < http.StatusBadRequest:
		return succeeded
	case code < http.StatusInternalServerError:
		return refused
	case code == http.StatusBadGateway, code == http.StatusServiceUnavailable, code == http.StatusGatewayTimeout:
		return unavailable
	default:
		return failed
	}
}

// recorder notes the final status of a reply.
type recorder struct {
	http.ResponseWriter
	status int
}

func (r *recorder) WriteHeader(code int) {
	if r.status == 0 && (code >= http.StatusOK || code == http.StatusSwitchingProtocols) {
		r.status = code
	}
	r.ResponseWriter.WriteHeader(code)
}

// RecordStatus is for a handler that has taken over the connection, and writes its reply itself.
func (r *recorder) RecordStatus(code int) { r.status = code }

// Unwrap keeps deadlines, flushing and WebSockets working.
func (r *recorder) Unwrap() http.ResponseWriter { return r.ResponseWriter }

// GRPC returns the options that count a server's calls. They run before its
// chained interceptors, and only for methods that exist.
func (m *Monitor) GRPC() []grpc.ServerOption {
	if m == nil {
		return nil
	}
	return []grpc.ServerOption{grpc.UnaryInterceptor(m.unary), grpc.StreamInterceptor(m.stream)}
}

func (m *Monitor) unary(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	start := time.Now()
	reply, err := handler(ctx, request)
	m.durations.WithLabelValues("grpc", grpcRoute(info.FullMethod)).Observe(time.Since(start).Seconds())
	m.countCall(ctx, info.FullMethod, err)
	return reply, err
}

func (m *Monitor) stream(service any, s grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	err := handler(service, s)
	m.countCall(s.Context(), info.FullMethod, err)
	return err
}

func (m *Monitor) countCall(ctx context.Context, method string, err error) {
	code := status.Code(err)
	// A use case reports that its caller has left as it reports an outage.
	if code == codes.Unavailable && errors.Is(ctx.Err(), context.Canceled) {
		code = codes.Canceled
	}
	m.requests.WithLabelValues("grpc", grpcRoute(method), grpcOutcome(code), code.String()).Inc()
}

// grpcRoute turns /fleetpki.v1.AdminService/Sign into AdminService/Sign.
func grpcRoute(method string) string { return method[strings.LastIndexByte(method, '.')+1:] }

func grpcOutcome(code codes.Code) string {
	switch code {
	case codes.OK:
		return succeeded
	case codes.Canceled:
		return aborted
	case codes.Unavailable, codes.DeadlineExceeded:
		return unavailable
	case codes.Internal, codes.Unknown, codes.DataLoss:
		return failed
	default:
		return refused
	}
}
