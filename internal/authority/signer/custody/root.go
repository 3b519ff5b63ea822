package custody

import (
	"cmp"
	"context"
	"crypto"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
)

// CheckRootPath says why a new root's key cannot be kept offline at path.
func CheckRootPath(dir datadir.Dir, path string) error {
	if durable.Exists(path) {
		return fmt.Errorf("%s exists, and a new root's key replaces nothing; name a new file", path)
	}
	parent, err := os.Stat(filepath.Dir(path))
	if err != nil {
		return fmt.Errorf("the root's key cannot be written: %w; name a file in a directory that exists", err)
	}
	for _, own := range []string{string(dir), dir.SigningKeys()} {
		if info, err := os.Stat(own); err == nil && os.SameFile(info, parent) {
			return fmt.Errorf("%s is in the data directory; name a file elsewhere, or leave out --root-key", path)
		}
	}
	return nil
}

// SaveRoot stores the key of a root that serving does not need, and returns its
// file: path, or else the directory's own.
func (k *Keys) SaveRoot(path string, key crypto.Signer) (string, error) {
	path = cmp.Or(path, k.dir.RootKey())
	return path, k.write(path, key)
}

// OpenRoot returns what SaveRoot stored, and needs only that key's own secret.
// If the key is in a token, that stays open until the process ends.
func OpenRoot(ctx context.Context, dir datadir.Dir, path string, secrets *Secrets) (crypto.Signer, error) {
	secrets, path = orNone(secrets), cmp.Or(path, dir.RootKey())
	text, err := textfile.Read(path, maxFileSize)
	if err != nil {
		return nil, fmt.Errorf("this needs the root's key; if it is kept offline, bring it here and name it with --root-key: %w", err)
	}
	if object := reference.Find(text); object != nil {
		token, err := openOwnToken(ctx, dir, secrets)
		if err != nil {
			return nil, fmt.Errorf("the root's key is in a token: %w", err)
		}
		return token.find(string(object))
	}
	return decrypt(path, text, secrets)
}

// decrypt asks for the passphrase only if the key has one.
func decrypt(path string, text []byte, secrets *Secrets) (crypto.Signer, error) {
	key, err := keyfile.Parse(text)
	if errors.Is(err, keyfile.ErrEncrypted) {
		var passphrase string
		if passphrase, err = secrets.passphrase(); err == nil {
			key, err = textfile.TrySecret(passphrase, func(passphrase string) (crypto.Signer, error) { return keyfile.Decrypt(text, passphrase) })
		}
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return key, nil
}
