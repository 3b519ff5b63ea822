package front

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/state"
)

// gated is a front whose compiler only counts its calls, and takes so long to fail each.
type gated struct {
	*Front
	calls   atomic.Int32
	revoked atomic.Bool
}

func newGated(t *testing.T, takes time.Duration) *gated {
	t.Helper()
	upstream, err := ParseUpstream("http://127.0.0.1:1")
	require.NoError(t, err)
	g := &gated{}
	g.Front = New(Options{Upstream: upstream, Env: quiet, Gate: NewGate(), Identify: func(context.Context, *tls.ConnectionState) (state.Peer, error) {
		if g.revoked.Load() {
			return state.Peer{}, errors.New("revoked")
		}
		return state.Peer{}, nil
	}})
	g.transport.DialContext = func(context.Context, string, string) (net.Conn, error) {
		g.calls.Add(1)
		time.Sleep(takes)
		return nil, net.ErrClosed
	}
	return g
}

// ask returns once the request has gone as far as it can for now.
func (g *gated) ask(ctx context.Context, path string) *httptest.ResponseRecorder {
	reply := httptest.NewRecorder()
	go g.Forward(reply, httptest.NewRequestWithContext(ctx, http.MethodGet, "https://puppet"+path, nil), state.Peer{})
	synctest.Wait()
	return reply
}

const catalogPath = "/puppet/v3/catalog/web1"

func TestAReloadWaitsForRequestsUnderWayButNotForEver(t *testing.T) {
	for takes, waits := range map[time.Duration]time.Duration{time.Second: time.Second, time.Minute: drainPatience} {
		synctest.Test(t, func(t *testing.T) {
			g, began := newGated(t, takes), time.Now()
			g.ask(t.Context(), catalogPath)
			g.opts.Gate.Shut(t.Context())()
			assert.Equal(t, waits, time.Since(began))
			time.Sleep(takes)
		})
	}
}

func TestRequestsWaitForAReload(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := newGated(t, 0)
		open := g.opts.Gate.Shut(t.Context())
		g.ask(t.Context(), catalogPath)
		leaving, leave := context.WithCancel(t.Context())
		g.ask(leaving, catalogPath)
		leave()
		synctest.Wait()
		assert.Zero(t, g.calls.Load())
		g.ask(t.Context(), "/status/v1/simple/server")
		assert.EqualValues(t, 1, g.calls.Load(), "a health check does not wait")
		open()
		synctest.Wait()
		assert.EqualValues(t, 2, g.calls.Load())
	})
}

func TestAHostRevokedWhileItWaitsIsNotPassedOn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := newGated(t, 0)
		open := g.opts.Gate.Shut(t.Context())
		reply := g.ask(t.Context(), catalogPath)
		g.revoked.Store(true)
		open()
		synctest.Wait()
		assert.Equal(t, http.StatusForbidden, reply.Code)
		assert.Zero(t, g.calls.Load())
	})
}
