package saltsign

import (
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"

	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/keystore"
)

func (f *Files) public() string { return f.Pair + ".pub" }

func (f *Files) private() string { return f.Pair + ".pem" }

func absent(path string) bool {
	_, err := os.Lstat(path)
	return errors.Is(err, fs.ErrNotExist)
}

// completePair makes what the master would at its first start, which it does
// not survive without a signature.
func (f *Files) completePair(mayGenerate bool, logger *slog.Logger) error {
	if !absent(f.public()) {
		return nil
	}
	if absent(f.private()) {
		if !mayGenerate {
			return errkind.WithFix("put it back, or join again with a token from `fleetpki token create --role frontend --name NAME --salt-master --replace`",
				"%s is gone, and this frontend's token was spent on that key", f.private())
		}
		if err := f.generate(); err != nil {
			return fmt.Errorf("cannot make the Salt master's key: %w", err)
		}
		logger.Info("made the Salt master's key", "file", f.private())
	}
	text, err := f.publicOfPrivate()
	if err != nil {
		return errkind.WithFix("put it back", "%s is missing and cannot be derived: %w", f.public(), err)
	}
	return durable.File{Path: f.public(), Data: []byte(text), Mode: 0o644, Owner: f.Owner}.Write()
}

func (f *Files) generate() error {
	if f.KeySize == 0 {
		return errkind.WithFix("start the master once, and it makes its own", "key_pass asks for an encrypted one")
	}
	key, err := rsa.GenerateKey(rand.Reader, f.KeySize)
	if err != nil {
		return err
	}
	text := pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(key)})
	staged := durable.File{Path: f.private() + "." + rand.Text(), Data: text, Mode: 0o400, Owner: f.Owner}
	if err := staged.Write(); err != nil {
		return err
	}
	// Unlike a rename, a link spares a key that the master has made meanwhile.
	if err = os.Link(staged.Path, f.private()); errors.Is(err, fs.ErrExist) {
		err = nil
	}
	return errors.Join(err, os.Remove(staged.Path), durable.SyncDir(filepath.Dir(f.Pair)))
}

// publicOfPrivate returns what master.pub should hold, going by master.pem.
func (f *Files) publicOfPrivate() (string, error) {
	text, err := read(f.private())
	if err != nil {
		return "", err
	}
	signer, err := keyfile.Parse(text)
	if err != nil {
		return "", fmt.Errorf("%s: %w", f.private(), err)
	}
	public, ok := signer.Public().(*rsa.PublicKey)
	if !ok {
		return "", fmt.Errorf("%s is not an RSA key", f.private())
	}
	standard, err := keystore.PublicText(public)
	return strings.TrimSpace(standard), err
}

// checkPair keeps the token's one signature from being spent on a stale master.pub.
func (f *Files) checkPair(key keystore.Key) error {
	want, err := f.publicOfPrivate()
	if err != nil {
		return nil //nolint:nilerr // A key under key_pass, or closed to us, cannot be compared.
	}
	held, err := keystore.MasterText(key)
	if err == nil && held != want {
		return errkind.WithFix("move it away, and the right one is written", "%s is not the public half of %s, so it is not signed", f.public(), f.private())
	}
	return err
}
