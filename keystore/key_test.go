package keystore_test

import (
	"crypto/x509"
	"encoding/pem"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/keystore"
)

type recordedSpellings struct {
	Identity string `json:"spki_der_sha256"`
	Files    map[string]struct {
		HoldsKey    bool   `json:"holds_the_key"`
		Fingerprint string `json:"salt_key_fingerprint"`
		Builds      map[string]struct {
			Verbatim  bool `json:"signs_in_when_stored_verbatim"`
			Canonical bool `json:"signs_in_when_stored_canonical"`
		} `json:"observed"`
	} `json:"files"`
}

func TestSpellingsRecordedFromSalt(t *testing.T) {
	recorded := loadJSON[recordedSpellings](t, "keys/expected.json")
	require.NotEmpty(t, recorded.Files)
	usual := fixture(t, "keys/spki.pub")
	for name, want := range recorded.Files {
		t.Run(name, func(t *testing.T) {
			text := fixture(t, "keys/"+name)
			require.Equal(t, want.Fingerprint, keystore.Fingerprint(text))
			key, err := keystore.ParseKey([]byte(text))
			if !want.HoldsKey {
				require.ErrorIs(t, err, keystore.ErrInvalidKey)
				return
			}
			require.NoError(t, err)
			require.Equal(t, text, key.Text)
			require.Equal(t, recorded.Identity, key.Identity)
			require.True(t, key.Public().Equal(parse(t, usual).Public()))

			admitting := 0
			for _, build := range want.Builds {
				if build.Verbatim || (build.Canonical && string(keystore.FileText(text)) == usual) {
					admitting++
				}
			}
			require.Equal(t, admitting == len(want.Builds), key.Warning() == "", key.Warning())
			require.Equal(t, admitting == 0, strings.Contains(key.Warning(), "no master"), key.Warning())
		})
	}
}

func TestParseKeyRefuses(t *testing.T) {
	usual, openSSH := fixture(t, "keys/spki.pub"), fixture(t, "keys/openssh.pub")
	other := numberedKey(t, 0).Text
	tests := []struct{ name, text, cause string }{
		{"empty file", " \n", "is empty"},
		{"not a key", "hello\n", "not a PEM public key"},
		{"a certificate", strings.ReplaceAll(usual, "PUBLIC KEY", "CERTIFICATE"), "not a PEM public key"},
		{"cut short", fixture(t, "keys/bad-truncated.pub"), "cut short"},
		{"line lost", strings.Replace(usual, "FQIDAQAB\n", "", 1), "damaged"},
		{"labels differ", strings.Replace(usual, "BEGIN ", "BEGIN RSA ", 1), "damaged"},
		{"elliptic curve", fixture(t, "keys/bad-ec-key.pub"), "not an RSA key"},
		{"Ed25519 for SSH", "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5 root@web1", "not an RSA key"},
		{"OpenSSH cut short", openSSH[:100], "damaged"},
		{"private key", fixture(t, "keys/key.pem"), "private key"},
		{"both halves", usual + fixture(t, "keys/key.pem"), "private key"},
		{"too small", publicPEM(t, modulus(2047, 1), 65537), "2047 bits"},
		{"too large", publicPEM(t, modulus(16385, 1), 65537), "16385 bits"},
		{"even modulus", publicPEM(t, modulus(2048, 2), 65537), "impossible"},
		{"exponent one", publicPEM(t, modulus(2048, 1), 1), "impossible"},
		{"padded past the limit", usual + strings.Repeat("\n", keystore.MaxKeySize), "longer than"},
		{"saved as UTF-16", "\xff\xfe-\x00", "not UTF-8"},
		{"two keys", usual + other, "more than one key"},
		{"OpenSSH before PEM", openSSH + other, "more than one key"},
		{"key in a comment", "# " + openSSH + other, "more than one key"},
		{"text before", "web1\n" + usual, "other text"},
		{"text after", usual + "web1\n", "other text"},
		{"text after OpenSSH", openSSH + "web1\n", "other text"},
		{"data on the BEGIN line", strings.Replace(usual, "-----\n", "-----", 1), "shares a line"},
		{"data on the END line", strings.Replace(usual, "\n-----END", "-----END", 1), "shares a line"},
		{"data behind a carriage return", strings.Replace(usual, "-----\n", "-----\r", 1), "shares a line"},
		{"escapes between real lines", strings.Replace(usual, "FQID", `\nFQID`, 1), "damaged"},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			_, err := keystore.ParseKey([]byte(tt.text))
			require.ErrorIs(t, err, keystore.ErrInvalidKey)
			require.ErrorContains(t, err, tt.cause)
			require.NotContains(t, err.Error(), "MII", "the message quotes the text")
		})
	}
}

func TestParseKeyTakesTheLargestKey(t *testing.T) {
	require.Equal(t, 16384, parse(t, publicPEM(t, modulus(16384, 1), 3)).Public().N.BitLen())
}

func TestFileTextTidiesOnlyTheEnds(t *testing.T) {
	require.Equal(t, "a \r\n b\n", string(keystore.FileText("\n a \r\n b\r\n\r\n")))
}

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
