package custody

import (
	"bytes"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
)

// The paths in an archive are part of the backup format.
const (
	archivedKeys = "keys/"
	archivedRoot = "root-key.pem"
)

var archivedKey = regexp.MustCompile(`^keys/(token|\w[\w.-]*\.pem)$`)

// Archive is a copy of a directory's key files as they are, by path. A key
// under a passphrase stays so, and one in a PKCS#11 token is only named.
type Archive map[string][]byte

// ReadArchive copies the key files. It needs no secret and no lock. A link to
// the root's key means that the key is kept elsewhere, so it is not followed. Nor is
// the root's key copied by a service from which it is kept.
func ReadArchive(dir datadir.Dir) (Archive, error) {
	entries, err := os.ReadDir(dir.SigningKeys())
	if err != nil {
		return nil, err
	}
	var names []string
	for _, entry := range entries {
		if name := archivedKeys + entry.Name(); archivedKey.MatchString(name) {
			names = append(names, name)
		}
	}
	if info, err := os.Lstat(dir.RootKey()); err == nil && info.Mode().IsRegular() {
		names = append(names, archivedRoot)
	}
	archive := Archive{}
	for _, name := range names {
		switch text, err := textfile.Read(archivePath(dir, name), maxFileSize); {
		case err == nil:
			archive[name] = text
		case name != archivedRoot || !errors.Is(err, fs.ErrPermission):
			return nil, err
		}
	}
	return archive, nil
}

func archivePath(dir datadir.Dir, name string) string {
	if name == archivedRoot {
		return dir.RootKey()
	}
	return filepath.Join(dir.SigningKeys(), filepath.Base(name))
}

// HasRoot reports whether the archive has the separate key of a root.
func (a Archive) HasRoot() bool { return a[archivedRoot] != nil }

// InToken reports whether the keys themselves are in a PKCS#11 token.
func (a Archive) InToken() bool { return a[archivedKeys+tokenFile] != nil }

// Encrypted reports whether the key files have a passphrase of their own.
func (a Archive) Encrypted() bool { return a[archivedKeys+checkName+keySuffix] != nil }

// Holds reports whether it has the file of a key.
func (a Archive) Holds(name string) bool { return a[archivedKeys+name+keySuffix] != nil }

// Check sees that the archive holds only key files, and one for each issuer:
// the right one, as far as can be told without a secret. An old backup lists no publicKeys.
func (a Archive) Check(issuerIDs []string, publicKeys [][]byte) error {
	for name := range a {
		if name != archivedRoot && !archivedKey.MatchString(name) {
			return fmt.Errorf("%q is no key file", name)
		}
	}
	for i, id := range issuerIDs {
		name := archivedKeys + id + keySuffix
		key, err := keyfile.Parse(a[name])
		switch {
		case a[name] == nil:
			return fmt.Errorf("the CA's key %s is missing", name)
		case errors.Is(err, keyfile.ErrEncrypted) || reference.Match(a[name]):
			continue
		case err != nil:
			return fmt.Errorf("%s: %w", name, err)
		}
		spki, err := x509.MarshalPKIXPublicKey(key.Public())
		listed := i < len(publicKeys) && bytes.Equal(publicKeys[i], spki)
		if err != nil || !listed && ca.IssuerID(&x509.Certificate{RawSubjectPublicKeyInfo: spki}) != id {
			return fmt.Errorf("%s is not the key of that CA", name)
		}
	}
	return nil
}

// Install writes a checked archive into a locked directory, and replaces nothing.
// A key that is there already must be the archive's own, as after an attempt
// that was cut short. Whatever the result, undo removes the files that it wrote.
func (a Archive) Install(dir datadir.Dir) (undo func() error, err error) {
	var written []string
	undo = func() (err error) {
		for _, path := range written {
			err = errors.Join(err, os.Remove(path))
		}
		return err
	}
	if len(a) == 0 {
		return undo, nil
	}
	if err := durable.MkdirAll(dir.SigningKeys(), 0o700, nil); err != nil {
		return undo, err
	}
	held, err := ReadArchive(dir)
	if err != nil {
		return undo, err
	}
	for name, text := range held {
		if !bytes.Equal(text, a[name]) {
			return undo, fmt.Errorf("%s is a key that the backup does not hold, and a restore overwrites nothing; use a new --dir", archivePath(dir, name))
		}
	}
	for _, name := range slices.Sorted(maps.Keys(a)) {
		path := archivePath(dir, name)
		if _, err := os.Lstat(path); !errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err := durable.WriteFile(path, a[name], 0o600); err != nil {
			return undo, err
		}
		written = append(written, path)
	}
	return undo, nil
}
