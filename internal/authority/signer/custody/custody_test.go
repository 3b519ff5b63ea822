package custody

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
)

func TestTokenURI(t *testing.T) {
	pinFile, err := filepath.Abs("pin")
	require.NoError(t, err)
	for text, want := range map[string]string{
		"pkcs11:module-path=m.so;token=a?pin-value=s3cret":         "pkcs11:token=a;module-path=m.so",
		"PKCS11:token=a%20b+c;pin-value=s3cret":                    "pkcs11:token=a%20b%2Bc",
		"pkcs11:model=X;manufacturer=Y;serial=1f;token=a\r\n":      "pkcs11:serial=1f",
		"pkcs11:slot-id=0?pin-source=file:pin&pin-value=s3cret%3B": "pkcs11:slot-id=0?" + attribute("pin-source", pinFile),
	} {
		uri, err := ParseTokenURI(text)
		require.NoError(t, err, text)
		assert.Equal(t, want, uri.String())
		again, err := ParseTokenURI(want)
		require.NoError(t, err)
		assert.Equal(t, want, again.String())
	}
	for _, text := range []string{
		"s3cret", "pkcs11:pin-value=s3cret", "pkcs11:token=a?pin-value=s3cret%", "pkcs11:token=a?pin-value=x;s3cret=y",
		"pkcs11:token=a,pin-value=s3cret", "pkcs11:token=a?pin=s3cret", "pkcs11:token=a;token=s3cret",
	} {
		_, err := ParseTokenURI(text)
		require.Error(t, err, text)
		assert.NotContains(t, err.Error(), "s3cret")
	}
}

func TestSpacesAroundAPassphrase(t *testing.T) {
	dir := datadir.Dir(t.TempDir())
	_, err := Create(t.Context(), dir, &Secrets{Passphrase: " "})
	require.ErrorContains(t, err, "blank")
	keys, err := Create(t.Context(), dir, &Secrets{Passphrase: "typed "})
	require.NoError(t, err)
	for _, given := range []string{"typed", "typed "} {
		opened, err := Open(t.Context(), dir, &Secrets{Passphrase: given})
		require.NoError(t, err)
		assert.Equal(t, "typed", opened.passphrase, "the next key would be saved under another passphrase")
	}

	// An earlier release made the space a part of the passphrase.
	keys.passphrase = "typed "
	require.NoError(t, keys.writeDirectory())
	opened, err := Open(t.Context(), dir, &Secrets{Passphrase: "typed "})
	require.NoError(t, err)
	assert.Equal(t, "typed ", opened.passphrase)
}

func TestPassphraseIsAskedForOnlyOnceAndOnlyIfNeeded(t *testing.T) {
	asked := 0
	secrets := &Secrets{Ask: func(string) (string, error) { asked++; return "typed", nil }}
	dir := datadir.Dir(t.TempDir())
	for want, passphrase := range []string{"", "typed"} {
		_, err := Create(t.Context(), dir, &Secrets{Passphrase: passphrase})
		require.NoError(t, err)
		for range 2 {
			_, err = Open(t.Context(), dir, secrets)
			require.NoError(t, err)
		}
		assert.Equal(t, want, asked)
	}
}

func TestCrashLeavesOnePassphraseOnAllKeys(t *testing.T) {
	key, err := ca.ECP256.Generate()
	require.NoError(t, err)
	for name, tt := range map[string]struct {
		old, next, want string
		committed       bool
		installed       []string
	}{
		"set, before it took effect": {next: "new"},
		"set, with no file moved":    {next: "new", want: "new", committed: true},
		"set, half done":             {next: "new", want: "new", committed: true, installed: []string{"a.pem"}},
		"removed, but for the root":  {old: "old", committed: true, installed: []string{"a.pem", checkName + keySuffix}},
	} {
		t.Run(name, func(t *testing.T) {
			dir := datadir.Dir(t.TempDir())
			keys, err := Create(t.Context(), dir, &Secrets{Passphrase: tt.old})
			require.NoError(t, err)
			_, err = keys.SaveRoot("", key)
			require.NoError(t, errors.Join(err, keys.Save("a", key)))

			staging, change := filepath.Join(dir.SigningKeys(), stagingDir), filepath.Join(dir.SigningKeys(), changeDir)
			_, err = stageChange(dir, staging, &Secrets{Passphrase: tt.old}, tt.next)
			require.NoError(t, err)
			if tt.committed {
				require.NoError(t, os.Rename(staging, change))
			}
			for _, file := range tt.installed {
				require.NoError(t, install(dir, filepath.Join(change, file)))
			}

			_, err = Open(t.Context(), dir, &Secrets{Passphrase: tt.want})
			require.NoError(t, err)
			assert.Equal(t, tt.want != "", Encrypted(dir))
			assert.NoDirExists(t, staging)
			assert.NoDirExists(t, change)
			for _, path := range []string{Path(dir, "a"), dir.RootKey()} {
				text, err := os.ReadFile(path)
				require.NoError(t, err)
				_, err = keyfile.Parse(text)
				assert.Equal(t, tt.want != "", errors.Is(err, keyfile.ErrEncrypted), path)
			}
			root, err := OpenRoot(t.Context(), dir, "", &Secrets{Passphrase: tt.want})
			require.NoError(t, err)
			assert.True(t, ca.SameKey(key.Public(), root.Public()))
		})
	}
}
