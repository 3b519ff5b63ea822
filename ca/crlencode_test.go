package ca_test

import (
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

	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/ca"
)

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
