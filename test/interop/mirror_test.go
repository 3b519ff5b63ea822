//go:build interop && linux

package interop

import (
	"maps"
	"net/http"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
)

// handshakeRefused is what an agent says when a Puppet Server finds it on the CRL.
const handshakeRefused = "alert certificate unknown"

func TestMirrorMode(t *testing.T) {
	t.Parallel()
	need(t, "puppet")
	need(t, "puppetserver")
	f := startFleet(t)
	compiler := newPuppetServer(t, "c1.example.test")
	mirror := f.addFrontendBeside(t, compiler)
	compiler.startAsCompiler(t, false)

	web := f.enrolAgent(t, newAgent(t, "web1.example.test", compiler.port, caAt(mirror), shortKey).withRole(t, "web"))
	db := f.enrolAgent(t, newAgent(t, "db1.example.test", compiler.port, caAt(mirror), shortKey))
	mirror.stop(t)
	mirror.start(t)
	web.appliesCatalog(t, "web")
	assert.Empty(t, web.puppetFaults(t, compiler.port, mirror))

	f.cli(t, "revoke", web.name, "--wait").ok(t)
	web.isRefused(t, handshakeRefused)
	web.puppetFault(t, compiler.port, mirror, "host-revoked")
	// A CRL that the compiler cannot use would shut out everyone.
	compiler.api().dial(t, db).catalog(t, db.name, nil, http.StatusOK)
	assert.Equal(t, 1, compiler.reloads(t), "neither a new CRL nor a restart of the frontend needs a reload")
}

func TestFrontendCuresACompilerThatMadeItsOwnCA(t *testing.T) {
	t.Parallel()
	need(t, "puppet")
	need(t, "puppetserver")
	f := startFleet(t)
	compiler := newPuppetServer(t, "c1.example.test")
	compiler.startAsCA(t, compiler.path("ca"))
	web := f.enrolAgent(t, newAgent(t, "web1.example.test", compiler.port, caAt(f.authority), shortKey).withRole(t, "web"))
	web.isRefused(t, `unable to get local issuer certificate for CN=c1\.example\.test`)
	assert.Contains(t, web.puppetFault(t, compiler.port, f.authority, "own-ca").Cause, "unable to get local issuer certificate for CN="+compiler.name)
	strayCertificate, agentFiles := digest(t, compiler.path("ssl/certs/"+compiler.name+".pem")), digests(t, web.ssl(""))

	// The compiler's CA service stays on, so its reload overwrites crl.pem once more.
	f.addFrontendBeside(t, compiler)
	compiler.waitForStarts(t, 2)
	compiler.waitUntilServed(t, web, true)

	web.appliesCatalog(t, "web")
	// Agents run again, and only the step that is the operator's remains.
	web.puppetFault(t, compiler.port, f.authority, "ca-service")
	assert.Equal(t, agentFiles, digests(t, web.ssl("")))
	assert.Contains(t, slices.Collect(maps.Values(digests(t, compiler.dir))), strayCertificate, "the old certificate is set aside")
}
