//go:build interop && linux

package interop

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/test/support/manualtest"
)

// webServer runs a configuration of the manual's. Its texts have DIR for its directory.
type webServer struct {
	language, program string
	args              []string
	// frame is what a distribution puts around a site, which takes the place of SITE.
	frame, reloadSignal string
}

var webServers = []webServer{
	{"nginx", "nginx", []string{"-e", "stderr", "-p", "DIR", "-c", "DIR/config"}, `daemon off;
pid DIR/pid;
worker_processes 4;
user root; # Workers buffer reports in the test's directory.
events {}
http {
access_log off;
client_body_temp_path DIR/temp; proxy_temp_path DIR/temp;
fastcgi_temp_path DIR/temp; uwsgi_temp_path DIR/temp; scgi_temp_path DIR/temp;
ssl_protocols TLSv1.2 TLSv1.3;
ssl_session_cache shared:SSL:1m;
ssl_session_tickets off;
SITE
}`, "HUP"},
	{"apache", "apache2", []string{"-DFOREGROUND", "-d", "/usr/lib/apache2", "-f", "DIR/config"}, `ServerName localhost
PidFile DIR/pid
DefaultRuntimeDir DIR
ErrorLog "|/bin/cat"
User nobody
Group nogroup
LoadModule mpm_event_module modules/mod_mpm_event.so
LoadModule authz_core_module modules/mod_authz_core.so
LoadModule headers_module modules/mod_headers.so
LoadModule proxy_module modules/mod_proxy.so
LoadModule proxy_http_module modules/mod_proxy_http.so
LoadModule ssl_module modules/mod_ssl.so
LoadModule socache_shmcb_module modules/mod_socache_shmcb.so
SSLSessionCache shmcb:DIR/sessions
SITE`, "USR1"},
}

// refusedByWebServer matches an agent that Apache refuses in the handshake, or nginx in a reply.
const refusedByWebServer = "certificate revoked|SSL certificate error"

func TestTheManualsWebServers(t *testing.T) {
	need(t, "puppet")
	for _, w := range webServers {
		t.Run(w.language, w.test)
	}
}

// webSite is a running web server with its frontend.
type webSite struct {
	*server
	frontend *server
	dir      string
}

// setUp follows the manual, for a compiler at a port with the keys in link. The reload command only sends a signal, as `systemctl reload` does.
func (w webServer) setUp(t *testing.T, f *fleet, port int, link string) webSite {
	t.Helper()
	if _, err := exec.LookPath(w.program); err != nil {
		skipLoudly(t, w.program+" is not on PATH")
	}
	s := webSite{server: &server{name: w.program, port: freePort(t), bundle: f.authority.bundle}, dir: t.TempDir()}
	s.frontend = f.addFrontend(t, "c1.example.com", "--puppet-ssldir", filepath.Join(s.dir, "ssl"), "--puppet-probe", loopback(s.port),
		"--puppet-link-cert", filepath.Join(link, "cert.pem"),
		"--puppet-reload", fmt.Sprintf(`cd %q && test -e up && kill -%s "$(cat pid)"`, s.dir, w.reloadSignal))
	w.start(t, s.server, s.dir, strings.NewReplacer(
		"/etc/puppetlabs/puppet", s.dir,
		linkDir, link,
		"18140", strconv.Itoa(port),
		"c1.example.com:8142", "localhost:"+strconv.Itoa(s.frontend.port),
		"isten 8140", "isten "+loopback(s.port),
		"*:8140", loopback(s.port),
	))
	writeFile(t, s.dir, "up", "") // Apache writes its pid before it can take a signal.
	f.becomesHealthy(t)
	return s
}

// linkDir is where the manual keeps the key of the link between a web server and its compiler.
const linkDir = "/etc/puppetlabs/link"

// makeLink runs the manual's commands for that key, as the test's own user.
func makeLink(t *testing.T) string {
	t.Helper()
	script, err := manualtest.Script("../../docs/compilers.md", linkDir)
	require.NoError(t, err)
	dir, user := filepath.Join(t.TempDir(), "link"), strconv.Itoa(os.Geteuid())
	run(t, "sh", "-ec", strings.NewReplacer(linkDir, dir, " puppet ", " "+user+" ").Replace(script)).ok(t)
	return dir
}

func TestWebServersBeforeARealCompiler(t *testing.T) {
	t.Parallel()
	need(t, "puppet")
	need(t, "puppetserver")
	compiler, link := newPuppetServer(t, "c1.example.test"), makeLink(t)
	// Puppet Server wants an ssldir, though its listener uses none of it here.
	startFleet(t, "--key-type", "rsa-2048").addFrontend(t, compiler.name, "--puppet-ssldir", compiler.path("ssl"), "--puppet-probe", loopback(freePort(t)))
	compiler.startFromManual(t, "Apache and nginx", linkDir, link)
	for _, w := range webServers {
		t.Run(w.language, func(t *testing.T) { w.testBefore(t, compiler, link) })
	}
}

