package front

import (
	"context"
	"crypto/x509"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/fleetpki/fleetpki/proxy/internal/worker"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/proxy/internal/replica"
)

var quiet = worker.Env{Logger: slog.New(slog.DiscardHandler), OnChange: func() {}}

// reportOf starts nothing, so no address is ever dialled.
func reportOf(t *testing.T, text string, updates ...replica.Update) *pb.Report {
	t.Helper()
	upstream, err := ParseUpstream(text)
	require.NoError(t, err)
	f := New(Options{Upstream: upstream, Revision: 1, Env: quiet})
	report := &pb.Report{Revision: 1}
	for _, update := range updates {
		f.Observe(update)
		report.Revision = update.Revision
	}
	f.Amend(report)
	return report
}

func TestMalformedUpstreamsAreRefused(t *testing.T) {
	for _, text := range []string{"localhost:8140", "http://", "ftp://localhost", "http://a@localhost", "http://localhost:0", "http://localhost:65536", "http://localhost/puppet", "http://localhost?a", "http://[::1"} {
		_, err := ParseUpstream(text)
		assert.ErrorContains(t, err, "--puppet-upstream", text)
	}
}

func TestPlainHTTPIsForLoopbackOnly(t *testing.T) {
	for text, taken := range map[string]bool{
		"http://127.0.0.2:1/": true, "http://[::1]:1": true, "http://LOCALHOST": true, "https://192.0.2.1": true,
		"http://192.0.2.1": false, "HTTP://0.0.0.0:1": false, "http://localhost.example.test": false,
	} {
		_, err := ParseUpstream(text)
		assert.Equal(t, taken, err == nil, text)
	}
}

func TestARevisionIsHeldBackUntilItsSweep(t *testing.T) {
	assert.EqualValues(t, 1, reportOf(t, "http://localhost", replica.Update{Revision: 2, Reset: true}).GetRevision())
}

func TestACertificateOffTheRecordIsAnAgentsUnlessItNamesARole(t *testing.T) {
	assert.True(t, isAgent(state.Peer{Certificate: &x509.Certificate{}}))
	assert.False(t, isAgent(state.Peer{Certificate: &x509.Certificate{URIs: []*url.URL{{Scheme: "fleetpki", Host: "admin"}}}}))
}

// trickle sends a piece each second, and keeps to a deadline as a connection would.
type trickle struct {
	text     io.Reader
	piece    int
	deadline time.Time
}

func (r *trickle) Read(p []byte) (int, error) {
	if time.Sleep(time.Second); time.Now().After(r.deadline) {
		return 0, os.ErrDeadlineExceeded
	}
	return r.text.Read(p[:min(len(p), r.piece)])
}

func TestAnUploadMayBeLongButNotATrickle(t *testing.T) {
	for piece, want := range map[int]error{2000: nil, 10: os.ErrDeadlineExceeded} {
		synctest.Test(t, func(t *testing.T) {
			client := &trickle{text: strings.NewReader(strings.Repeat("x", 1<<20)), piece: piece}
			body := &pacedBody{ReadCloser: io.NopCloser(client), credit: clientPatience, setDeadline: func(at time.Time) error {
				client.deadline = at
				return nil
			}}
			_, err := io.Copy(io.Discard, body)
			require.ErrorIs(t, err, want)
			assert.Equal(t, want != nil, body.broken.Load())
		})
	}
}

func TestAgentsWaitOnlyForACompilerThatMayBeRestarting(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		upstream, err := ParseUpstream("http://127.0.0.1:1")
		require.NoError(t, err)
		f := New(Options{Upstream: upstream, Env: quiet, Gate: NewGate()})
		f.transport.DialContext = func(context.Context, string, string) (net.Conn, error) { return nil, net.ErrClosed }
		advice := func(path, userAgent string) string {
			request, reply := httptest.NewRequest(http.MethodGet, path, nil), httptest.NewRecorder()
			request.Header.Set("User-Agent", userAgent)
			f.Forward(reply, request, state.Peer{})
			require.Equal(t, http.StatusServiceUnavailable, reply.Code)
			return reply.Header().Get("Retry-After")
		}
		const node = "/puppet/v3/node/web1"
		assert.Equal(t, "20", advice(node, "Puppet/8.10.0"))
		assert.Empty(t, advice(node, "Puppet/7.23.0"))
		assert.Empty(t, advice("/status/v1/simple/server", "Puppet/8.10.0"), "the agent has other servers to try")
		time.Sleep(longestRestart)
		assert.Empty(t, advice(node, "Puppet/8.10.0"))
		f.answered()
		assert.Equal(t, "20", advice(node, "Puppet/8.10.0"))
	})
}
