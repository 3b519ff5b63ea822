//go:build interop && linux

package interop

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A CA that Puppet Server made and used is rotated under stock agents, which have only the timer.
func TestAFleetWithTheTimerRunsThroughARotation(t *testing.T) {
	t.Parallel()
	need(t, "puppet")
	need(t, "puppetserver")
	need(t, "haproxy")
	stock := newPuppetServer(t, "puppet.example.test")
	stock.configure(t, stock.path("ca"))
	puppetserverCA(t, stock.path("conf/puppet.conf"), "setup").ok(t)
	stock.startAsCA(t, stock.path("ca"))
	site := &balancedSite{port: stock.port, caPort: freePort(t)}
	sleeper := site.enrolVeteran(t, stock, "sleeper.example.test", "puppet")
	awake := []*veteran{site.enrolVeteran(t, stock, "seven.example.test", "puppet")}
	t.Run("Puppet 8", func(sub *testing.T) {
		program := needPuppet8(sub)
		// Puppet 8 also fetches the bundle and the CRLs itself, daily. The second agent does so at each run.
		awake = append(awake, site.enrolVeteran(t, stock, "eight.example.test", program),
			site.enrolVeteran(t, stock, "eager.example.test", program, "ca_refresh_interval = 0", "crl_refresh_interval = 0"))
	})
	stock.kill(t)

	dir := filepath.Join(t.TempDir(), "authority")
	fleetpki(t, dir, "import", "puppet", stock.path("ca")).ok(t)
	f := serveFleet(t, dir)
	site.start(t, f, stock)
	leaver := f.enrolAgent(t, newAgent(t, "leaver.example.test", site.port, caAt(f.authority), shortKey))
	stock.api().dial(t, leaver).catalog(t, leaver.name, nil, http.StatusOK)
	f.cli(t, "revoke", leaver.name).ok(t)
	_, err := stock.api().dial(t, leaver).tryCatalog(t, leaver.name, nil)
	require.Error(t, err, "the imported CA's CRL is in force in mirror mode")
	assert.Equal(t, 1, stock.reloads(t), "a new CRL needs no reload")
	site.tick(t, sleeper)
	site.tick(t, awake...)
	site.run(t, "import", awake...)

	// Each step has the compilers reloaded. The agents run before the timer's next tick, and after it.
	step := func(name string, reloads int) {
		f.cli(t, "ca", "rotate", name).ok(t)
		site.runOn(t, site.compilers[1], awake...) // Front mode carries a run through the reload.
		for _, compiler := range site.compilers {
			compiler.waitForStarts(t, 1+reloads)
		}
		f.becomesHealthy(t)
		site.run(t, name, awake...)
		site.tick(t, awake...)
		site.run(t, name+" and a tick", awake...)
	}
	step("publish", 1)

	refusal := f.cli(t, "ca", "rotate", "activate")
	refusal.fails(t, sleeper.name)
	for _, host := range awake {
		assert.NotContains(t, refusal.stdout+refusal.stderr, host.name)
	}
	site.tick(t, sleeper)
	step("activate", 2)

	// The sleeper is still on the old CA, beside hosts and compilers that have moved.
	site.run(t, "the others' move", sleeper)
	f.cli(t, "ca", "rotate", "retire").fails(t, sleeper.name)
	site.tick(t, sleeper)
	step("retire", 3)
	site.tick(t, sleeper)
	site.run(t, "the rotation", sleeper)

	bundle := readFile(t, f.authority.bundle)
	for _, host := range append(awake, sleeper) {
		assert.Equal(t, bundle, readFile(t, host.ssl("certs/ca.pem")), host.name)
		opensslVerify(t, host.certificateFile(), f.authority).ok(t)
		opensslVerify(t, host.firstCertificate, f.authority).fails(t, "unable to get local issuer")
		// A compiler tells a catalog nothing of alt names.
		assert.Equal(t, altNames(t, host.firstCertificate), altNames(t, host.certificateFile()))
		assert.Contains(t, altNames(t, host.certificateFile()), "DNS:alias."+host.name)
	}
}

// veteran is an agent whose first certificate is from Puppet Server.
type veteran struct {
	*agent
	firstCertificate string
}

// veteranFacts are what a veteran asks for, and veteranTrusted is how a compiler must see them.
const (
	veteranFacts   = "extension_requests: {pp_role: web, pp_datacenter: Zürich 1, 1.3.6.1.4.1.34380.1.2.7: private}\n"
	veteranTrusted = "is remote with {1.3.6.1.4.1.34380.1.2.7 => private, pp_datacenter => Zürich 1, pp_role => web}>"
)

func altNames(t *testing.T, certificateFile string) string {
	t.Helper()
	return run(t, "openssl", "x509", "-in", certificateFile, "-noout", "-ext", "subjectAltName").ok(t)
}

// balancedSite is HAProxy before a compiler in each mode. A compiler in mirror mode
// does not answer for the CA, so a second port leads to the two frontends.
type balancedSite struct {
	port, caPort int
	compilers    []*puppetServer
	socket       string
}

