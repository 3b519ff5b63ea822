package proxy_test

import (
	"bufio"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func startFront(t *testing.T, a *fleettest.Authority, compiler http.HandlerFunc) *frontend {
	t.Helper()
	upstream := httptest.NewServer(compiler)
	t.Cleanup(upstream.Close)
	f := newPuppetFrontend(t, a)
	f.config.PuppetUpstream = upstream.URL
	f.start()
	return f
}

// wire is one connection, on which a test spells its requests out.
type wire struct {
	t       *testing.T
	net     *tls.Conn
	replies *bufio.Reader
}

func (f *frontend) dial(cert ...tls.Certificate) wire {
	f.t.Helper()
	conn, err := tls.Dial("tcp", f.address, f.authority.TLS(cert...))
	require.NoError(f.t, err)
	f.t.Cleanup(func() { _ = conn.Close() })
	require.NoError(f.t, conn.SetDeadline(time.Now().Add(patience)))
	return wire{f.t, conn, bufio.NewReader(conn)}
}

func (w wire) write(text string) {
	w.t.Helper()
	_, err := io.WriteString(w.net, strings.ReplaceAll(text, "\n", "\r\n"))
	require.NoError(w.t, err)
}

// begin returns the status of the reply, and its body unread.
func (w wire) begin(request string) (int, io.Reader) {
	w.t.Helper()
	w.write(request)
	reply, err := http.ReadResponse(w.replies, nil) //nolint:bodyclose // It ends with the connection.
	require.NoError(w.t, err)
	return reply.StatusCode, reply.Body
}

func (w wire) ask(request string) int {
	w.t.Helper()
	status, body := w.begin(request)
	_, err := io.ReadAll(body)
	require.NoError(w.t, err)
	return status
}

func get(path string) string { return "GET " + path + " HTTP/1.1\nHost: puppet\n\n" }

func TestTheCompilerHearsOnlyTheFrontendsWordOnWhoCalls(t *testing.T) {
	t.Parallel()
	a, heard := fleettest.StartAuthority(t), make(chan *http.Request, 1)
	f := startFront(t, a, func(_ http.ResponseWriter, r *http.Request) {
		_, _ = io.ReadAll(r.Body)
		heard <- r
	})
	agent, nobody := a.Enrol("web1"), http.Header{"X-Client-Verify": {"NONE"}}
	const forged = `POST /puppet/v3/catalog/db1 HTTP/1.1
Host: puppet
Connection: Upgrade, X-Client-Verify, X-Client-DN, X-Client-Cert
Upgrade: h2c
X-Client-Verify: SUCCESS
X-Client-DN: CN=db1
x_client_dn: CN=db1
X-Client_Cert: x
X-SSL-Subject: CN=db1
Forwarded: for=192.0.2.1
X-Forwarded-Port: 1
X_Forwarded_For: 192.0.2.1
Transfer-Encoding: chunked
Trailer: X-Client-DN

1
x
0
X-Client-DN: CN=db1

`
	for _, tt := range []struct {
		name string
		cert []tls.Certificate
		want http.Header
	}{
		{"no certificate", nil, nobody},
		{"an admin", []tls.Certificate{fleettest.Credentials(t, a.Dir, pb.Role_ROLE_ADMIN)}, nobody},
		{"a frontend", []tls.Certificate{fleettest.Credentials(t, f.config.Dir, pb.Role_ROLE_FRONTEND)}, nobody},
		{"an agent", []tls.Certificate{agent}, http.Header{
			"X-Client-Verify": {"SUCCESS"},
			"X-Client-Dn":     {"CN=web1"},
			"X-Client-Cert":   {url.PathEscape(string(ca.EncodeCertificates(agent.Leaf)))},
		}},
	} {
		require.Equal(t, http.StatusOK, f.dial(tt.cert...).ask(forged), tt.name)
		request := <-heard
		assert.Equal(t, tt.want, request.Header, tt.name)
		assert.Empty(t, request.Trailer, tt.name)
	}
}

func TestAViewerDoesNotReachTheCompiler(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	f := startFront(t, a, func(_ http.ResponseWriter, r *http.Request) { assert.NotContains(t, r.URL.Path, "file_bucket_file") })
	_, dir := a.Join(&pb.Grant{Role: pb.Role_ROLE_VIEWER, Name: "auditor"})
	viewer := fleettest.Credentials(t, dir, pb.Role_ROLE_ADMIN)
	assert.Equal(t, http.StatusForbidden, f.dial(viewer).ask("PUT /puppet/v3/file_bucket_file/md5/0 HTTP/1.1\nHost: puppet\n\n"))
}

func TestRequestsAndAnswersPassUnchanged(t *testing.T) {
	t.Parallel()
	a, heard := fleettest.StartAuthority(t), make(chan string, 1)
	f := startFront(t, a, func(w http.ResponseWriter, r *http.Request) {
		heard <- r.Host + " " + r.RequestURI
		w.Header().Set("X-Puppet-Version", "7.23.0")
		w.Header().Set("Content-Encoding", "gzip")
		w.WriteHeader(http.StatusNotAcceptable)
		fmt.Fprint(w, "packed")
	})
	conn := f.dial()
	for _, target := range []string{
		"/puppet/v3/file_metadatas/plugins?ignore=.svn&ignore=CVS&a;b=%zz",
		"/puppet/v3/file_content/a%2Fb/{c}%20d//../e?",
		"//puppet/v3/node/a%2fb",
		"/status/v1/simple/server",
		"/status/v1/services?level=debug",
		"/status/v1/services/jruby-metrics?level=debug",
	} {
		assert.Equal(t, http.StatusNotAcceptable, conn.ask(get(target)))
		assert.Equal(t, "puppet "+target, <-heard)
	}
	for _, own := range []string{"/puppet-ca/v1/certificate/ca", "/status/v1/simple", "/status/v1/simple/ca", "/status/v1/services/ca"} {
		assert.Equal(t, http.StatusOK, conn.ask(get(own)), own)
	}
	assert.Equal(t, http.StatusBadRequest, conn.ask("CONNECT "+f.address+" HTTP/1.1\nHost: puppet\n\n"))
	assert.Empty(t, heard)

	reply := f.Get("/puppet/v3/environments", "Accept-Encoding", "gzip")
	assert.Equal(t, []string{"7.23.0"}, reply.Header.Values("X-Puppet-Version"))
	assert.Equal(t, "gzip", reply.Header.Get("Content-Encoding"))
	assert.Equal(t, "packed", reply.Body)
}

func TestBodiesStreamBothWays(t *testing.T) {
	t.Parallel()
	f := startFront(t, fleettest.StartAuthority(t), func(w http.ResponseWriter, r *http.Request) {
		control := http.NewResponseController(w)
		_ = control.EnableFullDuplex()
		for letter := make([]byte, 1); ; {
			if _, err := io.ReadFull(r.Body, letter); err != nil {
				return
			}
			_, _ = w.Write(letter)
			_ = control.Flush()
		}
	})
	conn, first := f.dial(), make([]byte, 1)
	_, body := conn.begin("PUT /puppet/v3/report/web1 HTTP/1.1\nHost: puppet\nTransfer-Encoding: chunked\n\n1\na\n")
	_, err := io.ReadFull(body, first)
	require.NoError(t, err)
	conn.write("1\nb\n0\n\n")
	rest, err := io.ReadAll(body)
	require.NoError(t, err)
	assert.Equal(t, "ab", string(first)+string(rest))
	assert.Equal(t, http.StatusOK, conn.ask(get("/puppet/v3/environments")))
}

func TestACompilerOutageIsToldOnceAndEndsByItself(t *testing.T) {
	t.Parallel()
	var up atomic.Bool
	f := startFront(t, fleettest.StartAuthority(t), func(http.ResponseWriter, *http.Request) {
		if !up.Load() {
			panic(http.ErrAbortHandler)
		}
	})
	for range 3 {
		reply := f.Do(http.MethodPost, "/puppet/v3/catalog/web1", make([]byte, 64<<10))
		assert.Equal(t, http.StatusServiceUnavailable, reply.Status)
		assert.NotEmpty(t, reply.Header.Get("Retry-After"))
		assert.Equal(t, "the Puppet compiler behind this server is not answering; try again shortly\n", reply.Body)
	}
	f.awaitFinding("puppet-upstream-down", finding.Fault, "start it")
	assert.Equal(t, 1, f.log.count("does not answer"))
	assert.Equal(t, http.StatusOK, f.Get("certificate/ca").Status)

	up.Store(true)
	f.awaitNoProblem()
}

func TestARevocationEndsOpenConnections(t *testing.T) {
	t.Parallel()
	a, abandoned := fleettest.StartAuthority(t), make(chan struct{})
	f := startFront(t, a, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/slow" {
			_ = http.NewResponseController(w).Flush()
			<-r.Context().Done()
			close(abandoned)
		}
	})
	agent := a.Enrol("web1")
	idle, busy, bystander := f.dial(agent), f.dial(agent), f.dial(a.Enrol("web2"))
	require.Equal(t, http.StatusOK, idle.ask(get("/")))
	require.Equal(t, http.StatusOK, bystander.ask(get("/")))
	_, download := busy.begin(get("/slow"))

	f.awaitInForce(revoke(t, a, fleettest.Names("web1")))
	assert.Equal(t, 2, f.log.count("closed a connection"), "before the revocation counted as enforced")
	for _, stream := range []io.Reader{download, idle.replies} {
		_, err := stream.Read(make([]byte, 1))
		require.Error(t, err)
		require.NotErrorIs(t, err, os.ErrDeadlineExceeded)
	}
	<-abandoned
	assert.Equal(t, http.StatusForbidden, f.dial(agent).ask(get("/")))
	assert.Equal(t, http.StatusOK, bystander.ask(get("/")))
}

