package bootstrap

import (
	"bytes"
	"cmp"
	"crypto"
	"crypto/ecdsa"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/state"
)

// A key and its certificate are two files, and an agent that finds one changed without the other stops for good.
// So for a moment both are links through one link, "now", and a single rename turns that from the old pair to the new:
//
//	certs/NAME.pem        -> private_keys/NAME.new/now/certs
//	private_keys/NAME.pem -> private_keys/NAME.new/now/private_keys
//	private_keys/NAME.new/now -> old, and then new
//
// A run that is killed leaves a matching pair, and the next run makes plain files of them again.

// pair names the directories of the two files, and their copies in the stage.
var pair = []string{"private_keys", "certs"}

func (d *ssldir) stage(parts ...string) string {
	return filepath.Join("private_keys", d.options.Name+".new", filepath.Join(parts...))
}

// stagedKey returns the new key of a rekey that has begun, or nil. With begin, it makes one like the old key if there is none.
// The key is on disk before anybody hears of it.
func (d *ssldir) stagedKey(old crypto.Signer, begin bool) (key crypto.Signer, err error) {
	name, replaces := d.stage("new", "private_keys"), []byte(state.KeyIdentity(old.Public()))
	if d.exists(name) {
		if bytes.Equal(d.read(d.stage("replaces")), replaces) {
			return d.readKey(name)
		}
		// The host has enrolled again since. If that was for a theft, the thief has the staged key too.
		if err := d.dropStage(); err != nil {
			return nil, err
		}
	}
	if !begin {
		return nil, nil
	}
	switch old := old.Public().(type) {
	case *ecdsa.PublicKey:
		key, err = ecdsa.GenerateKey(old.Curve, rand.Reader)
	case *rsa.PublicKey:
		key, err = rsa.GenerateKey(rand.Reader, max(old.N.BitLen(), 2048))
	default:
		err = errors.New("the host's key is neither RSA nor ECDSA; enrol it again with a new one")
	}
	if err != nil {
		return nil, err
	}
	text, err := encodeKey(key, keyfile.PassfileOf(d.options.Dir))
	if err = cmp.Or(err, d.mkdir(d.stage(), 0o750), d.mkdir(d.stage("new"), 0o750), write(d.path(d.stage("replaces")), replaces, publicMode)); err != nil {
		return nil, err
	}
	return key, d.writeLike(d.hostFile("private_keys"), name, text, "")
}

// swapSteps install the staged key with its certificate. An agent can use what each of them leaves.
func (d *ssldir) swapSteps(cert *x509.Certificate) []func() error {
	steps := []func() error{
		func() error {
			return d.writeLike(d.hostFile("certs"), d.stage("new", "certs"), ca.EncodeCertificates(cert), "")
		},
		func() error { return d.mkdir(d.stage("old"), 0o750) },
	}
	for _, part := range pair {
		steps = append(steps, func() error { return d.copyLike(d.hostFile(part), d.stage("old", part)) })
	}
	steps = append(steps, func() error { return d.link(d.stage("now"), "old") })
	for _, part := range pair {
		steps = append(steps, func() error { return d.link(d.hostFile(part), d.throughStage(part)) })
	}
	return append(steps, func() error {
		for _, part := range pair {
			d.noteWritten(d.hostFile(part))
		}
		return d.link(d.stage("now"), "new")
	}, d.settleSwap)
}

func (d *ssldir) throughStage(part string) string { return filepath.Join("..", d.stage("now", part)) }

func (d *ssldir) copyLike(from, to string) error {
	data, err := os.ReadFile(d.path(from))
	if err != nil {
		return err
	}
	return d.writeLike(from, to, data, d.path(d.stage()))
}

// link makes name a symbolic link in one step.
func (d *ssldir) link(name, target string) error {
	// A Root's rename replaces a link to a directory on Windows too.
	root, err := os.OpenRoot(d.path(filepath.Dir(name)))
	if err != nil {
		return err
	}
	defer root.Close()
	const staged = ".fleetpki-link"
	if err := root.Remove(staged); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := os.Symlink(target, filepath.Join(root.Name(), staged)); err != nil {
		return fmt.Errorf("the host keeps its key, since a rekey needs symbolic links (%w); on Windows, run this as an administrator", err)
	}
	// The link is tried first, in case a directory on its way is itself a link to somewhere else.
	if _, err := os.Stat(filepath.Join(root.Name(), staged)); err != nil {
		return errors.Join(fmt.Errorf("the host keeps its key, since certs and private_keys are not side by side (%w); make them plain directories", err), root.Remove(staged))
	}
	return cmp.Or(root.Rename(staged, filepath.Base(name)), durable.SyncDir(root.Name()))
}

// settleSwap makes plain files of the pair that is in use. The stage stays only if its key has yet to be installed.
func (d *ssldir) settleSwap() error {
	if !d.exists(d.stage()) {
		return nil
	}
	for _, part := range pair {
		if target, _ := os.Readlink(d.path(d.hostFile(part))); target == d.throughStage(part) {
			if err := d.copyLike(d.hostFile(part), d.hostFile(part)); err != nil {
				return err
			}
		}
	}
	key, err := d.readKey(d.hostFile("private_keys"))
	if err != nil {
		return err
	}
	if staged, err := d.readKey(d.stage("new", "private_keys")); err == nil && !ca.SameKey(staged.Public(), key.Public()) {
		return nil
	}
	// Older agents keep the public key too.
	if public := d.hostFile("public_keys"); d.exists(public) {
		der, err := x509.MarshalPKIXPublicKey(key.Public())
		if err == nil {
			err = d.replace(public, pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: der}))
		}
		if err != nil {
			return err
		}
	}
	return d.dropStage()
}

func (d *ssldir) dropStage() error {
	return cmp.Or(os.RemoveAll(d.path(d.stage())), durable.SyncDir(d.path("private_keys")))
}

// readKey reads a key as Puppet does.
func (d *ssldir) readKey(name string) (key crypto.Signer, err error) {
	text, err := textfile.ReadRegular(d.path(name))
	if err == nil {
		key, err = keyfile.PassfileOf(d.options.Dir).Parse(text)
	}
	if err != nil {
		return nil, fmt.Errorf("the host's key cannot be read (%w); check --name and the directory, and run this as its owner", err)
	}
	return key, nil
}
