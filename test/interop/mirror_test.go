//go:build interop && linux

package interop

import (
	"encoding/json"
	"maps"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/cli/doctor"
)

// handshakeRefused is what an agent says when a Puppet Server finds it on the CRL.
const handshakeRefused = "alert certificate unknown"

// findings returns what `doctor` makes of the fleet, by code, leaving out what is in order.
func (f *fleet) findings(t *testing.T) map[string]doctor.Finding {
	t.Helper()
	r := f.cli(t, "doctor", "--json")
	var all []doctor.Finding
	require.NoError(t, json.Unmarshal([]byte(r.stdout), &all), r)
	found := map[string]doctor.Finding{}
	for _, finding := range all {
		if !finding.OK || finding.Fix != "" {
			found[finding.Check] = finding
		}
	}
	return found
}

// becomesHealthy allows for a frontend's next look at its compiler.
func (f *fleet) becomesHealthy(t *testing.T) {
	t.Helper()
	found := f.findings(t)
	for deadline := time.Now().Add(patience); len(found) > 0 && time.Now().Before(deadline); found = f.findings(t) {
		time.Sleep(200 * time.Millisecond)
	}
	require.Empty(t, found)
}

// startImportedFleet serves a CA that Puppet Server's own tool made.
func startImportedFleet(t *testing.T) *fleet {
	t.Helper()
	need(t, "puppetserver")
	stock, dir := newPuppetServer(t, "puppet.example.test"), filepath.Join(t.TempDir(), "authority")
	stock.configure(t, stock.path("ca"))
	puppetserverCA(t, stock.path("conf/puppet.conf"), "setup").ok(t)
	fleetpki(t, dir, "import", "puppet", stock.path("ca")).ok(t)
	return serveFleet(t, dir)
}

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
	f.becomesHealthy(t)

	resume := resumingDialer(t, compiler.api(), web)
	resume().catalog(t, web.name, nil, http.StatusOK)
	f.cli(t, "revoke", web.name).ok(t)
	_, err := resume().tryCatalog(t, web.name, nil)
	require.Error(t, err, "a session from before the revocation")
	web.isRefused(t, handshakeRefused)
	web.puppetFault(t, compiler.port, mirror, "host-revoked")
	// A CRL that the compiler cannot use would shut out everyone.
	compiler.api().dial(t, db).catalog(t, db.name, nil, http.StatusOK)
	assert.Equal(t, 1, compiler.reloads(t), "neither a new CRL nor a restart of the frontend needs a reload")
	assert.Empty(t, f.findings(t))

	// The command only sends a signal, and the server rereads the new CRLs before it acts on that.
	f.cli(t, "ca", "rotate", "publish").ok(t)
	waitFor(t, "the rotation to go on", func() bool { return f.cli(t, "ca", "rotate", "activate", "--allow-unknown").code == 0 }, compiler.daemon)
	assert.Equal(t, 2, compiler.reloads(t))
	assert.Equal(t, "2", strings.TrimSpace(readFile(t, compiler.path("run/restart"))), "the server was back before the step passed")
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

func TestAnSSLDirThatCannotBeWatched(t *testing.T) {
	t.Parallel()
	// The limit that this lowers is that of a user namespace of the test's own.
	const starve = `echo 0 >/proc/sys/user/max_inotify_instances && exec "$@"`
	if os.Geteuid() != 0 || exec.CommandContext(t.Context(), "unshare", "-Ur", "sh", "-c", starve, "sh", "true").Run() != nil {
		skipLoudly(t, "it takes root and a user namespace")
	}
	f := startFleet(t, "--key-type", "ec-p256")
	frontend := f.addFrontend(t, "c1.example.test", "--puppet-ssldir", filepath.Join(t.TempDir(), "ssl"), "--puppet-owner", "0:0", "--puppet-probe", loopback(freePort(t)))
	frontend.stop(t)
	starved := startDaemon(t, frontend.name, "unshare", slices.Concat([]string{"-Ur", "sh", "-c", starve, "sh", os.Getenv(binaryVariable)},
		frontend.args, []string{"--dir", frontend.dir, "--listen", loopback(frontend.port)})...)
	waitFor(t, "the finding", func() bool { return strings.Contains(f.findings(t)["puppet-unwatched"].Fix, "max_user_instances") }, starved)

	starved.stop(t)
	frontend.start(t)
	waitFor(t, "the new frontend's report", func() bool { return f.findings(t)["puppet-unwatched"].Check == "" }, frontend.daemon)
}
