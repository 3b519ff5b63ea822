package metrics

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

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
