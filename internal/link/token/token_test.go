package token_test

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/link/token"
)

var root = sha256.Sum256([]byte("root"))

func newToken(t *testing.T) token.Token {
	t.Helper()
	made, err := token.New(root)
	require.NoError(t, err)
	return made
}

func TestRead(t *testing.T) {
	made := newToken(t)
	text := made.Reveal()
	for name, content := range map[string]string{
		"as printed":      text + "\n",
		"wrapped by mail": text[:72] + "\r\n  " + text[72:],
		"with a note":     "# for compiler1\n\n" + text,
		"from PowerShell": "\xff\xfe" + strings.Join(strings.Split(text+"\r\n", ""), "\x00") + "\x00",
	} {
		t.Run(name, func(t *testing.T) {
			path := filepath.Join(t.TempDir(), "token")
			require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
			read, err := token.Read(path)
			require.NoError(t, err)
			assert.Equal(t, text, read.Reveal())
			assert.Equal(t, root, read.Root())
		})
	}
}

func TestReadExplainsSlips(t *testing.T) {
	t.Chdir(t.TempDir())
	text := newToken(t).Reveal()
	require.NoError(t, os.WriteFile("empty", nil, 0o600))
	require.NoError(t, os.WriteFile("twice", []byte(text+"\n"+text), 0o600))
	for path, cause := range map[string]string{
		"empty":           "not a fleetpki token",
		"twice":           "mistyped",
		"fleetpki1.token": "check the path",
		text:              "not the token",
		text[:90]:         "not the token",
	} {
		_, err := token.Read(path)
		require.ErrorContains(t, err, cause)
		assert.NotContains(t, err.Error(), text[60:80])
	}
}

func TestEveryTypoIsCaught(t *testing.T) {
	text := newToken(t).Reveal()
	for i := range len(text) {
		other := "A"
		if text[i] == 'A' {
			other = "B"
		}
		for _, slip := range []string{text[:i], text[:i] + text[i+1:], text[:i] + other + text[i+1:]} {
			_, err := token.Parse(slip)
			require.Error(t, err, "at %d", i)
		}
	}
}

func TestPrintingShowsOnlyTheID(t *testing.T) {
	made := newToken(t)
	for _, verb := range []string{"%v", "%+v", "%#v", "%s", "%d"} {
		assert.Equal(t, "token "+token.ID(made.PublicKey()), fmt.Sprintf(verb, made))
	}
}

func TestProofHoldsForOneClaim(t *testing.T) {
	claim := token.JoinClaim(pb.Role_ROLE_FRONTEND, []byte("key"))
	proof := newToken(t).Prove(claim)
	assert.True(t, claim.ProvedBy(proof))

	renamed := claim
	renamed.Name = "web2"
	assert.False(t, renamed.ProvedBy(proof))
	assert.False(t, token.JoinClaim(pb.Role_ROLE_ADMIN, claim.PublicKey).ProvedBy(proof))
	assert.False(t, token.JoinClaim(pb.Role_ROLE_FRONTEND, []byte("swapped")).ProvedBy(proof))

	assert.False(t, claim.ProvedBy(&pb.TokenProof{TokenKey: newToken(t).PublicKey(), Signature: proof.GetSignature()}))
	assert.False(t, claim.ProvedBy(&pb.TokenProof{TokenKey: []byte("short"), Signature: proof.GetSignature()}))
	assert.False(t, claim.ProvedBy(nil))
}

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
