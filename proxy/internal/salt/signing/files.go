package signing

import (
	"bytes"
	"crypto"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/fleetpki/fleetpki/proxy/internal/files"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/keystore"
)

// Files are a master's own keys and its signature.
type Files struct {
	// Pair and SigningPair are the paths of master and master_sign, without .pem or .pub.
	Pair, SigningPair string
	// Signatures are the files in which one release of Salt or another looks for it.
	Signatures []string
	// KeySize is that of a key that has to be made, or zero if only Salt can make it.
	KeySize int
	// Owner is nil to leave files to this process's user.
	Owner *durable.Owner
}

// read follows links, and does not wait for a pipe.
func read(path string) ([]byte, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() || info.Size() > keystore.MaxKeySize {
		return nil, errkind.WithFix("move it away", "%s is not a file of at most %d bytes", path, keystore.MaxKeySize)
	}
	return io.ReadAll(io.LimitReader(file, keystore.MaxKeySize))
}

func readKey(path string) (keystore.Key, error) {
	text, err := read(path)
	if err != nil {
		return keystore.Key{}, err
	}
	key, err := keystore.ParseKey(text)
	if err != nil {
		return key, fmt.Errorf("%s: %w", path, err)
	}
	return key, nil
}

func verify(signing []byte, text, line string, hash crypto.Hash) error {
	key, err := keystore.ParseKey(signing)
	if err != nil {
		return err
	}
	return keystore.VerifyMaster(key.Public(), text, line, hash)
}

// signed reports whether a minion with this master_sign.pub would trust the master.
func (f *Files) signed(hash crypto.Hash) bool {
	text, textErr := read(f.public())
	signing, signingErr := read(f.SigningPair + ".pub")
	return textErr == nil && signingErr == nil && !slices.ContainsFunc(f.Signatures, func(path string) bool {
		line, err := read(path)
		return err != nil || verify(signing, string(text), string(line), hash) != nil
	})
}

func (f *Files) checkNoSigningKey() error {
	if path := f.SigningPair + ".pem"; durable.Exists(path) {
		return fmt.Errorf("%s is still on the Salt master, and whoever takes it can pose as any master to the minions that trust it", path)
	}
	return nil
}

// install writes a signed key's files, and reports whether a running master has to restart.
func (f *Files) install(reply *pb.RegisterMasterResponse, hash crypto.Hash, logger *slog.Logger) (bool, error) {
	master, signing := reply.GetMaster(), reply.GetSigning().GetPublicKey()
	line := master.GetSignatureSha1()
	if hash == crypto.SHA224 {
		line = master.GetSignatureSha224()
	}
	if err := verify([]byte(signing), master.GetText(), line, hash); err != nil {
		return false, fmt.Errorf("the authority's signature of the Salt master's key is not written: %w", err)
	}
	public, err := f.resolvePublic(master.GetText())
	if err != nil {
		return false, err
	}
	if _, err := f.put(logger, f.SigningPair+".pub", signing); err != nil {
		return false, err
	}
	if err := f.checkUnchanged(master.GetText()); err != nil {
		return false, err
	}
	var changed bool
	if public != "" {
		if changed, err = f.put(logger, public, master.GetText()); err != nil {
			return false, err
		}
	}
	// The signature comes last, because a master that finds it starts.
	for _, path := range f.Signatures {
		newLine, err := f.put(logger, path, line+"\n", master.GetSignatureSha1(), master.GetSignatureSha224())
		if changed = changed || newLine; err != nil {
			return changed, err
		}
	}
	return changed, nil
}

// checkUnchanged spares a key that the master or an admin has written while the authority was signing the one before it.
func (f *Files) checkUnchanged(signed string) error {
	key, err := keystore.ParseKey([]byte(signed))
	if err != nil {
		return err
	}
	held, err := readKey(f.public())
	if err == nil && held.Identity != key.Identity {
		return errkind.WithFix("wait for the frontend to look at it again", "%s changed while its key was being signed", f.public())
	}
	return err
}

// resolvePublic returns the file behind master.pub, which Salt 3008 makes a link.
// The master's user controls that link and we may be root, so a file in another
// directory is never written: the result is empty if it holds text already.
func (f *Files) resolvePublic(text string) (string, error) {
	path, err := filepath.EvalSymlinks(f.public())
	if err != nil {
		return "", err
	}
	dir, err := filepath.EvalSymlinks(filepath.Dir(f.Pair))
	if err != nil || filepath.Dir(path) == dir {
		return path, err
	}
	if held, err := read(path); err != nil || string(held) == text {
		return "", err
	}
	return "", errkind.WithFix("remove that file's final newline, or put a copy in place of the link", "%s leads out of its directory, to %s, which is not rewritten", f.public(), path)
}

