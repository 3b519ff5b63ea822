//go:build interop && linux

package interop

import (
	"cmp"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"io"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// This client uses none of fleetpki's packages, so that it cannot share their faults.
const (
	certificatePath = "/puppet-ca/v1/certificate/"
	requestPath     = "/puppet-ca/v1/certificate_request/"
	bundlePath      = certificatePath + "ca"
	crlPath         = "/puppet-ca/v1/certificate_revocation_list/ca"
)

type reply struct {
	status int
	header http.Header
	body   string
}

// try makes one call on a new, verified connection, with no client certificate.
func (s *server) try(t *testing.T, method, path, body string) (reply, error) {
	t.Helper()
	bundle, err := os.ReadFile(s.bundle)
	if err != nil {
		return reply{}, err
	}
	config := &tls.Config{RootCAs: x509.NewCertPool(), ServerName: "localhost"}
	config.RootCAs.AppendCertsFromPEM(bundle)
	client := http.Client{Timeout: patience, Transport: &http.Transport{TLSClientConfig: cmp.Or(s.tls, config), DisableKeepAlives: true}}

	request, err := http.NewRequestWithContext(t.Context(), method, "https://"+loopback(s.port)+path, strings.NewReader(body))
	require.NoError(t, err)
	request.Host = config.ServerName // Puppet Server refuses any other.
	response, err := client.Do(request)
	if err != nil {
		return reply{}, err
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	return reply{response.StatusCode, response.Header, string(text)}, err
}

// call is try for a server that must answer.
func (s *server) call(t *testing.T, method, path, body string) reply {
	t.Helper()
	r, err := s.try(t, method, path, body)
	require.NoError(t, err, s.name)
	return r
}

// get returns the body of something that must be there.
func (s *server) get(t *testing.T, path string) string {
	t.Helper()
	r := s.call(t, http.MethodGet, path, "")
	require.Equal(t, http.StatusOK, r.status, "%s on %s: %s", path, s.name, r.body)
	return r.body
}

// submit sends a request for name, with a new key.
func (s *server) submit(t *testing.T, name string) reply {
	t.Helper()
	return s.call(t, http.MethodPut, requestPath+name, newRequest(t, name))
}

func newRequest(t *testing.T, name string) string {
	t.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(t, err)
	der, err := x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{Subject: pkix.Name{CommonName: name}}, key)
	require.NoError(t, err)
	return string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: der}))
}

// enrol gets name a certificate, in PEM, for tests that need no real agent.
func (f *fleet) enrol(t *testing.T, through *server, name string) string {
	t.Helper()
	r := through.submit(t, name)
	require.Equal(t, http.StatusOK, r.status, r.body)
	f.cli(t, "sign", name).ok(t)
	return through.get(t, certificatePath+name)
}

// revokes reports whether the signer's CRL, as s serves it, lists a PEM certificate.
func (s *server) revokes(t *testing.T, certificate string) bool {
	t.Helper()
	cert := parseCertificate(t, certificate)
	crl, err := x509.ParseRevocationList(firstBlock(t, s.get(t, crlPath)))
	require.NoError(t, err)
	return slices.ContainsFunc(crl.RevokedCertificateEntries, func(entry x509.RevocationListEntry) bool {
		return entry.SerialNumber.Cmp(cert.SerialNumber) == 0
	})
}

func parseCertificate(t *testing.T, text string) *x509.Certificate {
	t.Helper()
	cert, err := x509.ParseCertificate(firstBlock(t, text))
	require.NoError(t, err)
	return cert
}

func firstBlock(t *testing.T, text string) []byte {
	t.Helper()
	block, _ := pem.Decode([]byte(text))
	require.NotNil(t, block, "no PEM in %q", text)
	return block.Bytes
}
