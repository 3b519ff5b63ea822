//go:build interop && linux

package interop

import (
	"crypto/x509"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// agent is a Puppet agent that keeps all of its files in one directory.
type agent struct{ name, dir, program string }

// newAgent sets up an agent of the server on a port, with more lines for its puppet.conf.
func newAgent(t *testing.T, name string, port int, lines ...string) *agent {
	t.Helper()
	a := &agent{name, t.TempDir(), "puppet"}
	writeFile(t, a.dir, "puppet.conf", fmt.Sprintf(`[main]
certname = %s
server = localhost
serverport = %d
ssldir = $confdir/ssl
publicdir = $confdir/public
color = false
%s
`, name, port, strings.Join(lines, "\n")))
	return a
}

// twin returns a copy of the agent as it is now, which later changes pass by.
func (a *agent) twin(t *testing.T) *agent {
	t.Helper()
	twin := &agent{a.name, t.TempDir(), a.program}
	run(t, "cp", "-a", a.dir+"/.", twin.dir).ok(t)
	return twin
}

// shortKey spares the seconds that a 4096-bit key takes to make.
const shortKey = "keylength = 2048"

// caAt sends an agent's CA traffic to another server than its compiler.
func caAt(s *server) string { return fmt.Sprintf("ca_server = localhost\nca_port = %d", s.port) }

// withRole has the agent ask for the extension pp_role.
func (a *agent) withRole(t *testing.T, role string) *agent {
	t.Helper()
	writeFile(t, a.dir, "csr_attributes.yaml", "extension_requests: {pp_role: "+role+"}\n")
	return a
}

// bootstrap fetches whatever the agent's ssldir lacks, without waiting for an admin.
func (a *agent) bootstrap(t *testing.T) result {
	t.Helper()
	return a.puppet(t, "ssl", "bootstrap", "--waitforcert", "0")
}

// enrolAgent takes a real agent through request, signature and download.
func (f *fleet) enrolAgent(t *testing.T, a *agent) *agent {
	t.Helper()
	a.puppet(t, "ssl", "submit_request").ok(t)
	f.cli(t, "sign", a.name).ok(t)
	a.bootstrap(t).ok(t)
	return a
}

// tick is what a host's timer runs, against the CA on a port.
func (a *agent) tick(t *testing.T, port int) {
	t.Helper()
	run(t, os.Getenv(binaryVariable), "renew", "puppet", "--server", fmt.Sprint("localhost:", port), "--ssldir", a.ssl(""), "--name", a.name).ok(t)
}

// run is one whole agent run, which never falls back on a cached catalog.
func (a *agent) run(t *testing.T) result {
	t.Helper()
	return a.puppet(t, "agent", "--test", "--waitforcert", "0")
}

// appliesCatalog checks a run from plugin sync to report, and who the compiler took the agent for.
func (a *agent) appliesCatalog(t *testing.T, role string) {
	t.Helper()
	a.run(t).appliedAs(t, identity(a.name, role))
}

func (r result) appliedAs(t *testing.T, trusted string) {
	t.Helper()
	const changesApplied = 2
	require.Equal(t, changesApplied, r.code, r)
	require.Contains(t, r.stdout, trusted, r)
	require.Contains(t, r.stdout, "plugin=downloaded", r)
	require.NotContains(t, r.stderr, "Could not send report", r)
}

// isRefused checks that a run got no catalog, for a reason that matches a pattern.
func (a *agent) isRefused(t *testing.T, pattern string) {
	t.Helper()
	r := a.run(t)
	require.Equal(t, 1, r.code, r)
	require.Regexp(t, pattern, r.stderr, r)
	require.NotContains(t, r.stdout, "Applied catalog", r)
}

// puppet runs a subcommand, such as "ssl bootstrap", as this agent.
func (a *agent) puppet(t *testing.T, args ...string) result {
	t.Helper()
	guardFacter(t, a.program)
	args = slices.Concat(args, []string{"--confdir", a.dir})
	for _, setting := range []string{"vardir", "codedir", "logdir", "rundir"} {
		args = append(args, "--"+setting, filepath.Join(a.dir, setting))
	}
	return run(t, a.program, args...)
}

// ssl returns the path of a file in the agent's ssldir.
func (a *agent) ssl(name string) string { return filepath.Join(a.dir, "ssl", name) }

func (a *agent) certificateFile() string { return a.ssl("certs/" + a.name + ".pem") }

func (a *agent) certificate(t *testing.T) *x509.Certificate {
	t.Helper()
	return parseCertificate(t, readFile(t, a.certificateFile()))
}

func (a *agent) keyFile() string { return a.ssl("private_keys/" + a.name + ".pem") }

// opensslVerify checks a certificate, and every link above it, against the
// bundle and CRLs that s serves now.
func opensslVerify(t *testing.T, certificateFile string, s *server) result {
	t.Helper()
	dir := t.TempDir()
	return run(t, "openssl", "verify", "-x509_strict", "-crl_check_all", "-no-CApath", "-no-CAstore",
		"-CAfile", writeFile(t, dir, "ca.pem", s.get(t, bundlePath)),
		"-CRLfile", writeFile(t, dir, "crl.pem", s.get(t, crlPath)),
		certificateFile)
}
