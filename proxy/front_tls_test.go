package proxy_test

import (
	"crypto/tls"
	"crypto/x509"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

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