// testBefore puts the web server before a real compiler, under an imported CA.
func (w webServer) testBefore(t *testing.T, compiler *puppetServer, link string) {
	f := startImportedFleet(t)
	web := w.setUp(t, f, compiler.port, link)
	a := f.enrolAgent(t, newAgent(t, "web1.example.test", web.port, shortKey).withRole(t, "web"))
	a.appliesCatalog(t, "web")
	compiler.refusesDirectCalls(t, a, http.Header{"X-Client-Verify": {"SUCCESS"}, "X-Client-Dn": {"CN=" + a.name}})
	f.cli(t, "revoke", a.name).ok(t)
	a.isRefused(t, refusedByWebServer)
	assert.Empty(t, f.findings(t))
}

// An agent takes a second to start, so these connect at once, and often enough to meet every worker.
func TestWebServersRefuseTheVeryNextConnection(t *testing.T) {
	nginx, apache := webServers[0], webServers[1]
	for name, w := range map[string]webServer{
		"nginx with tickets":    nginx.with("ssl_session_tickets off;", ""),
		"nginx with TLS 1.2":    nginx.with("ssl_session_tickets off;", "").with(" TLSv1.3", ""),
		"nginx without tickets": nginx,
		"Apache with tickets":   apache,
		"Apache with a cache":   apache.with("SITE", "SSLSessionTickets off\nSITE"),
	} {
		t.Run(name, func(t *testing.T) {
			f, web := w.setUpAlone(t)
			for i := range 3 {
				a := f.bootstrapAgent(t, fmt.Sprint("web", i))
				resume := resumingDialer(t, web.server, a)
				require.True(t, admitted(t, resume(), a))
				f.cli(t, "revoke", a.name).ok(t)
				for range 10 {
					require.False(t, admitted(t, resume(), a))
					require.False(t, admitted(t, resumingDialer(t, web.server, a)(), a))
				}
			}
			assert.Empty(t, f.findings(t))
		})
	}
}

func TestAReloadThatNginxDoesNotHonourFailsTheRevocation(t *testing.T) {
	for code, mistake := range map[string][2]string{
		"puppet-reload-ignored":   {"client_max_body_size 0;", "client_max_body_size none;"},
		"puppet-sessions-survive": {"ssl_session_cache off;", ""},
		"puppet-reload-unseen":    {"client_max_body_size 0;", "keepalive_timeout 0;"},
	} {
		t.Run(code, func(t *testing.T) {
			t.Parallel()
			f, web := webServers[0].setUpAlone(t)
			sound := readFile(t, filepath.Join(web.dir, "config"))
			configure := func(text string) {
				writeFile(t, web.dir, "config", text)
				require.NoError(t, syscall.Kill(web.pid, syscall.SIGHUP))
			}
			// nginx tells nobody when it is done. It has then either refused the file or ended its old workers.
			old := childrenOf(t, web.pid)
			configure(strings.Replace(sound, mistake[0], mistake[1], 1))
			waitFor(t, "nginx to reload", func() bool {
				return strings.Contains(readFile(t, fmt.Sprintf("/proc/%d/fd/2", web.pid)), "[emerg]") ||
					!slices.ContainsFunc(old, exists)
			}, web.daemon)
			a := f.bootstrapAgent(t, "web1")
			resume := resumingDialer(t, web.server, a)
			require.True(t, admitted(t, resume(), a))

			r := f.cli(t, "revoke", a.name)
			found := f.findings(t)
			require.Contains(t, found, code)
			r.fails(t, found[code].Fix)
			assert.Equal(t, code != "puppet-reload-unseen", admitted(t, resume(), a))

			configure(strings.Replace(sound, "ssl_session_tickets off", "ssl_session_tickets on", 1))
			f.becomesHealthy(t)
			assert.False(t, admitted(t, resume(), a))
		})
	}
}

// childrenOf returns the directories in /proc of a process's children.
func childrenOf(t *testing.T, pid int) []string {
	t.Helper()
	all, err := filepath.Glob("/proc/[0-9]*")
	require.NoError(t, err)
	return slices.DeleteFunc(all, func(dir string) bool {
		status, _ := os.ReadFile(filepath.Join(dir, "status")) // It is gone if its process has ended.
		return !strings.Contains(string(status), fmt.Sprintf("\nPPid:\t%d\n", pid))
	})
}

// with returns the server with a change to its frame.
func (w webServer) with(old, replacement string) webServer {
	w.frame = strings.Replace(w.frame, old, replacement, 1)
	return w
}

