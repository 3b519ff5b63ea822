package keystore_test

import (
	"crypto/x509"
	"encoding/pem"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/keystore"
)

func FuzzParseKey(f *testing.F) {
	paths, err := filepath.Glob("testdata/keys/*.pub")
	require.NoError(f, err)
	for _, path := range paths {
		text, err := os.ReadFile(path)
		require.NoError(f, err)
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		key, err := keystore.ParseKey(text)
		if err != nil {
			require.ErrorIs(t, err, keystore.ErrInvalidKey)
			return
		}
		require.Equal(t, string(text), key.Text)
		require.NotContains(t, key.Text, "PRIVATE KEY")
		require.GreaterOrEqual(t, key.Public().N.BitLen(), 2048)

		der, err := x509.MarshalPKIXPublicKey(key.Public())
		require.NoError(t, err)
		for _, spelling := range [][]byte{keystore.FileText(key.Text), pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: der})} {
			if len(spelling) <= keystore.MaxKeySize {
				again, err := keystore.ParseKey(spelling)
				require.NoError(t, err)
				require.Equal(t, key.Identity, again.Identity)
			}
		}
		if block, _ := pem.Decode(text); block != nil {
			if other, err := x509.ParsePKIXPublicKey(block.Bytes); err == nil {
				require.True(t, key.Public().Equal(other), "another reader finds another key")
			}
		}
	})
}
