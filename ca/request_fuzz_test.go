package ca_test

import (
	"crypto/x509"
	"encoding/pem"
	"os"
	"path/filepath"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/ca"
)

func FuzzRequest(f *testing.F) {
	for _, name := range []string{"plain", "ec", "alt-names", "attributes", "ca-generate"} {
		text, err := os.ReadFile(filepath.Join("testdata", name+".pem"))
		require.NoError(f, err)
		block, _ := pem.Decode(text)
		f.Add(block.Bytes)
	}
	f.Fuzz(func(t *testing.T, der []byte) {
		decoded, err := ca.DecodeRequest(der)
		if err != nil {
			require.ErrorIs(t, err, ca.ErrInvalidRequest)
			return
		}
		require.Contains(t, string(der), decoded.ChallengePassword)
		for _, extension := range decoded.Extensions {
			require.NotEmpty(t, extension.Name())
			require.Contains(t, string(der), extension.Value)
		}
		_, err = ca.ParseRequest("other."+decoded.Name, ca.EncodeRequest(der))
		require.Error(t, err, "a request passed under another name")

		request, err := ca.ParseRequest(decoded.Name, ca.EncodeRequest(der))
		if err != nil {
			return
		}
		csr, err := x509.ParseCertificateRequest(request.DER)
		require.NoError(t, err)
		require.NoError(t, csr.CheckSignature())
		require.NoError(t, ca.CheckName(request.Name))
		require.False(t, request.HasCLIAuth())
		require.Empty(t, csr.URIs)
		for _, extension := range request.Extensions {
			require.True(t, utf8.ValidString(extension.Value))
		}
	})
}
