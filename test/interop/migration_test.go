//go:build interop && linux

package interop

import (
	"crypto/tls"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// testImportAndExport moves a CA from Puppet Server to fleetpki, extends and rotates it there,
// and moves it back. Each takes over the other's port, so that agents have no setting to change.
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
	leaver := f.enrolAgent(t, newAgent(t, "leaver.example.test", stock.port, shortKey))
	f.cli(t, "revoke", leaver.name).ok(t)
	leaver.isRefused(t, "revoked")
	assert.Equal(t, agentFiles, digests(t, veteran.ssl("")))

	// Puppet Server has written the serial of its CA into the veteran's certificate.
	f.cli(t, "ca", "extend", "--ttl", "25y").ok(t)
	f.refreshTrust(t, front, veteran)
	veteran.appliesCatalog(t, "web")
	early := filepath.Join(t.TempDir(), "ca")
	f.cli(t, "export", "puppet", early).ok(t)
	want := map[string]string{veteran.certificateFile(): valid, cleaned.certificateFile(): revoked, leaver.certificateFile(): revoked}
	assert.Equal(t, want, opensslVerdicts(t, cadirTrust(early), slices.Collect(maps.Keys(want))...))

	f.rotateUnder(t, front, veteran, stock.name)
	ours := f.enrolAgent(t, newAgent(t, "ours.example.test", stock.port, shortKey).withRole(t, "db"))
	revoked1 := f.enrol(t, front, "revoked1")
	f.cli(t, "revoke", "revoked1").ok(t)

	exported := filepath.Join(t.TempDir(), "ca")
	f.cli(t, "export", "puppet", exported).ok(t)
	front.stop(t)
	f.authority.stop(t)
	// The server's own certificate went with the old CA. Without an ssldir it makes itself another.
	require.NoError(t, os.RemoveAll(stock.path("ssl")))
	stock.startAsCA(t, exported)
	// It writes its issuer's name anew, and Go compares names by their bytes. The agents do verify it.
	stock.tls = &tls.Config{ServerName: "localhost", InsecureSkipVerify: true}
	agentFiles = digests(t, veteran.ssl(""))
	veteran.appliesCatalog(t, "web")
	assert.Equal(t, agentFiles, digests(t, veteran.ssl("")))
	ours.appliesCatalog(t, "db")
	assert.True(t, stock.api().revokes(t, revoked1))
	opensslVerify(t, cleaned.certificateFile(), stock.api()).fails(t, "unable to get local issuer")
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

// rotateUnder takes a whole rotation, with a run of the agent after each step. The
// agent moves to the new CA, and the other host of the old one is cleaned.
func (f *fleet) rotateUnder(t *testing.T, front *server, a *agent, other string) {
	t.Helper()
	f.cli(t, "ca", "rotate", "publish").ok(t)
	f.refreshTrust(t, front, a)
	a.appliesCatalog(t, "web")
	waitFor(t, "the frontend to have the bundle", func() bool { return len(f.showCA(t).Behind) == 0 }, front.daemon)

	f.cli(t, "ca", "rotate", "activate", "--allow-unknown").ok(t)
	waitFor(t, "all but the hosts to move", func() bool { return len(f.showCA(t).Dependents) == 1 }, front.daemon)
	a.appliesCatalog(t, "web")

	f.cli(t, "clean", "--kind", "puppet", a.name, other).ok(t)
	a.puppet(t, "ssl", "clean").ok(t)
	f.enrolAgent(t, a)
	f.cli(t, "ca", "rotate", "retire").ok(t)
	f.refreshTrust(t, front, a)
	a.appliesCatalog(t, "web")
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