// setUpAlone is setUp with a new fleet and a stand-in for the compiler.
func (w webServer) setUpAlone(t *testing.T) (*fleet, webSite) {
	t.Helper()
	f, compiler, link := startFleet(t, "--key-type", "ec-p256"), httptest.NewUnstartedServer(standInCompiler()), makeLink(t)
	pair, err := tls.LoadX509KeyPair(filepath.Join(link, "cert.pem"), filepath.Join(link, "key.pem"))
	require.NoError(t, err)
	compiler.TLS = &tls.Config{Certificates: []tls.Certificate{pair}, ClientAuth: tls.RequireAndVerifyClientCert, ClientCAs: x509.NewCertPool()}
	compiler.TLS.ClientCAs.AddCert(pair.Leaf)
	compiler.StartTLS()
	t.Cleanup(compiler.Close)
	return f, w.setUp(t, f, int(netip.MustParseAddrPort(compiler.Listener.Addr().String()).Port()), link)
}

// bootstrapAgent fills an agent's ssldir without running Puppet.
func (f *fleet) bootstrapAgent(t *testing.T, name string) *agent {
	t.Helper()
	a := &agent{name: name, dir: t.TempDir()}
	token := writeFile(t, a.dir, "token", f.cli(t, "token", "create", "--role", "agent", "--name", name).ok(t))
	run(t, os.Getenv(binaryVariable), "bootstrap", "puppet", "--server", fmt.Sprint("localhost:", f.authority.port),
		"--name", name, "--token-file", token, "--ssldir", a.ssl(""), "--key-type", "rsa-2048").ok(t)
	return a
}

// admitted reports whether the stand-in compiler was told that the agent's certificate holds.
func admitted(t *testing.T, c *conn, a *agent) bool {
	t.Helper()
	r, _ := c.tryCatalog(t, a.name, nil)
	return strings.Contains(r.body, "SUCCESS, DN CN="+a.name)
}

func (w webServer) test(t *testing.T) {
	f, s := w.setUpAlone(t)
	web, frontend := s.server, s.frontend

	a := f.enrolAgent(t, newAgent(t, "web1.example.test", web.port, shortKey).withRole(t, "web"))
	const vouched = "SUCCESS, DN CN=web1.example.test, certificate web1.example.test"
	assert.Contains(t, a.run(t).stdout, vouched)
	assert.Equal(t, frontend.get(t, bundlePath), web.get(t, "/production/certificate/ca?fail_on_404=true"))

	forged := http.Header{"X-Client-Verify": {"SUCCESS"}, "X-Client-Dn": {"CN=db1"}, "X-Client-Cert": {"junk"}}
	assert.Contains(t, web.dial(t, a).catalog(t, a.name, forged, http.StatusOK), vouched)
	assert.Contains(t, web.dial(t, nil).catalog(t, a.name, forged, http.StatusOK), "NONE, DN , certificate absent")
	hopByHop := http.Header{"Connection": {"X-Client-Cert"}}
	assert.Contains(t, web.dial(t, a).catalog(t, a.name, hopByHop, http.StatusOK), vouched, "an agent cannot shed its extensions")

	s.testRenewal(t, f, a)

	resume := resumingDialer(t, web, a)
	resume().catalog(t, a.name, nil, http.StatusOK)
	f.cli(t, "revoke", a.name).ok(t)
	a.isRefused(t, refusedByWebServer)
	r, _ := resume().tryCatalog(t, a.name, nil) // Apache refuses in the handshake, and nginx in a reply.
	assert.NotContains(t, r.body, vouched, "a session from before the revocation")
	web.dial(t, nil).catalog(t, a.name, nil, http.StatusOK)
}

// testRenewal sees that an agent renews its own certificate and no other, whatever headers it sends.
func (s webSite) testRenewal(t *testing.T, f *fleet, a *agent) {
	other := f.bootstrapAgent(t, "db1")
	forged := http.Header{"X-Client-Verify": {"SUCCESS"}, "X-Client-Cert": {url.PathEscape(readFile(t, other.certificateFile()))}}
	renew := func(at *server, as *agent, header http.Header) reply {
		r, err := at.dial(t, as).try(t, http.MethodPost, "/puppet-ca/v1/certificate_renewal", "", header)
		require.NoError(t, err)
		return r
	}
	for _, at := range []*server{s.server, s.frontend} {
		for _, header := range []http.Header{nil, forged, {"Connection": {"X-Client-Cert"}}} {
			r := renew(at, a, header)
			require.Equal(t, http.StatusOK, r.status, "at %s: %s", at.name, r.body)
			assert.Equal(t, a.name, parseCertificate(t, r.body).Subject.CommonName)
			assert.Equal(t, http.StatusForbidden, renew(at, nil, header).status, at.name)
		}
	}
	before := other.certificate(t)
	run(t, os.Getenv(binaryVariable), "renew", "puppet", "--server", fmt.Sprint("localhost:", s.port), "--ssldir", other.ssl(""), "--name", other.name, "--rekey").ok(t)
	assert.NotEqual(t, before.RawSubjectPublicKeyInfo, other.certificate(t).RawSubjectPublicKeyInfo)

	fleetpki(t, s.frontend.dir, "block", other.name) // It fails, since it cannot reach the compiler.
	waitFor(t, "the block", func() bool { return renew(s.server, other, nil).status == http.StatusForbidden })
	fleetpki(t, s.frontend.dir, "unblock", other.name).ok(t)
	waitFor(t, "its end", func() bool { return renew(s.server, other, nil).status == http.StatusOK })
}

