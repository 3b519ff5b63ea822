package crlpoint_test

import (
	"crypto/x509"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/link/crlpoint"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func TestEveryURLThatIsTakenLeadsToACRL(t *testing.T) {
	issuer := &x509.Certificate{}
	for _, point := range []string{"http://ca", "http://ca/", "http://ca:8888/crl", "http://[::1]/pki/My%20CA.crl", "http://ca/ocsp.crl"} {
		require.NoError(t, crlpoint.Check(point))
		request := httptest.NewRequestWithContext(t.Context(), http.MethodGet, crlpoint.Of(point, issuer), nil)
		assert.True(t, crlpoint.Asked(request), point)
		assert.Equal(t, ca.IssuerID(issuer), crlpoint.Issuer(request))
	}
	for _, point := range []string{
		"", "ca/crl", "https://ca/crl", "ldap://ca", "http://:80/crl", "http://ca:0/", "http://ca:70000/", "http://u:secret@ca/crl",
		"http://ca/crl?", "http://ca/crl#a", "http://ca/a b", "http://cä/crl", "http://ca/ocsp", "http://ca/ocsp/crl", "http://ca/MAIN",
	} {
		require.Error(t, crlpoint.Check(point), point)
	}
	for _, path := range []string{"/ocsp/junk", "/MEIwQA%3D%3D", "//MEIwQA=="} {
		assert.False(t, crlpoint.Asked(httptest.NewRequestWithContext(t.Context(), http.MethodGet, path, nil)), path)
	}
}

func TestVerify(t *testing.T) {
	sign := func() (issuer *x509.Certificate, earlier, current *x509.RevocationList) {
		a := fleettest.StartAuthority(t)
		a.Enrol("web1")
		earlier = a.Puppet().CRLs()[0]
		_, err := a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("web1")})
		require.NoError(t, err)
		return a.Puppet().Certificate("ca"), earlier, a.Puppet().CRLs()[0]
	}
	issuer, earlier, current := sign()
	_, _, foreign := sign()
	verify := func(status int, body []byte, want *x509.RevocationList) error {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Location", "/elsewhere")
			w.WriteHeader(status)
			_, _ = w.Write(body)
		}))
		defer server.Close()
		return crlpoint.Verify(t.Context(), server.URL, issuer, want)
	}
	require.NoError(t, verify(http.StatusOK, current.Raw, current))
	require.NoError(t, verify(http.StatusOK, current.Raw, earlier), "a list may be signed during the look")
	require.ErrorIs(t, verify(http.StatusOK, earlier.Raw, current), crlpoint.ErrStale)
	require.ErrorContains(t, verify(http.StatusOK, foreign.Raw, current), "another CA")
	require.ErrorContains(t, verify(http.StatusOK, ca.EncodeCRL(current.Raw), current), "no CRL in DER")
	require.ErrorContains(t, verify(http.StatusFound, current.Raw, current), "302")
}
