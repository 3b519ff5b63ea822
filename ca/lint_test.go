package ca_test

import (
	"crypto/x509"
	"math/big"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	zx509 "github.com/zmap/zcrypto/x509"
	"github.com/zmap/zlint/v3"
	"github.com/zmap/zlint/v3/lint"

	"github.com/fleetpki/fleetpki/ca"
)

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