func TestPuppet8RenewsThroughTheManualsWebServers(t *testing.T) {
	program := needPuppet8(t)
	for _, w := range webServers {
		t.Run(w.language, func(t *testing.T) {
			f, web := w.setUpAlone(t)
			compilers := filepath.Join(web.dir, "ssl/certs/c1.example.com.pem")
			a := newAgent(t, "web1.example.test", web.port, shortKey)
			a.program = program
			first := f.enrolAgent(t, a).certificate(t)
			// An interval longer than any lifetime makes the renewal due.
			r := a.puppet(t, "ssl", "bootstrap", "--waitforcert", "0", "--hostcert_renewal_interval", "20y")
			r.ok(t)
			assert.NotEqual(t, first.SerialNumber, a.certificate(t).SerialNumber, r)
			assert.Equal(t, a.certificate(t).Raw, firstBlock(t, web.get(t, certificatePath+a.name)))
			assert.Equal(t, firstBlock(t, readFile(t, compilers)), firstBlock(t, web.get(t, certificatePath+web.frontend.name)))
		})
	}
}

// resumingDialer connects as an agent that offers its last TLS session again.
func resumingDialer(t *testing.T, s *server, a *agent) func() *conn {
	t.Helper()
	pair, err := tls.LoadX509KeyPair(a.certificateFile(), a.keyFile())
	require.NoError(t, err)
	config := &tls.Config{RootCAs: x509.NewCertPool(), ServerName: "localhost", Certificates: []tls.Certificate{pair}, ClientSessionCache: tls.NewLRUClientSessionCache(1)}
	config.RootCAs.AppendCertsFromPEM([]byte(readFile(t, s.bundle)))
	return func() *conn { return newConn(t, tls.Client(dialPort(t, s.port), config)) }
}

// start runs the manual's site as s, with the manual's paths and ports made local.
func (w webServer) start(t *testing.T, s *server, dir string, local *strings.Replacer) {
	t.Helper()
	_, site, found := strings.Cut(readFile(t, "../../docs/compilers.md"), "```"+w.language+"\n")
	require.True(t, found)
	site, _, _ = strings.Cut(site, "```")
	fill := strings.NewReplacer("DIR", dir, "SITE", local.Replace(site))
	writeFile(t, dir, "config", fill.Replace(w.frame))
	var args []string
	for _, arg := range w.args {
		args = append(args, fill.Replace(arg))
	}
	s.daemon = startDaemon(t, s.name, w.program, args...)
	waitFor(t, s.name, func() bool {
		_, err := s.try(t, http.MethodGet, "/", "")
		return err == nil
	}, s.daemon)
}

// standInCompiler serves one agent run, whose catalog tells what the identity headers held.
func standInCompiler() http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		w.Header().Set("Content-Type", "application/json")
		w.Header().Set("X-Puppet-Version", "7.23.0")
		switch endpoint, name, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, "/puppet/v3/"), "/"); endpoint {
		case "node":
			fmt.Fprintf(w, `{"name":%q,"environment":"production"}`, name)
		case "file_metadatas":
			fmt.Fprint(w, `[{"path":"/","relative_path":".","links":"follow","owner":0,"group":0,"mode":493,"type":"directory","checksum":{"type":"none","value":"{none}"}}]`)
		case "catalog":
			identity := fmt.Sprintf("%s, DN %s, certificate %s", r.Header.Get("X-Client-Verify"), r.Header.Get("X-Client-Dn"), certifiedName(r.Header["X-Client-Cert"]))
			fmt.Fprintf(w, `{"name":%q,"environment":"production","resources":[{"type":"Notify","title":%q}]}`, name, identity)
		default:
			fmt.Fprint(w, "[]")
		}
	})
}

// certifiedName reads X-Client-Cert as Puppet Server does, which refuses an empty one.
func certifiedName(header []string) string {
	if header == nil {
		return "absent"
	}
	text, _ := url.PathUnescape(strings.Join(header, ","))
	if block, rest := pem.Decode([]byte(text)); block != nil && len(rest) == 0 {
		if cert, err := x509.ParseCertificate(block.Bytes); err == nil {
			return cert.Subject.CommonName
		}
	}
	return "unreadable"
}
