//go:build interop && linux

package interop

import (
	"fmt"
	"path/filepath"
	"slices"
	"testing"
)

// agent is a Puppet agent that keeps all of its files in one directory.
type agent struct{ name, dir string }

// newAgent sets up an agent that knows of one server only.
func newAgent(t *testing.T, name string, s *server) *agent {
	t.Helper()
	a := &agent{name, t.TempDir()}
	writeFile(t, a.dir, "puppet.conf", fmt.Sprintf(`[main]
certname = %s
server = localhost
serverport = %d
ssldir = $confdir/ssl
publicdir = $confdir/public
color = false
`, name, s.port))
	return a
}

// puppet runs a subcommand, such as "ssl bootstrap", as this agent.
func (a *agent) puppet(t *testing.T, args ...string) result {
	t.Helper()
	guardFacter(t)
	args = slices.Concat(args, []string{"--confdir", a.dir})
	for _, setting := range []string{"vardir", "codedir", "logdir", "rundir"} {
		args = append(args, "--"+setting, filepath.Join(a.dir, setting))
	}
	return run(t, "puppet", args...)
}

// ssl returns the path of a file in the agent's ssldir.
func (a *agent) ssl(name string) string { return filepath.Join(a.dir, "ssl", name) }

func (a *agent) certificateFile() string { return a.ssl("certs/" + a.name + ".pem") }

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