func (s *balancedSite) enrolVeteran(t *testing.T, stock *puppetServer, name, program string, lines ...string) *veteran {
	t.Helper()
	a := newAgent(t, name, stock.port, append(lines, shortKey, "dns_alt_names = alias."+name)...)
	a.program = program
	writeFile(t, a.dir, "csr_attributes.yaml", veteranFacts)
	stock.enrolAgent(t, a)
	writeFile(t, a.dir, "puppet.conf", readFile(t, filepath.Join(a.dir, "puppet.conf"))+fmt.Sprintf("ca_port = %d\n", s.caPort))
	return &veteran{a, writeFile(t, a.dir, "first.pem", readFile(t, a.certificateFile()))}
}

// awaitedReload returns once the server is back, as `systemctl reload` does.
const awaitedReload = `#!/bin/sh
set -e
cd "$(dirname "$0")"
before=$(cat run/restart)
kill -HUP "$(cat run/pid)"
until [ "0$(cat run/restart)" -gt "$before" ]; do sleep 0.2; done
`

// start makes the former CA a compiler in mirror mode, adds a new one in front mode, and gives HAProxy the former's port.
func (s *balancedSite) start(t *testing.T, f *fleet, stock *puppetServer) {
	t.Helper()
	stock.port = freePort(t)
	require.NoError(t, os.Remove(stock.path("run/pid")))
	mirror := f.addFrontendBeside(t, stock)
	// An independent script would add its settings to those that the server had as a CA.
	stock.configure(t, stock.path("unused"))
	stock.launch(t, disabledCAService, false)
	fronted := newPuppetServer(t, "c1.example.com")
	front := f.addFrontendBeside(t, fronted, "--puppet-upstream", "https://"+loopback(fronted.port))
	writeFile(t, fronted.dir, "reload", awaitedReload)
	fronted.startFromManual(t, "Front mode", "/etc/puppetlabs/puppet", fronted.dir)
	s.compilers, s.socket = []*puppetServer{stock, fronted}, filepath.Join(shortTempDir(t), "haproxy")

	// There are no health checks, which a busy machine may fail.
	config := fmt.Sprintf(`global
  nbthread 1
  maxconn 100
  stats socket %s level admin
defaults
  mode tcp
  timeout connect 10m
  timeout client 10m
  timeout server 10m
listen puppet
  bind %s
  server %s %s
  server %s %s
listen ca
  bind %s
  server mirror %s
  server front %[6]s
`, s.socket, loopback(s.port), stock.name, loopback(stock.port), fronted.name, loopback(front.port), loopback(s.caPort), loopback(mirror.port))
	haproxy := startDaemon(t, "haproxy", "haproxy", "-db", "-f", writeFile(t, t.TempDir(), "haproxy.cfg", config))
	waitFor(t, "HAProxy", func() bool {
		_, err := (&server{port: s.caPort, bundle: f.authority.bundle}).try(t, http.MethodGet, bundlePath, "")
		return err == nil
	}, haproxy)
	f.becomesHealthy(t)
}

func (s *balancedSite) tick(t *testing.T, hosts ...*veteran) {
	t.Helper()
	for _, host := range hosts {
		host.tick(t, s.caPort)
	}
}

func (s *balancedSite) run(t *testing.T, after string, hosts ...*veteran) {
	t.Helper()
	t.Logf("agents run after %s", after)
	for _, compiler := range s.compilers {
		s.runOn(t, compiler, hosts...)
	}
}

// facterNoise is what Facter says of a machine that keeps some facts from it.
var facterNoise = regexp.MustCompile(`(?m)^\w+: Facter:.*$`)

// runOn has a compiler serve each host a whole run, with no error and with the trusted facts that it began with.
func (s *balancedSite) runOn(t *testing.T, compiler *puppetServer, hosts ...*veteran) {
	t.Helper()
	for _, other := range s.compilers {
		s.tell(t, "disable server puppet/"+other.name)
	}
	s.tell(t, "enable server puppet/"+compiler.name)
	results := make([]result, len(hosts))
	var runs sync.WaitGroup
	for i, host := range hosts {
		runs.Go(func() { results[i] = host.run(t) })
	}
	runs.Wait()
	for i, r := range results {
		r.appliedAs(t, "<"+hosts[i].name+" "+veteranTrusted)
		require.Contains(t, r.stdout, "compiler="+compiler.name, r)
		require.NotRegexp(t, `Error|Could not|Failed|Sleeping`, facterNoise.ReplaceAllString(r.stderr, ""), r)
	}
}

// tell gives HAProxy a command, which it answers only if that fails.
func (s *balancedSite) tell(t *testing.T, command string) {
	t.Helper()
	c, err := net.Dial("unix", s.socket)
	require.NoError(t, err)
	defer c.Close()
	_, err = fmt.Fprintln(c, command)
	require.NoError(t, err)
	answer, err := io.ReadAll(c)
	require.NoError(t, err)
	require.Regexp(t, `^\s*$`, string(answer))
}
