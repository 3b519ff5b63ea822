package token_test

import (
	"crypto/sha256"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/link/token"
)

func FuzzParse(f *testing.F) {
	secret, err := token.New([sha256.Size]byte{1})
	require.NoError(f, err)
	whole := secret.Reveal()
	for _, text := range []string{whole, " " + whole[:50] + "\r\n" + whole[50:], whole[:70], whole + "=", "fleetpki1.token"} {
		f.Add(text)
	}
	_, foreign := token.Parse("")
	_, damaged := token.Parse(whole[:70])
	f.Fuzz(func(t *testing.T, text string) {
		parsed, err := token.Parse(text)
		if err != nil {
			require.Contains(t, []error{foreign, damaged}, err, "the error depends on the secret")
			return
		}
		require.Equal(t, strings.Join(strings.Fields(text), ""), parsed.Reveal(), "a token has one spelling")
		require.True(t, token.Within(parsed.Reveal()))
	})
}

func FuzzProof(f *testing.F) {
	secret, err := token.New([sha256.Size]byte{1})
	require.NoError(f, err)
	f.Add(token.EncodeProof(secret.Prove(token.PuppetClaim("web1", []byte("key")))), "web1", []byte("key"))
	f.Add("fleetpki-proof1.AAAA", "web1\n6b", []byte{})
	f.Fuzz(func(t *testing.T, text, name string, key []byte) {
		claim := token.PuppetClaim(name, key)
		if given := token.DecodeProof(text); claim.ProvedBy(given) {
			require.True(t, claim.ProvedBy(token.DecodeProof(token.EncodeProof(given))))
		}
		proof := token.DecodeProof(token.EncodeProof(secret.Prove(claim)))
		require.True(t, claim.ProvedBy(proof))
		require.False(t, token.SaltClaim(name, key).ProvedBy(proof))
		require.Equal(t, text == name, token.PuppetClaim(text, key).ProvedBy(proof))
	})
}
