package skim_test

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"math/big"
	"net"
	"net/url"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/state/skim"
)

func samples(t testing.TB) (all [][]byte) {
	t.Helper()
	key := ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))
	role := asn1.ObjectIdentifier{1, 3, 6, 1, 4, 1, 34380, 1, 3, 13}
	for _, template := range []*x509.Certificate{
		{SerialNumber: big.NewInt(2), NotAfter: time.Date(2049, 12, 31, 23, 59, 59, 0, time.UTC)},
		{SerialNumber: new(big.Int).Lsh(big.NewInt(1), 127), NotAfter: time.Date(2050, 1, 1, 0, 0, 0, 0, time.UTC), DNSNames: []string{"web1", "*.example.test"}},
		{
			SerialNumber: big.NewInt(255), NotAfter: time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC), KeyUsage: x509.KeyUsageDigitalSignature,
			DNSNames: []string{"db1"}, IPAddresses: []net.IP{net.ParseIP("192.0.2.1"), net.ParseIP("2001:db8::1")},
			EmailAddresses: []string{"ops@example.test"}, URIs: []*url.URL{{Scheme: "spiffe", Host: "example.test"}}, OCSPServer: []string{"http://ca"},
			ExtraExtensions: []pkix.Extension{{Id: role, Critical: true, Value: []byte("bare text")}, {Id: append(role, 1), Value: []byte{}}},
		},
	} {
		template.NotBefore = time.Date(1999, 6, 1, 12, 0, 0, 0, time.UTC)
		der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
		require.NoError(t, err)
		all = append(all, der)
	}
	return all
}

func FuzzSkimmingAgreesWithParsing(f *testing.F) {
	for _, der := range samples(f) {
		f.Add(der)
	}
	f.Fuzz(func(t *testing.T, der []byte) {
		var got x509.Certificate
		whole := skim.Certificate(der, &got)
		end, dated := skim.NotAfter(der)
		want, err := x509.ParseCertificate(der)
		// Go ignores the extensions of a certificate that claims an earlier version.
		if err != nil || want.Version < 3 {
			return
		}
		require.True(t, whole && dated)
		require.Zero(t, want.SerialNumber.Cmp(got.SerialNumber))
		require.Equal(t, []time.Time{want.NotBefore.UTC(), want.NotAfter.UTC(), want.NotAfter.UTC()}, []time.Time{got.NotBefore, got.NotAfter, end})
		key, ok := skim.PublicKey(der)
		require.True(t, ok)
		require.Equal(t, want.RawSubjectPublicKeyInfo, key)
		require.Equal(t, want.DNSNames, got.DNSNames)
		require.Equal(t, want.IPAddresses, got.IPAddresses)
		var others []pkix.Extension
		for _, e := range want.Extensions {
			if len(e.Id) != 4 || !e.Id[:3].Equal(asn1.ObjectIdentifier{2, 5, 29}) || e.Id[3] > 127 {
				others = append(others, pkix.Extension{Id: e.Id, Value: e.Value})
			}
		}
		require.Equal(t, others, got.Extensions)
	})
}

func TestACertificateThatIsCutShortIsRefused(t *testing.T) {
	for _, der := range samples(t) {
		for size := range der {
			_, dated := skim.NotAfter(der[:size])
			require.False(t, dated || skim.Certificate(der[:size], &x509.Certificate{}), "%d bytes", size)
		}
	}
}
