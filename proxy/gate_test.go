//go:build unix

package proxy_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func TestARequestInFrontModeOutlastsAReload(t *testing.T) {
	t.Parallel()
	reloading, finish := filepath.Join(t.TempDir(), "reloading"), filepath.Join(t.TempDir(), "finish")
	upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if durable.Exists(reloading) {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	}))
	t.Cleanup(upstream.Close)
	m := newMirror(t, fleettest.StartAuthority(t))
	m.config.PuppetUpstream, m.config.PuppetProbe = upstream.URL, ""
	m.config.PuppetReload = fmt.Sprintf("touch %q; until [ -e %q ]; do sleep 0.05; done; rm %[1]q", reloading, finish)
	m.putKey(fleettest.NewKey(t))
	m.start()
	eventually(t, "the reload begins", func() bool { return durable.Exists(reloading) })

	agent := m.dial()
	agent.write("POST /puppet/v3/catalog/web1 HTTP/1.1\nHost: puppet\nContent-Length: 5\n\nfacts")
	assert.Equal(t, http.StatusServiceUnavailable, m.Get("/status/v1/simple/server").Status, "a balancer is told at once")
	writeFile(t, finish, "")
	assert.Equal(t, http.StatusOK, agent.ask(""))
}
