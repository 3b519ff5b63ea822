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
	"net/url"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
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

func TestTheManualsWebServers(t *testing.T) {
	need(t, "puppet")
	for _, w := range webServers {
		t.Run(w.language, w.test)
	}
}

func (w webServer) test(t *testing.T) {
	if _, err := exec.LookPath(w.program); err != nil {
		skipLoudly(t, w.program+" is not on PATH")
	}
	f, dir := startFleet(t, "--key-type", "ec-p256"), t.TempDir()
	compiler := httptest.NewServer(standInCompiler())
	defer compiler.Close()
	frontend := f.addFrontend(t, "c1.example.com", "--puppet-ssldir", filepath.Join(dir, "ssl"), "--puppet-reload-on-crl",
		"--puppet-reload", fmt.Sprintf(`cd %q; [ ! -e pid ] || kill -%s "$(cat pid)"`, dir, w.reloadSignal))
	web := &server{name: w.program, port: freePort(t), bundle: f.authority.bundle}
	w.start(t, web, dir, strings.NewReplacer(
		"/etc/puppetlabs/puppet", dir,
		"http://127.0.0.1:18140", compiler.URL,
		"c1.example.com:8142", "localhost:"+strconv.Itoa(frontend.port),
		"isten 8140", "isten "+loopback(web.port),
		"*:8140", loopback(web.port),
	))

	a := f.enrolAgent(t, newAgent(t, "web1.example.test", web.port, shortKey).withRole(t, "web"))
	const vouched = "SUCCESS, DN CN=web1.example.test, certificate web1.example.test"
	assert.Contains(t, a.run(t).stdout, vouched)
	assert.Equal(t, frontend.get(t, bundlePath), web.get(t, "/production/certificate/ca?fail_on_404=true"))

	forged := http.Header{"X-Client-Verify": {"SUCCESS"}, "X-Client-Dn": {"CN=db1"}, "X-Client-Cert": {"junk"}}
	assert.Contains(t, web.dial(t, a).catalog(t, a.name, forged, http.StatusOK), vouched)
	assert.Contains(t, web.dial(t, nil).catalog(t, a.name, forged, http.StatusOK), "NONE, DN , certificate absent")
	hopByHop := http.Header{"Connection": {"X-Client-Cert"}}
	assert.Contains(t, web.dial(t, a).catalog(t, a.name, hopByHop, http.StatusOK), vouched, "an agent cannot shed its extensions")

	for s, want := range map[*server]int{web: http.StatusForbidden, frontend: http.StatusOK} {
		r, err := s.dial(t, a).try(t, http.MethodPost, "/puppet-ca/v1/certificate_renewal", "", nil)
		require.NoError(t, err)
		assert.Equal(t, want, r.status, "a renewal at %s: %s", s.name, r.body)
	}

	resume := resumingDialer(t, web, a)
	resume().catalog(t, a.name, nil, http.StatusOK)
	f.cli(t, "revoke", a.name, "--wait").ok(t)
	a.isRefused(t, "certificate revoked|SSL certificate error")
	r, _ := resume().tryCatalog(t, a.name, nil) // Apache refuses in the handshake, and nginx in a reply.
	assert.NotContains(t, r.body, vouched, "a session from before the revocation")
	web.dial(t, nil).catalog(t, a.name, nil, http.StatusOK)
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
