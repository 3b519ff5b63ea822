package keyfile

import (
	"crypto"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"

	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

// Passfile is the file that Puppet encrypts a host's key through, if it exists. The zero value is none.
type Passfile string

// PassfileOf returns where Puppet looks for one.
func PassfileOf(ssldir string) Passfile {
	return Passfile(filepath.Join(ssldir, "private", "password"))
}

// Password is every byte of the file, even a final newline, because Puppet reads it so.
// It is empty if there is no file.
func (p Passfile) Password() (string, error) {
	if p == "" {
		return "", nil
	}
	password, err := textfile.ReadRegular(string(p))
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil
	}
	return string(password), err
}

// Parse reads a key as Puppet does. If the password is at fault, the error
// matches ErrEncrypted or ErrPassphrase.
func (p Passfile) Parse(text []byte) (crypto.Signer, error) {
	key, err := Parse(text)
	if p == "" || !errors.Is(err, ErrEncrypted) {
		return key, err
	}
	password, err := p.Password()
	if err != nil {
		return nil, err
	}
	switch key, err = Decrypt(text, password); {
	case errors.Is(err, ErrEncrypted):
		return nil, fmt.Errorf("%s is missing or empty, and %w", p, err)
	case errors.Is(err, ErrPassphrase):
		return nil, fmt.Errorf("%s does not open the key: %w; Puppet counts every byte of that file, even a final newline", p, err)
	}
	return key, err
}
