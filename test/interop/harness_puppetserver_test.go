//go:build interop && linux

package interop

import (
	"crypto/tls"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// puppetServer is a stock Puppet Server that keeps its files in one directory,
// and its port across restarts.
type puppetServer struct {
	*daemon
	name, dir string
	port      int
	// webserver, if set, is a webserver.conf that takes the place of the harness's.
	webserver string
	// tls, if set, is how api connects.
	tls *tls.Config
}

// A catalog tells what the compiler trusts about the agent, whether plugin sync worked, and who compiled it.
const (
	manifest = `$sorted = Hash($trusted['extensions'].keys.sort.map |$key| { [$key, $trusted['extensions'][$key]] })
notify { 'whoami':
  message => "<${trusted['certname']} is ${trusted['authenticated']} with ${sorted}> plugin=${facts['plugin']} compiler=${settings::certname}",
}
`
	plugin = `Facter.add('plugin') { setcode { 'downloaded' } }`
)

// identity is what the catalog says of a host whose only extension is pp_role.
func identity(name, role string) string {
	return fmt.Sprintf("<%s is remote with {pp_role => %s}>", name, role)
}

// newPuppetServer lays out a server that has not started yet.
func newPuppetServer(t *testing.T, name string) *puppetServer {
	t.Helper()
	p := &puppetServer{name: name, dir: t.TempDir(), port: freePort(t)}
	production := p.path("code/environments/production")
	writeFile(t, production, "manifests/whoami.pp", manifest)
	writeFile(t, production, "modules/whoami/lib/facter/plugin.rb", plugin)
	return p
}

func (p *puppetServer) path(name string) string { return filepath.Join(p.dir, name) }

// startAsCompiler starts the server with no CA. It terminates TLS itself, unless
// it is behind a frontend.
func (p *puppetServer) startAsCompiler(t *testing.T, behindFrontend bool) {
	t.Helper()
	script, ok := outsideCheck(t, "start-compiler")
	if !ok {
		p.configure(t, p.path("unused"))
		p.launch(t, disabledCAService, behindFrontend)
		return
	}
	args := []string{"CERTNAME=" + p.name, script, p.dir, strconv.Itoa(p.port)}
	if behindFrontend {
		args = append(args, "--behind-front")
	}
	p.start(t, "env", args...)
}

// startAsCA starts the server on a CA directory. It makes a CA if there is none.
func (p *puppetServer) startAsCA(t *testing.T, cadir string) {
	t.Helper()
	p.configure(t, cadir)
	p.launch(t, caService, false)
}

func (p *puppetServer) start(t *testing.T, program string, args ...string) {
	t.Helper()
	guardFacter(t, "puppet")
	writeFile(t, p.dir, "run/restart", "0")
	p.daemon = startDaemon(t, "Puppet Server "+p.name, program, args...)
	writeFile(t, p.dir, "run/pid", strconv.Itoa(p.pid))
	p.waitForStarts(t, 1)
}

// waitForStarts waits until the server has come up n times, reloads included.
func (p *puppetServer) waitForStarts(t *testing.T, n int) {
	t.Helper()
	waitFor(t, p.daemon.name+" to come up", func() bool {
		starts, err := strconv.Atoi(strings.TrimSpace(readFile(t, p.path("run/restart"))))
		return err == nil && starts >= n
	}, p.daemon)
}

// addFrontendBeside returns once a new frontend has filled the server's ssldir and
// run its reload command, whose signal would end a JVM that is only starting.
func (f *fleet) addFrontendBeside(t *testing.T, p *puppetServer, flags ...string) *server {
	t.Helper()
	reload := writeFile(t, p.dir, "reload", `#!/bin/sh
set -e
cd "$(dirname "$0")"
[ ! -e run/pid ] || kill -HUP "$(cat run/pid)"
echo >>reloads
`)
	require.NoError(t, os.Chmod(reload, 0o700))
	writeFile(t, p.dir, "reloads", "")
	if !slices.Contains(flags, "--puppet-upstream") {
		flags = append(flags, "--puppet-probe", loopback(p.port))
	}
	frontend := f.addFrontend(t, p.name, append([]string{"--puppet-ssldir", p.path("ssl"), "--puppet-reload", reload}, flags...)...)
	waitFor(t, "the reload command", func() bool { return p.reloads(t) > 0 }, frontend.daemon)
	return frontend
}

// reloads counts how often a frontend has run the reload command.
func (p *puppetServer) reloads(t *testing.T) int {
	t.Helper()
	return strings.Count(readFile(t, p.path("reloads")), "\n")
}

// api reaches the server as the tests reach an authority.
func (p *puppetServer) api() *server {
	return &server{name: p.name, port: p.port, bundle: p.path("ssl/certs/ca.pem"), tls: p.tls}
}

// puppetserverCA runs the stock admin tool with a puppet.conf.
func puppetserverCA(t *testing.T, config string, args ...string) result {
	t.Helper()
	guardFacter(t, "puppet")
	return run(t, "puppetserver", append(append([]string{"ca"}, args...), "--config", config)...)
}
