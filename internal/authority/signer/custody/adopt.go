package custody

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
)

// A CA moves into a PKCS#11 token by a rotation, under an authority that keeps running. The URI reaches
// it through its directory and never by a call, since it names a library to load and a file to read.

// adoptedToken is the PKCS#11 token that a directory was given after its keys were opened.
type adoptedToken struct {
	// pin is the one that the process was started with, if any.
	pin string

	mu sync.Mutex
	// tried is the address and the PIN of the last login, and token or failure what came of that.
	tried   [2]string
	token   *token
	failure error
}

// currentToken returns the PKCS#11 token that new keys go into, or nil if they are files.
func (k *Keys) currentToken() (*token, error) {
	if k.token != nil || !InToken(k.dir) {
		return k.token, nil
	}
	uri, err := rememberedToken(k.dir)
	if err != nil {
		return nil, err
	}
	return k.adopted.open(uri)
}

func (a *adoptedToken) open(uri *TokenURI) (*token, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.token != nil && a.tried[0] == uri.address() {
		return a.token, nil
	}
	pin, err := (&Secrets{PIN: a.pin}).pin(uri)
	if err != nil {
		return nil, err
	}
	attempt := [2]string{uri.address(), pin}
	if attempt == a.tried && pinRefused(a.failure) {
		return nil, a.failure
	}
	if a.token != nil {
		_ = a.token.close() // The directory has given it up.
	}
	a.tried = attempt
	a.token, a.failure = openToken(context.Background(), uri, &Secrets{PIN: pin})
	return a.token, a.failure
}

func (a *adoptedToken) close() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.token == nil {
		return nil
	}
	return a.token.close()
}

func rememberedToken(dir datadir.Dir) (*TokenURI, error) {
	text, err := textfile.Read(tokenPath(dir), maxFileSize)
	if err != nil {
		return nil, fmt.Errorf("name the token with --kms: %w", err)
	}
	uri, err := ParseTokenURI(string(text))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", tokenPath(dir), err)
	}
	return uri, nil
}

// CheckToken says why the next key cannot be made in the directory's PKCS#11 token. With needed, it must have one.
func (k *Keys) CheckToken(needed bool) error {
	token, err := k.currentToken()
	switch {
	case err != nil:
		return fmt.Errorf("the running authority makes the key, so the module and the PIN must be within its reach: %w", err)
	case token == nil && needed:
		return fmt.Errorf("the keys of this authority are files, and it takes a token only from its own directory; run this on its machine, with --dir %s", string(k.dir))
	default:
		return nil
	}
}

// Adopt has an authority make its further keys in a PKCS#11 token. It does nothing to a directory that is no
// authority's. undo takes that back unless a key was made, since the authority could not start without the token.
func Adopt(dir datadir.Dir, uri *TokenURI) (undo func() error, err error) {
	undo = func() error { return nil }
	if !durable.Exists(dir.SigningKeys()) {
		return undo, nil
	}
	if InToken(dir) && holdsTokenKeys(dir) {
		held, err := rememberedToken(dir)
		if err == nil && held.differsFrom(uri) {
			err = fmt.Errorf("%s has keys in the token %s, and cannot have two; name that one, or move its objects with its maker's tools", string(dir), held.address())
		}
		return undo, err
	}
	// Root may run this for a service that has a user of its own.
	if err := writeLike(dir.SigningKeys(), tokenPath(dir), []byte(uri.String()+"\n")); err != nil {
		return undo, err
	}
	return func() error {
		if holdsTokenKeys(dir) {
			return nil
		}
		return errors.Join(os.Remove(tokenPath(dir)), durable.SyncDir(dir.SigningKeys()))
	}, nil
}

// differsFrom reports whether two URIs surely name two PKCS#11 tokens. A label and a serial may be of the same.
func (u *TokenURI) differsFrom(other *TokenURI) bool {
	selector, _, _ := strings.Cut(u.location[0], "=")
	return strings.HasPrefix(other.location[0], selector+"=") && other.location[0] != u.location[0]
}

// holdsTokenKeys is also true if it cannot tell.
func holdsTokenKeys(dir datadir.Dir) bool {
	entries, err := os.ReadDir(dir.SigningKeys())
	return err != nil || slices.ContainsFunc(entries, func(entry fs.DirEntry) bool {
		name, isKey := strings.CutSuffix(entry.Name(), keySuffix)
		return isKey && KeyInToken(dir, name)
	})
}

// KeyInToken reports whether the file of a key only names an object in a PKCS#11 token.
func KeyInToken(dir datadir.Dir, name string) bool {
	text, _ := textfile.Read(Path(dir, name), maxFileSize)
	return reference.Match(text)
}

// FilesOf names what another authority needs of the directory in order to use a key.
func (k *Keys) FilesOf(name string) string {
	if KeyInToken(k.dir, name) {
		return tokenPath("") + " and " + Path("", name)
	}
	return Path("", name)
}
