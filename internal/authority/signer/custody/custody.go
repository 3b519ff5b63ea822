package custody

import (
	"cmp"
	"context"
	"crypto"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"syscall"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
)

const (
	// tokenFile holds the URI of the PKCS#11 token, if keys are made in one.
	tokenFile = "token"
	// checkName is a key that signs nothing. It exists if there is a passphrase,
	// so that a wrong one is noticed before any key is written under it.
	checkName   = "passphrase-check"
	keySuffix   = ".pem"
	maxFileSize = 64 << 10
)

// Keys are the signing keys of a data directory. They are safe for concurrent use.
type Keys struct {
	dir   datadir.Dir
	token *token
	// adopted stands in for token if the directory had none at the start.
	adopted    adoptedToken
	passphrase string
	// opened maps a file's text to its key, since decrypting is slow by design.
	opened sync.Map
}

// Create begins the keys of a locked directory that has no CA: in the PKCS#11 token and
// under the passphrase, if secrets have them. Keys that are there, most likely
// from an attempt that was cut short, are set aside.
func Create(ctx context.Context, dir datadir.Dir, secrets *Secrets) (_ *Keys, err error) {
	secrets = orNone(secrets)
	k := &Keys{dir: dir}
	if k.passphrase, err = newPassphrase(secrets.Passphrase, nil); err != nil {
		return nil, err
	}
	if secrets.Token != nil {
		if k.token, err = openToken(ctx, secrets.Token, secrets); err != nil {
			return nil, err
		}
	}
	if err := k.writeDirectory(); err != nil {
		return nil, errors.Join(err, k.Close())
	}
	return k, nil
}

