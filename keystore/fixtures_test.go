package keystore_test

import (
	"crypto/rsa"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"math/big"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/keystore"
)

func fixture(t *testing.T, name string) string {
	t.Helper()
	data, err := os.ReadFile(filepath.Join("testdata", name))
	require.NoError(t, err)
	return string(data)
}

func loadJSON[T any](t *testing.T, name string) T {
	t.Helper()
	var v T
	require.NoError(t, json.Unmarshal([]byte(fixture(t, name)), &v))
	return v
}

func parse(t *testing.T, text string) keystore.Key {
	t.Helper()
	key, err := keystore.ParseKey([]byte(text))
	require.NoError(t, err)
	return key
}

// modulus returns 2^(bits-1) + low. Nothing here signs, so it need not be a product of primes.
func modulus(bits int, low int64) *big.Int {
	return new(big.Int).SetBit(big.NewInt(low), bits-1, 1)
}

func publicPEM(t *testing.T, n *big.Int, e int) string {
	t.Helper()
	der, err := x509.MarshalPKIXPublicKey(&rsa.PublicKey{N: n, E: e})
	require.NoError(t, err)
	return string(pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: der}))
}

func numberedKey(t *testing.T, i int) keystore.Key {
	t.Helper()
	return parse(t, publicPEM(t, modulus(2048, int64(2*i+1)), 65537))
}
