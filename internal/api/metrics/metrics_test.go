package metrics

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

func get(handler http.Handler, path string) *httptest.ResponseRecorder {
	reply := httptest.NewRecorder()
	handler.ServeHTTP(reply, httptest.NewRequest(http.MethodGet, path, nil))
	return reply
}

func oneRoute(*http.Request) string { return "r" }

func TestOffAddsNothing(t *testing.T) {
	m, err := Start(t.Context(), "", "authority", nil)
	require.NoError(t, err)
	defer m.Close()
	next := http.NewServeMux()
	assert.Same(t, next, m.HTTP("puppet", oneRoute, next))
	assert.Empty(t, m.GRPC())
	signed, committed := m.Timers()
	assert.Nil(t, signed)
	assert.Nil(t, committed)
}

func TestHTTPOutcomes(t *testing.T) {
	for want, sent := range map[string][]int{
		`code="200",outcome="ok"`:          nil,
		`code="101",outcome="ok"`:          {101},
		`code="404",outcome="refused"`:     {100, 404},
		`code="500",outcome="failed"`:      {500},
		`code="503",outcome="unavailable"`: {503},
	} {
		m := newMonitor(t.Context(), "authority", nil)
		get(m.HTTP("puppet", oneRoute, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			for _, code := range sent {
				w.WriteHeader(code)
			}
			assert.NoError(t, http.NewResponseController(w).Flush())
		})), "/")
		assert.Contains(t, get(m.handler(t.Context()), "/metrics").Body.String(), want+`,route="r"} 1`)
	}
}

func TestACallerWhoLeavesIsNoOutage(t *testing.T) {
	left, leave := context.WithCancel(t.Context())
	leave()
	for want, ctx := range map[string]context.Context{"aborted": left, "unavailable": t.Context()} {
		m := newMonitor(t.Context(), "authority", nil)
		m.countCall(ctx, "/fleetpki.v1.AuditService/Trail", status.Error(codes.Unavailable, "it ended"))
		assert.Contains(t, get(m.handler(t.Context()), "/metrics").Body.String(), `outcome="`+want+`",route="AuditService/Trail"} 1`)
	}
}

func TestAPanicIsCountedAndPassedOn(t *testing.T) {
	m := newMonitor(t.Context(), "authority", nil)
	handler := m.HTTP("puppet", oneRoute, http.HandlerFunc(func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }))
	assert.Panics(t, func() { get(handler, "/") })
	assert.Contains(t, get(m.handler(t.Context()), "/metrics").Body.String(), `outcome="aborted",route="r"} 1`)
}

func TestGaugesAndReadinessFollowTheAuthority(t *testing.T) {
	running, stop := context.WithCancel(t.Context())
	defer stop()
	m := newMonitor(running, "authority", nil)
	port := m.handler(running)
	assert.Equal(t, http.StatusServiceUnavailable, get(port, "/readyz").Code)

	var failure error
	m.WatchAuthority(func() bool { return true }, func(context.Context) (*pb.StatusResponse, error) {
		return &pb.StatusResponse{Issuers: []*pb.IssuerStatus{{Id: "ab", Revoked: 3}}}, failure
	})
	assert.Equal(t, http.StatusOK, get(port, "/readyz").Code)
	body := get(port, "/metrics").Body.String()
	assert.Contains(t, body, `fleetpki_crl_entries{issuer="ab",position="intermediate"} 3`)
	assert.NotContains(t, body, "fleetpki_crl_expiry", "a CRL without an end must not look expired")

	failure = errors.New("the database is away")
	body = get(port, "/metrics").Body.String()
	assert.Contains(t, body, "fleetpki_store_up 0")
	assert.NotContains(t, body, "fleetpki_crl_entries")

	stop()
	assert.Equal(t, http.StatusServiceUnavailable, get(port, "/readyz").Code)
	assert.Equal(t, http.StatusOK, get(port, "/healthz").Code)
}
