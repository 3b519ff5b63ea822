package keyfile_test

import (
	"bytes"
	"crypto"
	"crypto/ecdsa"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
)

func block(label string, der []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: label, Bytes: der})
}

func TestParse(t *testing.T) {
	rsaKey, err := ca.RSA2048.Generate()
	require.NoError(t, err)
	ecKey, err := ca.ECP256.Generate()
	require.NoError(t, err)
	sec1, err := x509.MarshalECPrivateKey(ecKey.(*ecdsa.PrivateKey))
	require.NoError(t, err)
	pkcs8, err := keyfile.Encode(ecKey)
	require.NoError(t, err)

	tests := []struct {
		name    string
		text    []byte
		want    crypto.Signer
		refusal string
	}{
		{name: "from Puppet Server", text: block("RSA PRIVATE KEY", x509.MarshalPKCS1PrivateKey(rsaKey.(*rsa.PrivateKey))), want: rsaKey},
		{name: "from openssl ecparam", text: slices.Concat(block("EC PARAMETERS", []byte{6}), block("EC PRIVATE KEY", sec1)), want: ecKey},
		{name: "saved on Windows", text: bytes.ReplaceAll(pkcs8, []byte("\n"), []byte("\r\n")), want: ecKey},
		{name: "empty", refusal: "no readable private key"},
		{name: "cut short", text: pkcs8[:100], refusal: "no readable private key"},
		{name: "garbled", text: block("PRIVATE KEY", sec1[1:]), refusal: "no readable private key"},
		{name: "the public half", text: block("PUBLIC KEY", sec1), refusal: "no readable private key"},
		{name: "encrypted", text: block("ENCRYPTED PRIVATE KEY", sec1), refusal: "encrypted"},
		{name: "encrypted the old way", refusal: "encrypted", text: pem.EncodeToMemory(&pem.Block{
			Type: "EC PRIVATE KEY", Headers: map[string]string{"Proc-Type": "4,ENCRYPTED"}, Bytes: sec1,
		})},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			key, err := keyfile.Parse(tt.text)
			if tt.refusal != "" {
				assert.ErrorContains(t, err, tt.refusal)
				return
			}
			require.NoError(t, err)
			assert.True(t, ca.SameKey(tt.want.Public(), key.Public()))
		})
	}
}

func TestReadOrCreateKeepsTheKey(t *testing.T) {
	path := filepath.Join(t.TempDir(), "key.pem")
	_, err := keyfile.Read(path)
	require.ErrorIs(t, err, fs.ErrNotExist)

	first, err := keyfile.ReadOrCreate(path, ca.ECP256)
	require.NoError(t, err)
	again, err := keyfile.ReadOrCreate(path, ca.ECP384)
	require.NoError(t, err)

	der, err := keyfile.Request(again)
	require.NoError(t, err)
	csr, err := ca.ParseKeyRequest(der)
	require.NoError(t, err)
	assert.True(t, ca.SameKey(first.Public(), csr.PublicKey))

	if runtime.GOOS != "windows" {
		info, err := os.Stat(path)
		require.NoError(t, err)
		assert.Equal(t, fs.FileMode(0o600), info.Mode())
	}
}

func TestReadOrCreateReplacesNothing(t *testing.T) {
	t.Chdir(t.TempDir())
	require.NoError(t, os.WriteFile("damaged.pem", []byte("junk"), 0o600))
	_, err := keyfile.ReadOrCreate("damaged.pem", ca.ECP256)
	require.ErrorContains(t, err, "damaged.pem: it holds no readable private key")

	if err := os.Symlink("unmounted/key.pem", "link.pem"); err != nil {
		t.Skipf("no symbolic links here: %v", err)
	}
	_, err = keyfile.ReadOrCreate("link.pem", ca.ECP256)
	assert.ErrorContains(t, err, "which is missing")
}