func (k *Keys) writeDirectory() error {
	for _, path := range []string{k.dir.SigningKeys(), k.dir.RootKey()} {
		if _, err := durable.SetAside(path, k.dir.SetAside()); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	if err := durable.MkdirAll(k.dir.SigningKeys(), 0o700, nil); err != nil {
		return err
	}
	if k.token != nil {
		if err := durable.WriteFile(tokenPath(k.dir), []byte(k.token.uri.String()+"\n"), 0o600); err != nil {
			return err
		}
	}
	if k.passphrase == "" {
		return nil
	}
	check, err := ca.ECP256.Generate()
	if err != nil {
		return err
	}
	return k.Save(checkName, check)
}

// Open unlocks the keys of a locked directory, and asks for no secret that they do not need.
func Open(ctx context.Context, dir datadir.Dir, secrets *Secrets) (*Keys, error) {
	if err := finishChange(dir); err != nil {
		return nil, err
	}
	secrets = orNone(secrets)
	k, err := OpenFiles(dir, secrets)
	switch {
	case err != nil:
	case InToken(dir):
		k.token, err = openOwnToken(ctx, dir, secrets)
	case secrets.Token != nil:
		err = fmt.Errorf("the keys of %s are files; leave out --kms, and move to a key in the token with `fleetpki ca rotate publish --kms URI`", string(dir))
	}
	if err != nil {
		return nil, err
	}
	return k, nil
}

// OpenFiles is for reading key files beside a running authority, which holds the lock.
func OpenFiles(dir datadir.Dir, secrets *Secrets) (*Keys, error) {
	secrets = orNone(secrets)
	k := &Keys{dir: dir}
	k.adopted.pin = secrets.PIN
	return k, k.unlockFiles(secrets)
}

func (k *Keys) unlockFiles(secrets *Secrets) (err error) {
	if !Encrypted(k.dir) {
		return nil
	}
	given, err := secrets.passphrase()
	if err == nil {
		_, err = textfile.TrySecret(given, func(passphrase string) (crypto.Signer, error) {
			k.passphrase = passphrase
			return k.Load(checkName)
		})
	}
	if errors.Is(err, keyfile.ErrPassphrase) {
		err = keyfile.ErrPassphrase
	}
	if err != nil {
		return fmt.Errorf("the keys in %s are encrypted: %w", k.dir.SigningKeys(), err)
	}
	return nil
}

func openOwnToken(ctx context.Context, dir datadir.Dir, secrets *Secrets) (*token, error) {
	remembered, err := rememberedToken(dir)
	if errors.Is(err, fs.ErrNotExist) && secrets.Token != nil {
		return openToken(ctx, secrets.Token, secrets)
	}
	if err != nil {
		return nil, err
	}
	uri := *cmp.Or(secrets.Token, remembered)
	uri.pinSource = remembered.pinSource
	return openToken(ctx, &uri, secrets)
}

// Close ends the use of the PKCS#11 token and its keys.
func (k *Keys) Close() error {
	if k.token == nil {
		return k.adopted.close()
	}
	return k.token.close()
}

// InToken reports whether the directory's keys are made in a PKCS#11 token.
func InToken(dir datadir.Dir) bool { return durable.Exists(tokenPath(dir)) }

// Encrypted reports whether the directory's key files have a passphrase.
func Encrypted(dir datadir.Dir) bool { return Holds(dir, checkName) }

// Holds reports whether a key was saved under this name.
func Holds(dir datadir.Dir, name string) bool { return durable.Exists(Path(dir, name)) }

// Path is the file of a key, for messages.
func Path(dir datadir.Dir, name string) string {
	return filepath.Join(dir.SigningKeys(), name+keySuffix)
}

func tokenPath(dir datadir.Dir) string { return filepath.Join(dir.SigningKeys(), tokenFile) }

// Generate makes a key for Save, in the PKCS#11 token if there is one. The label, a
// word, tells the PKCS#11 token's operator what it is for.
func (k *Keys) Generate(keyType ca.KeyType, label string) (crypto.Signer, error) {
	switch token, err := k.currentToken(); {
	case err != nil:
		return nil, err
	case token != nil:
		return token.generate(keyType, label)
	}
	return keyType.Generate()
}

// Save makes a key durable under a name that is safe in a path.
func (k *Keys) Save(name string, key crypto.Signer) error {
	err := k.write(Path(k.dir, name), key)
	if errors.Is(err, syscall.EROFS) {
		// That is no fault: authorities in containers share their keys as a secret that is mounted.
		return errkind.Conflict.Errorf("this needs a new key, but %s is read-only; do it at an authority whose keys/ can be written, and then copy the new file to the others", k.dir.SigningKeys())
	}
	return err
}

func (k *Keys) write(path string, key crypto.Signer) error {
	if held, ok := key.(*tokenKey); ok {
		return durable.WriteFile(path, fmt.Appendf(nil, referenceFormat, held.object), 0o600)
	}
	text, err := keyfile.Encrypt(key, k.passphrase)
	if err != nil {
		return err
	}
	k.opened.Store(string(text), key)
	return durable.WriteFile(path, text, 0o600)
}

// Load returns a saved key. If there is none, the error matches fs.ErrNotExist.
func (k *Keys) Load(name string) (crypto.Signer, error) {
	path := Path(k.dir, name)
	text, err := textfile.Read(path, maxFileSize)
	if err != nil {
		return nil, err
	}
	return k.decode(path, text)
}

func (k *Keys) decode(path string, text []byte) (key crypto.Signer, err error) {
	if key, ok := k.opened.Load(string(text)); ok {
		return key.(crypto.Signer), nil
	}
	if object := reference.Find(text); object != nil {
		key, err = k.findInToken(string(object))
	} else {
		key, err = keyfile.Decrypt(text, k.passphrase)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	k.opened.Store(string(text), key)
	return key, nil
}

func (k *Keys) findInToken(object string) (crypto.Signer, error) {
	token, err := k.currentToken()
	if token == nil {
		return nil, cmp.Or(err, fmt.Errorf("the key is in a token, but %s is missing; put the token's URI there", tokenPath(k.dir)))
	}
	return token.find(object)
}

// Forget removes the file of a key. An object in the PKCS#11 token stays.
func (k *Keys) Forget(name string) error {
	if err := os.Remove(Path(k.dir, name)); err != nil {
		return err
	}
	return durable.SyncDir(k.dir.SigningKeys())
}

// RequestedKey names the key that waits for its certificate from an outside CA.
const RequestedKey = "requested"

// CheckNoRequest keeps another CA from burying a key that is being certified.
func CheckNoRequest(dir datadir.Dir) error {
	if Holds(dir, RequestedKey) {
		return fmt.Errorf("%s waits for a certificate from an outside CA; finish with `fleetpki init --chain FILE --crl FILE`, or remove %s to give that up",
			string(dir), Path(dir, RequestedKey))
	}
	return nil
}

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
// If the key is in a PKCS#11 token, that stays open until the process ends.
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
