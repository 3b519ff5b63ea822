package ca_test

import (
	"crypto/x509"
	"crypto/x509/pkix"
	"net/url"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/ca"
)

func TestProfileMatchesPuppetServer(t *testing.T) {
	theirs, err := ca.ParseCertificates(fixture(t, "attributes-signed.pem"))
	require.NoError(t, err)
	request, err := ca.ParseRequest("ext01.example.test", fixture(t, "attributes.pem"))
	require.NoError(t, err)
	h := newHierarchy(t, ca.RSA2048)
	ours, err := h.signer.Issue(request.Subject, ca.Node, now, 5*year)
	require.NoError(t, err)

	profile := func(cert *x509.Certificate) map[string]pkix.Extension {
		byOID := map[string]pkix.Extension{}
		for _, extension := range cert.Extensions {
			byOID[extension.Id.String()] = extension
		}
		// The key identifiers depend on the CA, and no client reads the Netscape comment.
		for _, oid := range []string{"2.5.29.14", "2.5.29.35", "2.16.840.1.113730.1.13"} {
			delete(byOID, oid)
		}
		return byOID
	}
	assert.Equal(t, profile(theirs[0]), profile(ours))
	assert.Equal(t, theirs[0].Subject.String(), ours.Subject.String())
	assert.Equal(t, theirs[0].SignatureAlgorithm, ours.SignatureAlgorithm)
	assert.Equal(t, h.signer.Certificate().RawSubject, ours.RawIssuer)
	assert.Equal(t, h.signer.Certificate().SubjectKeyId, ours.AuthorityKeyId)
	assert.NotEmpty(t, ours.SubjectKeyId)
	assert.Equal(t, now.Add(-day), ours.NotBefore)
	assert.Equal(t, now.Add(5*year), ours.NotAfter)
	assert.NotContains(t, string(ours.Raw), request.ChallengePassword)
}

func TestIssueTidiesWhatWasAskedAndRenewalKeepsIt(t *testing.T) {
	h := newHierarchy(t, ca.ECP256)
	request, err := ca.ParseRequest("web1", ca.EncodeRequest(requestDER(t, h.leafKey, x509.CertificateRequest{
		Subject:  pkix.Name{CommonName: "web1", Organization: []string{"Example"}},
		DNSNames: []string{"www", "WWW"},
		ExtraExtensions: []pkix.Extension{
			{Id: puppetOID(1, 13), Value: []byte("bare, as Puppet 3 sends it")},
			{Id: puppetOID(1, 20), Value: textExtension(nil, "").Value, Critical: true},
		},
	})))
	require.NoError(t, err)
	cert, err := h.signer.Issue(request.Subject, ca.Node, now, year)
	require.NoError(t, err)
	assert.Equal(t, "CN=web1", cert.Subject.String())
	assert.Equal(t, []string{"www", "web1"}, cert.DNSNames)
	assert.Contains(t, cert.Extensions, textExtension(puppetOID(1, 13), "bare, as Puppet 3 sends it"))
	assert.Contains(t, cert.Extensions, textExtension(puppetOID(1, 20), ""))

	renewed, err := h.signer.Issue(ca.SubjectOf(cert), ca.Node, now.Add(day), year)
	require.NoError(t, err)
	assert.Equal(t, cert.Extensions, renewed.Extensions)
	assert.Equal(t, ca.KeyHash(cert), ca.KeyHash(renewed))
	assert.NotEqual(t, cert.SerialNumber, renewed.SerialNumber)
	assert.Len(t, renewed.SerialNumber.Bytes(), 16)
}

func TestUsages(t *testing.T) {
	h := newHierarchy(t, ca.ECP384)
	options := x509.VerifyOptions{Roots: x509.NewCertPool(), Intermediates: x509.NewCertPool(), CurrentTime: now.Add(-time.Hour)}
	options.Roots.AddCert(h.root.Certificate())
	options.Intermediates.AddCert(h.signer.Certificate())
	works := func(cert *x509.Certificate, purpose x509.ExtKeyUsage) bool {
		options.KeyUsages = []x509.ExtKeyUsage{purpose}
		_, err := cert.Verify(options)
		return err == nil
	}
	for _, usage := range []ca.Usage{ca.Node, ca.Client, ca.Server} {
		cert := h.issue(t, "web1", usage, year)
		assert.Equal(t, usage != ca.Server, works(cert, x509.ExtKeyUsageClientAuth), "usage %d calls", usage)
		assert.Equal(t, usage != ca.Client, works(cert, x509.ExtKeyUsageServerAuth), "usage %d answers", usage)
		assert.Equal(t, usage == ca.Node, cert.VerifyHostname("web1") == nil, "usage %d names the host", usage)
	}
}

func TestRenewalDoesNotCarryARole(t *testing.T) {
	h := newHierarchy(t, ca.ECP256)
	role := &url.URL{Scheme: "fleetpki", Host: "authority"}
	cert, err := h.signer.Issue(ca.Subject{Name: "a", PublicKey: h.leafKey.Public(), URI: role}, ca.Server, now, year)
	require.NoError(t, err)
	assert.Equal(t, []*url.URL{role}, cert.URIs)
	assert.Nil(t, ca.SubjectOf(cert).URI)
}

func TestIssuerLimits(t *testing.T) {
	h := newHierarchy(t, ca.ECP256)
	subject := ca.Subject{Name: "web1", PublicKey: h.leafKey.Public()}
	end := h.signer.Certificate().NotAfter

	assert.Equal(t, end, h.issue(t, "web1", ca.Node, 100*year).NotAfter)

	_, err := h.signer.Issue(subject, ca.Node, now, -time.Hour)
	require.ErrorIs(t, err, ca.ErrNotAllowed)

	_, err = h.signer.Issue(subject, ca.Node, end, year)
	require.ErrorContains(t, err, `"Signer" expired on 2037-02-26`)

	_, err = h.signer.NewIntermediate("Below", h.leafKey, now, year)
	require.ErrorContains(t, err, "sign with the root")

	_, err = ca.NewIssuer(h.signer.Certificate(), h.leafKey)
	require.ErrorContains(t, err, "does not belong")
}

func TestRenewalDue(t *testing.T) {
	h := newHierarchy(t, ca.ECP256)
	issuer := h.signer.Certificate()
	hour := h.issue(t, "web1", ca.Client, time.Hour)
	assert.False(t, ca.RenewalDue(hour, issuer, now.Add(29*time.Minute)), "backdating is not age")
	assert.True(t, ca.RenewalDue(hour, issuer, now.Add(31*time.Minute)))
	assert.False(t, ca.RenewalDue(h.issue(t, "web1", ca.Client, 20*year), issuer, now.Add(9*year)), "it ends with the CA already")
}
