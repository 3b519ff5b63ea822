package custody

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
)

// A change of passphrase writes every key into stagingDir, and takes effect by
// renaming that to changeDir. Whoever next opens the keys moves them into place.
const (
	stagingDir = "passphrase-draft"
	changeDir  = "passphrase-change"
)

// ChangePassphrase rewrites all of a directory's key files or none, and returns
// their paths. It calls choose for the new passphrase, which is empty for none,
// once the old one has proved right.
func ChangePassphrase(ctx context.Context, dir datadir.Dir, secrets *Secrets, choose func() (string, error)) ([]string, error) {
	if !durable.Exists(dir.SigningKeys()) {
		return nil, fmt.Errorf("%s holds no signing keys; run this on the authority's machine, with its --dir", string(dir))
	}
	lock, err := dir.Lock(ctx)
	if err != nil {
		return nil, err
	}
	defer lock.Close()
	if err := finishChange(dir); err != nil {
		return nil, err
	}
	secrets = orNone(secrets)
	if err := (&Keys{dir: dir}).unlockFiles(secrets); err != nil {
		return nil, err
	}
	passphrase, err := newPassphrase(choose())
	if err != nil {
		return nil, err
	}
	staging := filepath.Join(dir.SigningKeys(), stagingDir)
	paths, err := stageChange(dir, staging, secrets, passphrase)
	if err == nil {
		err = os.Rename(staging, filepath.Join(dir.SigningKeys(), changeDir))
	}
	if err != nil {
		return nil, errors.Join(err, os.RemoveAll(staging))
	}
	return paths, finishChange(dir)
}

func stageChange(dir datadir.Dir, staging string, secrets *Secrets, passphrase string) (changed []string, err error) {
	paths, err := keyFiles(dir)
	if err != nil {
		return nil, err
	}
	// Root may run this for a service that has a user of its own.
	owner, err := durable.OwnerOf(dir.SigningKeys())
	if err != nil {
		return nil, err
	}
	if err := durable.MkdirAll(staging, 0o700, owner); err != nil {
		return nil, err
	}
	for _, path := range paths {
		switch err := reencrypt(path, filepath.Join(staging, filepath.Base(path)), secrets, passphrase); {
		case err == nil:
			changed = append(changed, path)
		case !errors.Is(err, errInToken):
			return nil, err
		}
	}
	// An empty check says that there is to be none.
	check := durable.File{Path: filepath.Join(staging, checkName+keySuffix), Mode: 0o600, Owner: owner}
	if passphrase != "" {
		key, err := ca.ECP256.Generate()
		if err != nil {
			return nil, err
		}
		if check.Data, err = keyfile.Encrypt(key, passphrase); err != nil {
			return nil, err
		}
	}
	return changed, check.Write()
}

// keyFiles takes a link to the root's key to mean that it is kept elsewhere.
func keyFiles(dir datadir.Dir) (paths []string, err error) {
	entries, err := os.ReadDir(dir.SigningKeys())
	if err != nil {
		return nil, err
	}
	for _, entry := range entries {
		name, isKey := strings.CutSuffix(entry.Name(), keySuffix)
		if !isKey || name == checkName {
			continue
		}
		if !entry.Type().IsRegular() || entry.Name() == filepath.Base(dir.RootKey()) {
			return nil, fmt.Errorf("%s is a link or was not put there by fleetpki; replace it with the key itself, or move it away", Path(dir, name))
		}
		paths = append(paths, Path(dir, name))
	}
	if info, err := os.Lstat(dir.RootKey()); err == nil && info.Mode().IsRegular() {
		paths = append(paths, dir.RootKey())
	}
	return paths, nil
}

// finishChange can be cut short and repeated at any point.
func finishChange(dir datadir.Dir) error {
	keys := dir.SigningKeys()
	change := filepath.Join(keys, changeDir)
	entries, err := os.ReadDir(change)
	if errors.Is(err, fs.ErrNotExist) {
		if staging := filepath.Join(keys, stagingDir); durable.Exists(staging) {
			return os.RemoveAll(staging)
		}
		return nil
	}
	if err == nil {
		err = durable.SyncDir(keys)
	}
	for _, entry := range entries {
		if err == nil {
			err = install(dir, filepath.Join(change, entry.Name()))
		}
	}
	if err == nil {
		err = errors.Join(os.Remove(change), durable.SyncDir(keys))
	}
	if err != nil {
		return fmt.Errorf("cannot finish a change of passphrase: %w; mend that and start again, with the new passphrase", err)
	}
	return nil
}

func install(dir datadir.Dir, staged string) error {
	target := filepath.Join(dir.SigningKeys(), filepath.Base(staged))
	if filepath.Base(staged) == filepath.Base(dir.RootKey()) {
		target = dir.RootKey()
	}
	text, err := os.ReadFile(staged)
	if err != nil {
		return err
	}
	// A copy, since the keys directory may be a filesystem of its own.
	if len(text) > 0 {
		err = writeLike(staged, target, text)
	} else if durable.Exists(target) {
		err = errors.Join(os.Remove(target), durable.SyncDir(dir.SigningKeys()))
	}
	if err != nil {
		return err
	}
	return os.Remove(staged)
}

// ChangeFilePassphrase is ChangePassphrase for one file, such as a root's key that is kept offline.
func ChangeFilePassphrase(path string, secrets *Secrets, choose func() (string, error)) error {
	path, err := filepath.EvalSymlinks(path)
	if err != nil {
		return err
	}
	passphrase, err := newPassphrase(choose())
	if err != nil {
		return err
	}
	return reencrypt(path, path, orNone(secrets), passphrase)
}

var errInToken = errors.New("the key is in a token, where the PIN guards it")

func reencrypt(from, to string, secrets *Secrets, passphrase string) error {
	text, err := textfile.Read(from, maxFileSize)
	if err != nil {
		return err
	}
	if reference.Match(text) {
		return fmt.Errorf("%s: %w", from, errInToken)
	}
	key, err := decrypt(from, text, secrets)
	if err != nil {
		return err
	}
	if text, err = keyfile.Encrypt(key, passphrase); err != nil {
		return err
	}
	return writeLike(from, to, text)
}

// writeLike gives a key file the owner of model.
func writeLike(model, path string, text []byte) error {
	owner, err := durable.OwnerOf(model)
	if err != nil {
		return err
	}
	return durable.File{Path: path, Data: text, Mode: 0o600, Owner: owner}.Write()
}