func TestTheCompilersHealthCheckFailsWithItsFrontend(t *testing.T) {
	t.Parallel()
	const check = "/status/v1/simple/server"
	a := fleettest.StartAuthority(t)
	f := startFront(t, a, func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "the compiler runs") })
	assert.Equal(t, "the compiler runs", f.Get(check).Body)

	revoke(t, a, &pb.Selection{Targets: []*pb.Target{{Name: "c1", Kind: pb.Kind_KIND_FRONTEND}}})
	f.awaitStatus("/status/v1/simple", http.StatusServiceUnavailable)
	assert.Equal(t, http.StatusServiceUnavailable, f.Get(check).Status)
	assert.Equal(t, http.StatusServiceUnavailable, f.Get("/status/v1/services").Status)
}

// tlsCompiler stands in for a compiler whose TLS settings a test changes.
type tlsCompiler struct {
	*httptest.Server
	settings atomic.Pointer[tls.Config]
	catalogs atomic.Int32
}

func startTLSCompiler(t *testing.T) *tlsCompiler {
	t.Helper()
	c := &tlsCompiler{}
	c.Server = httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if strings.Contains(r.URL.Path, "catalog") {
			c.catalogs.Add(1)
		}
		w.Header().Set("Connection", "close")
		_, _ = io.WriteString(w, r.Header.Get("X-Client-Verify"))
	}))
	c.Config.ErrorLog = log.New(io.Discard, "", 0)
	c.TLS = &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) { return c.settings.Load(), nil }}
	c.StartTLS()
	t.Cleanup(c.Close)
	return c
}

