package ca_test

import (
	"bytes"
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"io"
	"math/big"
	mathrand "math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/ca"
)

func serials(crl *x509.RevocationList) []int64 {
	var listed []int64
	for _, entry := range crl.RevokedCertificateEntries {
		listed = append(listed, entry.SerialNumber.Int64())
	}
	return listed
}

func TestCRLDates(t *testing.T) {
	h := newHierarchy(t, ca.ECP256)
	crl := signCRL(t, h.signer, nil, now)
	assert.Equal(t, now.Add(-day), crl.ThisUpdate)
	assert.Equal(t, now.Add(5*year), crl.NextUpdate)
	assert.Equal(t, h.root.Certificate().NotAfter, signCRL(t, h.root, nil, now).NextUpdate)

	assert.False(t, ca.CRLDue(crl, now.Add(7*day)))
	assert.True(t, ca.CRLDue(crl, now.Add(30*day)))
	assert.True(t, ca.CRLDue(crl, now.Add(-2*day)), "signed by a clock that was ahead")
	assert.True(t, ca.CRLDue(&x509.RevocationList{ThisUpdate: now, NextUpdate: now.Add(7 * day)}, now), "a short-lived import")
}

func TestCRLNumberAlwaysGrows(t *testing.T) {
	h := newHierarchy(t, ca.ECP256)
	first := signCRL(t, h.signer, nil, now)
	last := signCRL(t, h.signer, first, now)
	for name, next := range map[string]*x509.RevocationList{
		"in the same instant":       signCRL(t, h.signer, last, now),
		"clock set back":            signCRL(t, h.signer, last, now.Add(-time.Hour)),
		"older backup restored":     signCRL(t, h.signer, first, now.Add(time.Second)),
		"imported without a number": signCRL(t, h.signer, &x509.RevocationList{}, now.Add(time.Second)),
	} {
		assert.Positive(t, next.Number.Cmp(last.Number), name)
	}
}

func TestCRLListsEachSerialOnce(t *testing.T) {
	crl := signCRL(t, newHierarchy(t, ca.ECP256).signer, nil, now,
		ca.Revoked{Serial: big.NewInt(7), Time: now.Add(-2 * day), Reason: 4},
		ca.Revoked{Serial: big.NewInt(7), Time: now})
	require.Equal(t, []int64{7}, serials(crl))
	assert.Equal(t, now.Add(-2*day), crl.RevokedCertificateEntries[0].RevocationTime)
	assert.Equal(t, 4, crl.RevokedCertificateEntries[0].ReasonCode)
}

func TestCRLDropsAnExpiredCertificateOneListLater(t *testing.T) {
	signer := newHierarchy(t, ca.ECP256).signer
	revoked := []ca.Revoked{
		{Serial: big.NewInt(1), Time: now, NotAfter: now.Add(10 * day)},
		{Serial: big.NewInt(2), Time: now, NotAfter: now.Add(year)},
		{Serial: big.NewInt(3), Time: now}, // Cleaned before an import, so its end is unknown.
	}
	var crl *x509.RevocationList
	for month, want := range [][]int64{{1, 2, 3}, {1, 2, 3}, {2, 3}} {
		crl = signCRL(t, signer, crl, now.AddDate(0, month, 0), revoked...)
		assert.Equal(t, want, serials(crl), "month %d", month)
	}
}

func TestOutlineAgreesWithTheWholeCRL(t *testing.T) {
	signer := newHierarchy(t, ca.ECP256).signer
	for _, count := range []int{0, 1, 300} {
		var revoked []ca.Revoked
		for n := range count {
			revoked = append(revoked, ca.Revoked{Serial: big.NewInt(int64(n + 1)), Time: now, Reason: n % 2})
		}
		crl := signCRL(t, signer, nil, now, revoked...)
		outline, entries, err := ca.OutlineCRL(crl.Raw)
		require.NoError(t, err)
		assert.Equal(t, count, entries)
		assert.Equal(t, &x509.RevocationList{Raw: crl.Raw, Issuer: crl.Issuer, Number: crl.Number, ThisUpdate: crl.ThisUpdate, NextUpdate: crl.NextUpdate}, outline)
	}
}

func TestOutlineRefusesWhatIsNoCRL(t *testing.T) {
	signer := newHierarchy(t, ca.ECP256).signer
	crl := signCRL(t, signer, nil, now, ca.Revoked{Serial: big.NewInt(7), Time: now})
	entry := crl.RevokedCertificateEntries[0].Raw
	for name, der := range map[string][]byte{
		"empty":           nil,
		"cut short":       crl.Raw[:len(crl.Raw)-1],
		"a certificate":   signer.Certificate().Raw,
		"a mangled entry": bytes.Replace(crl.Raw, entry, make([]byte, len(entry)), 1),
	} {
		_, _, err := ca.OutlineCRL(der)
		assert.Error(t, err, name)
	}
}

