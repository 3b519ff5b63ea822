package puppetapi_test

import (
	"crypto"
	"crypto/x509"
	"encoding/base64"
	"math/big"
	"net/http"
	"net/url"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/crypto/ocsp"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func TestOCSP(t *testing.T) {
	a := fleettest.StartAuthority(t, func(o *authority.Options) { o.OCSPURL = "http://ca.example.test/ocsp" })
	bundle, err := ca.ParseCertificates([]byte(a.Puppet().Get("certificate/ca").Body))
	require.NoError(t, err)
	issuer, root, leaf := bundle[0], bundle[1], a.Enrol("web1").Leaf
	assert.Equal(t, []string{"http://ca.example.test/ocsp"}, leaf.OCSPServer)
	request := func(cert, issuer *x509.Certificate, hash crypto.Hash) []byte {
		der, err := ocsp.CreateRequest(cert, issuer, &ocsp.RequestOptions{Hash: hash})
		require.NoError(t, err)
		return der
	}
	post := func(der []byte) []byte { return []byte(a.Puppet().Do(http.MethodPost, "/ocsp", der).Body) }
	answer := func(cert *x509.Certificate, der []byte) *ocsp.Response {
		response, err := ocsp.ParseResponseForCert(der, cert, issuer)
		require.NoError(t, err)
		return response
	}

	first := post(request(leaf, issuer, crypto.SHA1))
	assert.Equal(t, ocsp.Good, answer(leaf, first).Status)
	assert.Equal(t, first, post(request(leaf, issuer, crypto.SHA1)), "a repeated question costs no signature")
	byGet := a.Puppet().Get("/ocsp/" + url.QueryEscape(base64.StdEncoding.EncodeToString(request(leaf, issuer, crypto.SHA256))))
	assert.Equal(t, crypto.SHA256, answer(leaf, []byte(byGet.Body)).IssuerHash)

	_, err = a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("web1"), Reason: ocsp.KeyCompromise})
	require.NoError(t, err)
	revoked := answer(leaf, post(request(leaf, issuer, crypto.SHA1)))
	assert.Equal(t, []int{ocsp.Revoked, ocsp.KeyCompromise}, []int{revoked.Status, revoked.RevocationReason})

	neverIssued := &x509.Certificate{SerialNumber: big.NewInt(7)}
	assert.Equal(t, ocsp.Unknown, answer(neverIssued, post(request(neverIssued, issuer, crypto.SHA1))).Status)
	assert.Equal(t, ocsp.UnauthorizedErrorResponse, post(request(issuer, root, crypto.SHA1)))
	assert.Equal(t, ocsp.MalformedRequestErrorResponse, post([]byte("junk")))
}