// put reports whether the content changed. What was there is set aside, unless it is one of ours.
func (f *Files) put(logger *slog.Logger, path, text string, ours ...string) (bool, error) {
	file := durable.File{Path: path, Data: []byte(text), Mode: 0o644, Owner: f.Owner}
	if current, err := file.Current(); err == nil && current {
		return false, nil
	}
	old, readErr := read(path)
	changed := readErr != nil || !bytes.Equal(old, file.Data)
	info, err := os.Lstat(path)
	aside := files.AsideIn(filepath.Dir(path), "master", f.Owner)
	var moved string
	switch {
	case errors.Is(err, fs.ErrNotExist):
		err = nil
	case err != nil:
	case readErr != nil || !info.Mode().IsRegular():
		moved, err = aside.Move(path)
	case changed && !slices.Contains(ours, strings.TrimSpace(string(old))):
		moved, err = aside.Copy(path, old) // A running master reads master.pub at every sign-in.
	}
	if moved != "" {
		logger.Info("set a file of the Salt master aside", "file", path, "moved_to", moved)
	}
	if err == nil {
		err = file.Write()
	}
	if err != nil {
		return false, fmt.Errorf("cannot write %s: %w", path, err)
	}
	return changed, nil
}

func (f *Files) public() string { return f.Pair + ".pub" }

func (f *Files) private() string { return f.Pair + ".pem" }

func (f *Files) hasPair() bool { return durable.Exists(f.public()) || durable.Exists(f.private()) }

// completePair makes what the master would at its first start, which it does
// not survive without a signature.
func (f *Files) completePair(logger *slog.Logger) error {
	if durable.Exists(f.public()) {
		return nil
	}
	if !durable.Exists(f.private()) {
		if err := f.generate(f.private()); err != nil {
			return fmt.Errorf("cannot make the Salt master's key: %w", err)
		}
		logger.Info("made the Salt master's key", "file", f.private())
	}
	text, err := publicOf(f.private())
	if err != nil {
		return errkind.WithFix("put it back", "%s is missing and cannot be derived: %w", f.public(), err)
	}
	return durable.File{Path: f.public(), Data: []byte(text), Mode: 0o644, Owner: f.Owner}.Write()
}

func (f *Files) generate(path string) error {
	if f.KeySize == 0 {
		return errkind.WithFix("start the master once, and it makes its own", "key_pass asks for an encrypted one")
	}
	key, err := rsa.GenerateKey(rand.Reader, f.KeySize)
	if err != nil {
		return err
	}
	text := pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(key)})
	staged := durable.File{Path: path + "." + rand.Text(), Data: text, Mode: 0o400, Owner: f.Owner}
	if err := staged.Write(); err != nil {
		return err
	}
	// Unlike a rename, a link spares a key that the master has made meanwhile.
	if err = os.Link(staged.Path, path); errors.Is(err, fs.ErrExist) {
		err = nil
	}
	return errors.Join(err, os.Remove(staged.Path), durable.SyncDir(filepath.Dir(f.Pair)))
}

// publicOf returns what master.pub should hold, going by the private key at path.
func publicOf(path string) (string, error) {
	text, err := read(path)
	if err != nil {
		return "", err
	}
	signer, err := keyfile.Parse(text)
	if err != nil {
		return "", fmt.Errorf("%s: %w", path, err)
	}
	public, ok := signer.Public().(*rsa.PublicKey)
	if !ok {
		return "", fmt.Errorf("%s is not an RSA key", path)
	}
	standard, err := keystore.PublicText(public)
	return strings.TrimSpace(standard), err
}

// checkPair keeps a signature from being spent on a stale master.pub.
func (f *Files) checkPair(key keystore.Key) error {
	want, err := publicOf(f.private())
	if err != nil {
		return nil //nolint:nilerr // A key under key_pass, or closed to us, cannot be compared.
	}
	held, err := keystore.MasterText(key)
	if err == nil && held != want {
		return errkind.WithFix("move it away, and the right one is written", "%s is not the public half of %s, so it is not signed", f.public(), f.private())
	}
	return err
}