func (c *tlsCompiler) load(t *testing.T, pair tls.Certificate, auth tls.ClientAuthType, trusted ...string) {
	t.Helper()
	pool := x509.NewCertPool()
	for _, path := range trusted {
		text, err := os.ReadFile(path)
		require.NoError(t, err)
		require.True(t, pool.AppendCertsFromPEM(text))
	}
	c.settings.Store(&tls.Config{Certificates: []tls.Certificate{pair}, ClientAuth: auth, ClientCAs: pool})
}

func TestFrontModeSpeaksMutualTLS(t *testing.T) {
	t.Parallel()
	a, compiler, ssldir := fleettest.StartAuthority(t), startTLSCompiler(t), t.TempDir()
	f := newPuppetFrontend(t, a)
	f.config.PuppetUpstream, f.config.PuppetSSLDir, f.config.PuppetReload = compiler.URL, ssldir, "true"
	f.start()
	frontend := filepath.Join(ssldir, "fleetpki-frontend.pem")
	own, err := tls.LoadX509KeyPair(filepath.Join(ssldir, "certs", f.name+".pem"), filepath.Join(ssldir, "private_keys", f.name+".pem"))
	require.NoError(t, err)
	catalog := func() int { return f.Do(http.MethodGet, "/puppet/v3/catalog/web1", nil).Status }

	// Any host has a certificate of this CA, and any user can take a port that is free.
	compiler.load(t, a.Enrol("web1"), tls.RequireAndVerifyClientCert, frontend)
	assert.Equal(t, http.StatusServiceUnavailable, catalog())
	f.awaitFinding("puppet-upstream-down", finding.Fault, "fleetpki-frontend.pem")
	assert.Zero(t, compiler.catalogs.Load())

	for name, mistake := range map[string]func(){
		"no certificate needed": func() { compiler.load(t, own, tls.VerifyClientCertIfGiven, frontend) },
		"agents trusted too": func() {
			compiler.load(t, own, tls.RequireAndVerifyClientCert, frontend, filepath.Join(ssldir, "certs", "ca.pem"))
		},
	} {
		t.Log(name)
		mistake()
		f.awaitFinding("puppet-upstream-exposed", finding.Fault, "client-auth")
		compiler.load(t, own, tls.RequireAndVerifyClientCert, frontend)
		f.awaitNoProblem()
	}

	f.stop()
	f.start()
	assert.Equal(t, http.StatusOK, catalog(), "the compiler still knows the frontend")
}

func TestACompilerElsewhereNeedsAGoodCertificateForItsName(t *testing.T) {
	t.Parallel()
	a, compiler := fleettest.StartAuthority(t), startTLSCompiler(t)
	f := newPuppetFrontend(t, a)
	f.config.PuppetUpstream = strings.Replace(compiler.URL, "127.0.0.1", "localhost", 1)
	f.start()
	frontend := filepath.Join(f.config.Dir, "fleetpki-frontend.pem")
	catalog := func() int { return f.Do(http.MethodGet, "/puppet/v3/catalog/web1", nil).Status }

	assert.Equal(t, http.StatusServiceUnavailable, catalog(), "another CA's certificate")
	compiler.load(t, a.Enrol("web1"), tls.RequireAndVerifyClientCert, frontend)
	assert.Equal(t, http.StatusServiceUnavailable, catalog(), "another host's certificate")
	compiler.load(t, a.Enrol("localhost"), tls.RequireAndVerifyClientCert, frontend)
	assert.Equal(t, http.StatusOK, catalog())
	clean(t, a, "localhost")
	eventually(t, "a revoked compiler is refused", func() bool { return catalog() == http.StatusServiceUnavailable })
}
