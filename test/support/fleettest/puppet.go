package fleettest

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
)

// Puppet is a client of the CA API of an authority or a frontend.
type Puppet struct {
	t       testing.TB
	client  *http.Client
	address string
}

// Reply is an HTTP reply, read whole.
type Reply struct {
	Status int
	Header http.Header
	Body   string
}

// Puppet returns a client of the authority that shows cert, if one is given.
func (a *Authority) Puppet(cert ...tls.Certificate) Puppet {
	return Puppet{a.t, a.HTTP(cert...), a.PuppetAddress}
}

// At returns the same client for another server, such as a frontend.
func (p Puppet) At(address string) Puppet { return Puppet{p.t, p.client, address} }

// Do sends a request. A path without a leading slash is under /puppet-ca/v1/.
// Headers come as name and value in turn.
func (p Puppet) Do(method, path string, body []byte, headers ...string) Reply {
	p.t.Helper()
	if !strings.HasPrefix(path, "/") {
		path = "/puppet-ca/v1/" + path
	}
	request, err := http.NewRequestWithContext(p.t.Context(), method, "https://"+p.address+path, bytes.NewReader(body))
	require.NoError(p.t, err)
	for i := 0; i+1 < len(headers); i += 2 {
		request.Header.Add(headers[i], headers[i+1])
	}
	response, err := p.client.Do(request)
	require.NoError(p.t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	require.NoError(p.t, err)
	return Reply{response.StatusCode, response.Header, string(text)}
}

// Get sends a GET.
func (p Puppet) Get(path string, headers ...string) Reply {
	p.t.Helper()
	return p.Do(http.MethodGet, path, nil, headers...)
}

// Submit sends a certificate request.
func (p Puppet) Submit(name string, csr []byte) Reply {
	p.t.Helper()
	return p.Do(http.MethodPut, "certificate_request/"+name, csr)
}

// Certificate fetches a certificate that must exist.
func (p Puppet) Certificate(name string) *x509.Certificate {
	p.t.Helper()
	reply := p.Get("certificate/" + name)
	require.Equal(p.t, http.StatusOK, reply.Status, reply.Body)
	certs, err := ca.ParseCertificates([]byte(reply.Body))
	require.NoError(p.t, err)
	return certs[0]
}

// CRLs fetches the CRL chain.
func (p Puppet) CRLs() []*x509.RevocationList {
	p.t.Helper()
	crls, err := ca.ParseCRLs([]byte(p.Get("certificate_revocation_list/ca").Body))
	require.NoError(p.t, err)
	return crls
}

// Lists reports whether the signer's CRL holds cert.
func (p Puppet) Lists(cert *x509.Certificate) bool {
	p.t.Helper()
	for _, entry := range p.CRLs()[0].RevokedCertificateEntries {
		if entry.SerialNumber.Cmp(cert.SerialNumber) == 0 {
			return true
		}
	}
	return false
}

// Names selects exact names of both kinds.
func Names(names ...string) *pb.Selection {
	s := &pb.Selection{}
	for _, name := range names {
		s.Targets = append(s.Targets, &pb.Target{Name: name})
	}
	return s
}

// Enrol takes a new host through request and signing.
func (a *Authority) Enrol(name string, change ...func(*x509.CertificateRequest)) tls.Certificate {
	a.t.Helper()
	key, agent := NewKey(a.t), a.Puppet()
	reply := agent.Submit(name, CSR(a.t, name, key, change...))
	require.Equal(a.t, http.StatusOK, reply.Status, reply.Body)
	_, err := a.Admin.Sign(a.t.Context(), &pb.SignRequest{Selection: Names(name), AllowAltNames: true})
	require.NoError(a.t, err)
	cert := agent.Certificate(name)
	return tls.Certificate{Certificate: [][]byte{cert.Raw}, PrivateKey: key, Leaf: cert}
}
