package ca_test

import (
	"crypto/x509"
	"crypto/x509/pkix"
	"math/big"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	zx509 "github.com/zmap/zcrypto/x509"
	"github.com/zmap/zlint/v3"
	"github.com/zmap/zlint/v3/lint"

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

// The findings that Puppet makes unavoidable. A test names each one that it
// expects, so an exception that is no longer needed fails too.
const (
	// Puppet's node profile gives keyEncipherment to every key, EC ones too.
	ecKeyEncipherment = "e_ecdsa_allowed_ku"
	// A certname may pass 64 characters, and Puppet reads it from the common name.
	longCommonName = "e_subject_common_name_max_length"
	// A certname need not be a DNS name, yet it is always an alt name.
	longLabel = "e_rfc_dnsname_label_too_long"
	// Any node certificate can front a server, so the authority proves itself by
	// a URI, whose host is on purpose no name that anyone could own.
	roleURI = "e_ext_san_uri_host_not_fqdn_or_ip"
)

func findings(t *testing.T, results *zlint.ResultSet) []string {
	t.Helper()
	var found []string
	passed := 0
	for name, result := range results.Results {
		if result.Status >= lint.Warn {
			found = append(found, name)
		} else if result.Status == lint.Pass {
			passed++
		}
	}
	require.NotZero(t, passed, "no lint applied")
	return found
}

func TestRFC5280(t *testing.T) {
	registry, err := lint.GlobalRegistry().Filter(lint.FilterOptions{
		IncludeSources: lint.SourceList{lint.RFC5280, lint.RFC5480, lint.RFC3279, lint.RFC8813},
	})
	require.NoError(t, err)

	for _, keyType := range []ca.KeyType{ca.RSA2048, ca.ECP256, ca.ECP384} {
		t.Run(string(keyType), func(t *testing.T) {
			h := newHierarchy(t, keyType)
			check := func(name string, cert *x509.Certificate, expected ...string) {
				parsed, err := zx509.ParseCertificate(cert.Raw)
				require.NoError(t, err)
				assert.ElementsMatch(t, expected, findings(t, zlint.LintCertificateEx(parsed, registry)), name)
			}
			full := func(usage ca.Usage, uri *url.URL) *x509.Certificate {
				cert, err := h.signer.Issue(ca.Subject{
					Name: "web1.example.test", PublicKey: h.leafKey.Public(), URI: uri,
					AltNames:   ca.SortAltNames([]string{"puppet", "192.0.2.1", "2001:db8::1"}),
					Extensions: []ca.Extension{{OID: puppetOID(1, 19), Value: "zürich-1"}},
				}, usage, now, year)
				require.NoError(t, err)
				return cert
			}
			var node []string
			if keyType != ca.RSA2048 {
				node = []string{ecKeyEncipherment}
			}
			check("root", h.root.Certificate())
			check("intermediate", h.signer.Certificate())
			check("client", h.issue(t, "alice", ca.Client, year))
			check("server", full(ca.Server, nil))
			check("authority", full(ca.Server, &url.URL{Scheme: "fleetpki", Host: "authority"}), roleURI)
			check("node", full(ca.Node, nil), node...)
			check("node with a long name", h.issue(t, strings.Repeat("a", 70)+".example.test", ca.Node, year), append(node, longCommonName, longLabel)...)

			for name, crl := range map[string]*x509.RevocationList{
				"root's CRL": signCRL(t, h.root, nil, now),
				"empty CRL":  signCRL(t, h.signer, nil, now),
				"CRL": signCRL(t, h.signer, nil, now,
					ca.Revoked{Serial: full(ca.Node, nil).SerialNumber, Time: now, Reason: 1},
					ca.Revoked{Serial: big.NewInt(7), Time: now}),
			} {
				parsed, err := zx509.ParseRevocationList(crl.Raw)
				require.NoError(t, err)
				assert.Empty(t, findings(t, zlint.LintRevocationListEx(parsed, registry)), name)
			}
		})
	}
}
