//go:build interop && linux

package interop

import (
	"net/http"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// testImportAndExport moves a CA from Puppet Server to fleetpki and back. Each
// takes over the other's port, so that agents have nothing to change.
func testImportAndExport(t *testing.T, upstream []string) {
	stock := newPuppetServer(t, "puppet.example.test")
	cadir := stock.path("ca")
	stock.configure(t, cadir)
	puppetserverCA(t, stock.path("conf/puppet.conf"), "setup").ok(t)
	stock.startAsCA(t, cadir)
	veteran := stock.enrolAgent(t, newAgent(t, "veteran.example.test", stock.port, shortKey).withRole(t, "web"))
	veteran.appliesCatalog(t, "web")
	cleaned := stock.enrolAgent(t, newAgent(t, "cleaned.example.test", stock.port, shortKey))
	stock.administer(t, http.MethodPut, "clean", `{"certnames":["`+cleaned.name+`"]}`)
	require.Equal(t, http.StatusOK, stock.api().submit(t, "waiting1").status)
	stock.kill(t)
	agentFiles, caFiles := digests(t, veteran.ssl("")), digests(t, cadir)

	dir := filepath.Join(t.TempDir(), "authority")
	fleetpki(t, dir, "import", "puppet", cadir).ok(t)
	assert.Equal(t, caFiles, digests(t, cadir))
	f := serveFleet(t, dir)
	assert.Equal(t, map[string]string{stock.name: "signed", veteran.name: "signed", "waiting1": "requested"}, f.states(t))
	front := f.addFrontendOn(t, stock.port, stock.name, upstream...)
	veteran.appliesCatalog(t, "web")
	cleaned.isRefused(t, "revoked")
	ours := f.enrolAgent(t, newAgent(t, "ours.example.test", stock.port, shortKey).withRole(t, "db"))
	revoked := f.enrol(t, front, "revoked1")
	f.cli(t, "revoke", "revoked1").ok(t)
	leaver := f.enrolAgent(t, newAgent(t, "leaver.example.test", stock.port, shortKey))
	f.cli(t, "revoke", leaver.name).ok(t)
	leaver.isRefused(t, "revoked")

	exported := filepath.Join(t.TempDir(), "ca")
	f.cli(t, "export", "puppet", exported).ok(t)
	front.stop(t)
	f.authority.stop(t)
	stock.startAsCA(t, exported)
	veteran.appliesCatalog(t, "web")
	assert.Equal(t, agentFiles, digests(t, veteran.ssl("")))
	ours.appliesCatalog(t, "db")
	assert.True(t, stock.api().revokes(t, revoked))
	assert.True(t, stock.api().revokes(t, readFile(t, cleaned.certificateFile())))
	assert.Contains(t, stock.administer(t, http.MethodGet, "certificate_statuses/any?state=requested", ""), "waiting1")

	newcomer := stock.enrolAgent(t, newAgent(t, "newcomer.example.test", stock.port, shortKey))
	stock.administer(t, http.MethodPut, "certificate_status/"+ours.name, `{"desired_state":"revoked"}`)
	stock.waitUntilServed(t, ours, false)
	opensslVerify(t, ours.certificateFile(), stock.api()).fails(t, "certificate revoked")
	stock.api().dial(t, newcomer).catalog(t, newcomer.name, nil, http.StatusOK)
	for _, earlier := range []*agent{veteran, cleaned, ours} {
		assert.NotEqual(t, earlier.certificate(t).SerialNumber, newcomer.certificate(t).SerialNumber)
	}
}

func (p *puppetServer) enrolAgent(t *testing.T, a *agent) *agent {
	t.Helper()
	// On a connection that is kept open, the agent stalls for half a minute after
	// Puppet Server has taken its request.
	a.puppet(t, "ssl", "submit_request", "--http_keepalive_timeout", "0").ok(t)
	p.administer(t, http.MethodPut, "certificate_status/"+a.name, `{"desired_state":"signed"}`)
	a.bootstrap(t).ok(t)
	return a
}

// administer calls the server's CA with the server's own certificate, as
// `puppetserver ca` does. That tool can stall for half a minute on each change.
func (p *puppetServer) administer(t *testing.T, method, path, body string) string {
	t.Helper()
	self := &agent{name: p.name, dir: p.dir}
	r, err := p.api().dial(t, self).try(t, method, "/puppet-ca/v1/"+path, body, http.Header{"Content-Type": {"application/json"}})
	require.NoError(t, err)
	require.Contains(t, []int{http.StatusOK, http.StatusNoContent}, r.status, r.body)
	return r.body
}