func TestARootsListsFollowOneWithoutANumber(t *testing.T) {
	root := newHierarchy(t, ca.ECP256).root
	unnumbered := &x509.RevocationList{ThisUpdate: now.Add(-time.Hour).Truncate(time.Second)}
	previous := unnumbered
	for range 2 {
		der, err := root.ResignCRL(previous, now)
		require.NoError(t, err)
		previous, err = ca.ParseCRL(der)
		require.NoError(t, err)
		assert.Positive(t, ca.CompareCRLs(previous, unnumbered))
		assert.Negative(t, ca.CompareCRLs(unnumbered, previous))
	}
}

func selfSigned(t *testing.T, key crypto.Signer) *x509.Certificate {
	t.Helper()
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "Ünïcode CA", Organization: []string{"Fleet"}}, NotAfter: now.Add(30 * year),
		IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	require.NoError(t, err)
	cert, err := x509.ParseCertificate(der)
	require.NoError(t, err)
	return cert
}

func TestCRLsAreEncodedAsGoEncodesThem(t *testing.T) {
	rsaKey, err := ca.RSA2048.Generate()
	require.NoError(t, err)
	keys := []crypto.Signer{rsaKey, ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))}
	for _, curve := range []elliptic.Curve{elliptic.P224(), elliptic.P256(), elliptic.P384(), elliptic.P521()} {
		key, err := ecdsa.GenerateKey(curve, rand.Reader)
		require.NoError(t, err)
		keys = append(keys, key)
	}
	random := mathrand.New(mathrand.NewPCG(1, 2))
	for _, key := range keys {
		cert := selfSigned(t, key)
		issuer, err := ca.NewIssuer(cert, key)
		require.NoError(t, err)
		// The sizes take the list through each width of a DER length, and the dates past 2049.
		for n, size := range []int{0, 1, 3, 10, 3000} {
			signedAt := now.AddDate(10*n, 0, 0).In(time.FixedZone("east", 5*3600))
			want := &x509.RevocationList{}
			var revoked []ca.Revoked
			for serial := new(big.Int); len(revoked) < size; {
				r := ca.Revoked{Serial: serial, Time: signedAt.AddDate(-random.IntN(120), 0, -2), Reason: random.IntN(11)}
				revoked = append(revoked, r)
				want.RevokedCertificateEntries = append(want.RevokedCertificateEntries,
					x509.RevocationListEntry{SerialNumber: r.Serial, RevocationTime: r.Time, ReasonCode: r.Reason})
				serial = new(big.Int).Add(serial, new(big.Int).Lsh(big.NewInt(1+random.Int64N(255)), uint(len(revoked)/22)))
			}
			random.Shuffle(size, func(i, j int) { revoked[i], revoked[j] = revoked[j], revoked[i] })

			got := signCRL(t, issuer, nil, signedAt, revoked...)
			require.NoError(t, got.CheckSignatureFrom(cert))
			want.Number, want.ThisUpdate, want.NextUpdate = big.NewInt(signedAt.UnixMilli()), signedAt.Add(-ca.Backdate), got.NextUpdate
			der, err := x509.CreateRevocationList(rand.Reader, want, cert, key)
			require.NoError(t, err)
			want, err = x509.ParseRevocationList(der)
			require.NoError(t, err)
			require.Equal(t, want.RawTBSRevocationList, got.RawTBSRevocationList, "%T, %d entries", key, size)
			if key == rsaKey {
				require.Equal(t, want.Raw, got.Raw)
			}
		}
	}
}

type faultySigner struct{ crypto.Signer }

func (s faultySigner) Sign(random io.Reader, digest []byte, opts crypto.SignerOpts) ([]byte, error) {
	return s.Signer.Sign(random, make([]byte, len(digest)), opts)
}

func TestNoBadCRLLeavesTheIssuer(t *testing.T) {
	key, err := ca.ECP256.Generate()
	require.NoError(t, err)
	for _, tt := range []struct {
		want     string
		key      crypto.Signer
		revoked  []ca.Revoked
		previous *x509.RevocationList
	}{
		{want: "verification failure", key: faultySigner{key}},
		{want: "has no time", key: key, revoked: []ca.Revoked{{Serial: big.NewInt(1)}}},
		{want: "20 octets", key: key, previous: &x509.RevocationList{Number: new(big.Int).Lsh(big.NewInt(1), 159)}},
	} {
		issuer, err := ca.NewIssuer(selfSigned(t, key), tt.key)
		require.NoError(t, err)
		der, err := issuer.SignCRL(tt.revoked, tt.previous, now)
		require.ErrorContains(t, err, tt.want)
		require.Nil(t, der)
	}
}
