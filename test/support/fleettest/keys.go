package fleettest

import (
	"crypto"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"math/big"
	mathrand "math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/ca"
)

// NewKey makes a P-256 key.
func NewKey(t testing.TB) crypto.Signer {
	t.Helper()
	key, err := ca.ECP256.Generate()
	require.NoError(t, err)
	return key
}

// CSR returns an agent's request in PEM.
func CSR(t testing.TB, name string, key crypto.Signer, change ...func(*x509.CertificateRequest)) []byte {
	t.Helper()
	template := &x509.CertificateRequest{Subject: pkix.Name{CommonName: name}}
	for _, apply := range change {
		apply(template)
	}
	der, err := x509.CreateCertificateRequest(rand.Reader, template, key)
	require.NoError(t, err)
	return ca.EncodeRequest(der)
}

// SaltKey returns the nth of a fixed series of minion public keys. They have no
// private halves, which makes them instant.
func SaltKey(t testing.TB, n int) string {
	t.Helper()
	var seed [32]byte
	big.NewInt(int64(n)).FillBytes(seed[:])
	modulus := make([]byte, 256)
	_, _ = mathrand.NewChaCha8(seed).Read(modulus)
	modulus[0] |= 0x80
	modulus[len(modulus)-1] |= 1
	der, err := x509.MarshalPKIXPublicKey(&rsa.PublicKey{N: new(big.Int).SetBytes(modulus), E: 65537})
	require.NoError(t, err)
	return string(pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: der}))
}
