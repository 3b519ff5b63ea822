//go:build interop && linux

package interop

import (
	"net/http"
	"net/url"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A compiler with plain HTTP believes any fleet, so these tests share one JVM.
func TestCompilerBehindAFrontend(t *testing.T) {
	t.Parallel()
	need(t, "puppet")
	need(t, "puppetserver")
	f := startFleet(t)
	compiler := newPuppetServer(t, "c1.example.test")
	upstream := []string{"--puppet-upstream", "http://" + loopback(compiler.port)}
	// Puppet Server wants an ssldir even when it terminates no TLS.
	front := f.addFrontendBeside(t, compiler, upstream...)
	compiler.startAsCompiler(t, true)

	t.Run("front mode", func(t *testing.T) { testFrontMode(t, f, front, compiler) })
	t.Run("import and export", func(t *testing.T) { testImportAndExport(t, upstream) })
}

func testFrontMode(t *testing.T, f *fleet, front *server, compiler *puppetServer) {
	web := f.enrolAgent(t, newAgent(t, "web1.example.test", front.port, shortKey).withRole(t, "web"))
	db := f.enrolAgent(t, newAgent(t, "db1.example.test", front.port, shortKey).withRole(t, "db"))
	web.appliesCatalog(t, "web")
	assert.Empty(t, web.puppetFaults(t, front.port, front))
	f.becomesHealthy(t)
	assert.Contains(t, front.get(t, "/status/v1/services?level=debug"), "jruby-metrics")
	assert.Contains(t, front.get(t, "/status/v1/services/jruby-metrics?level=debug"), "borrow-count")

	forged := http.Header{
		"X-Client-Verify": {"SUCCESS"},
		"X-Client-DN":     {"CN=" + db.name},
		"X-Client-Cert":   {url.PathEscape(readFile(t, db.certificateFile()))},
	}
	if compiler.webserver != "" {
		compiler.refusesDirectCalls(t, db, forged)
	} else {
		// The compiler does believe these headers, so what follows is the frontend's doing.
		require.Contains(t, newConn(t, dialPort(t, compiler.port)).catalog(t, db.name, forged, http.StatusOK), identity(db.name, "db"))
	}
	front.dial(t, nil).catalog(t, db.name, forged, http.StatusForbidden)
	front.dial(t, web).catalog(t, db.name, forged, http.StatusForbidden)
	open := front.dial(t, web)
	assert.Contains(t, open.catalog(t, web.name, forged, http.StatusOK), identity(web.name, "web"))
	open.catalog(t, web.name, nil, http.StatusOK)
	bystander := front.dial(t, db)
	bystander.catalog(t, db.name, nil, http.StatusOK)

	f.authority.kill(t)
	fleetpki(t, front.dir, "block", web.name).ok(t)
	web.isRefused(t, "blocked")
	bystander.catalog(t, db.name, nil, http.StatusOK)
	db.appliesCatalog(t, "db")
	fleetpki(t, front.dir, "unblock", web.name).ok(t)
	f.authority.start(t)
	f.becomesHealthy(t)
	open = front.dial(t, web)
	open.catalog(t, web.name, nil, http.StatusOK)
	bystander = front.dial(t, db)
	bystander.catalog(t, db.name, nil, http.StatusOK)

	f.cli(t, "revoke", web.name).ok(t)
	r, err := open.tryCatalog(t, web.name, nil)
	require.Error(t, err, "the connection is still open, and answered %d", r.status)
	require.NotErrorIs(t, err, os.ErrDeadlineExceeded)
	bystander.catalog(t, db.name, nil, http.StatusOK)
	web.isRefused(t, "revoked")
}
