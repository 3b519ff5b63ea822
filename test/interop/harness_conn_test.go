//go:build interop && linux

package interop

import (
	"bufio"
	"crypto/tls"
	"crypto/x509"
	"io"
	"maps"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// conn is one connection that stays open. An http.Client would hide its end by dialling again.
type conn struct {
	net.Conn
	reader *bufio.Reader
}

// dial connects as an agent, or with no certificate if that is nil.
func (s *server) dial(t *testing.T, a *agent) *conn {
	t.Helper()
	config := &tls.Config{RootCAs: x509.NewCertPool(), ServerName: "localhost"}
	require.True(t, config.RootCAs.AppendCertsFromPEM([]byte(readFile(t, s.bundle))))
	if s.tls != nil {
		config = s.tls.Clone()
	}
	if a != nil {
		pair, err := tls.LoadX509KeyPair(a.certificateFile(), a.keyFile())
		require.NoError(t, err)
		// Go would hold back a certificate that spells its issuer otherwise than the server does.
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &pair, nil }
	}
	return newConn(t, tls.Client(dialPort(t, s.port), config))
}

func dialPort(t *testing.T, port int) net.Conn {
	t.Helper()
	c, err := net.Dial("tcp", loopback(port))
	require.NoError(t, err)
	t.Cleanup(func() { _ = c.Close() })
	return c
}

func newConn(t *testing.T, c net.Conn) *conn {
	t.Helper()
	require.NoError(t, c.SetDeadline(time.Now().Add(patience)))
	return &conn{c, bufio.NewReader(c)}
}

func (c *conn) try(t *testing.T, method, path, body string, header http.Header) (reply, error) {
	t.Helper()
	request, err := http.NewRequestWithContext(t.Context(), method, "https://localhost"+path, strings.NewReader(body))
	require.NoError(t, err)
	request.Header.Set("Accept", "application/json")
	maps.Copy(request.Header, header)
	if err := request.Write(c); err != nil {
		return reply{}, err
	}
	response, err := http.ReadResponse(c.reader, request)
	if err != nil {
		return reply{}, err
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	return reply{response.StatusCode, response.Header, string(text)}, err
}

// tryCatalog asks for the catalog of a name.
func (c *conn) tryCatalog(t *testing.T, name string, header http.Header) (reply, error) {
	t.Helper()
	return c.try(t, http.MethodGet, "/puppet/v3/catalog/"+name+"?environment=production", "", header)
}

// catalog is tryCatalog for a server that must answer with this status.
func (c *conn) catalog(t *testing.T, name string, header http.Header, status int) string {
	t.Helper()
	r, err := c.tryCatalog(t, name, header)
	require.NoError(t, err)
	require.Equal(t, status, r.status, r.body)
	return r.body
}

// waitUntilServed waits for a Puppet Server, which reads a new CRL in the
// background, to serve an agent or to refuse it.
func (p *puppetServer) waitUntilServed(t *testing.T, a *agent, served bool) {
	t.Helper()
	api := p.api()
	waitFor(t, p.name+" to read its CRL", func() bool {
		c := api.dial(t, a)
		defer c.Close()
		r, err := c.tryCatalog(t, a.name, nil)
		return served == (err == nil && r.status == http.StatusOK)
	}, p.daemon)
}
