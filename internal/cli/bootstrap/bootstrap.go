package bootstrap

import (
	"bytes"
	"crypto"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"go.step.sm/crypto/pemutil"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
	"github.com/fleetpki/fleetpki/internal/link/token"
)

// Options are what both kinds of enrolment need.
type Options struct {
	// Server is the HOST:PORT of the Puppet API of the authority or a frontend.
	Server string
	// Root is the pin of the fleet's CA.
	Root [sha256.Size]byte
	// Token is nil if an admin or autosign is to decide.
	Token *token.Token
	// IdentityCommand, in place of a token, prints a JWT for the policy's rules to decide on.
	IdentityCommand string
	// Name is the certname or minion id, which the caller has checked.
	Name string
	// Dir is the ssldir or pki_dir.
	Dir string
	// KeyType must be RSA, and matters only if Dir holds no key.
	KeyType ca.KeyType
	// Timeout bounds the wait for the server and for a decision.
	Timeout time.Duration
	// Notef shows one line of progress.
	Notef func(format string, args ...any)

	// held take the place of Root on a host that is enrolled.
	held []peerid.Pin
}

// TrustSSLDir pins each CA that an agent's ssldir trusts, since during a rotation a server may be under any of
// them. That is less than the agent accepts, which under a shared root is a server of any other CA too.
func (o *Options) TrustSSLDir(dir string) error {
	text, err := textfile.ReadRegular(filepath.Join(dir, bundleFile))
	var chain *ca.Chain
	if err == nil {
		chain, err = ca.ParseChain(text)
	}
	if err != nil {
		return fmt.Errorf("the agent's CA cannot be read (%w)", err)
	}
	for _, cert := range chain.Certificates() {
		o.held = append(o.held, peerid.PinOf(chain.Root(), cert))
	}
	return nil
}

// Result describes an enrolled host.
type Result struct {
	// Fingerprint is of the certificate or Salt key, as `fleetpki list` shows it.
	Fingerprint string
	// Written are the files that changed, and SetAside the new paths of those that were in the way.
	Written, SetAside []string
	// MasterSigning means that master_sign.pub holds the fleet's key.
	MasterSigning bool
	// MasterKey is the fingerprint of minion_master.pub, if the master's own key was pinned instead.
	MasterKey string
}

// ParseFingerprint reads a pin: hex in either case, with or without colons.
func ParseFingerprint(text string) ([sha256.Size]byte, error) {
	digest, err := hex.DecodeString(strings.ReplaceAll(strings.TrimSpace(text), ":", ""))
	if err != nil || len(digest) != sha256.Size {
		return [sha256.Size]byte{}, errors.New("give the 64 hex digits that `fleetpki ca fingerprint` prints")
	}
	return [sha256.Size]byte(digest), nil
}

const (
	asideDir   = "fleetpki-set-aside"
	publicMode = 0o644
)

// files changes an ssldir or pki_dir, and keeps account of what it did.
type files struct {
	options Options
	result  Result
}

func (f *files) path(name string) string { return filepath.Join(f.options.Dir, name) }

// read returns nothing for a file that cannot be read, which put then sets aside.
func (f *files) read(name string) []byte {
	data, _ := textfile.ReadRegular(f.path(name))
	return data
}

// ownerFor returns whom root gives a new file to: the owner of the nearest directory above it.
func ownerFor(path string) (*durable.Owner, error) {
	if os.Geteuid() != 0 {
		return nil, nil
	}
	parent := filepath.Dir(path)
	owner, err := durable.OwnerOf(parent)
	if errors.Is(err, fs.ErrNotExist) && parent != path {
		return ownerFor(parent)
	}
	return owner, err
}

func (f *files) mkdir(name string, mode fs.FileMode) error {
	path := f.path(name)
	owner, err := ownerFor(path)
	if err != nil {
		return err
	}
	if err := durable.MkdirAll(filepath.Dir(path), 0o755, owner); err != nil {
		return err
	}
	return durable.MkdirAll(path, mode, owner)
}

func write(path string, data []byte, mode fs.FileMode) error {
	owner, err := ownerFor(path)
	if err != nil {
		return err
	}
	return durable.File{Path: path, Data: data, Mode: mode, Owner: owner}.Write()
}

// put gives a public file this content. What is there is set aside, unless this run wrote it.
func (f *files) put(name string, data []byte) error {
	if !bytes.Equal(f.read(name), data) && !slices.Contains(f.result.Written, f.path(name)) {
		if err := f.setAside(name); err != nil {
			return err
		}
	}
	return f.overwrite(name, data)
}

// overwrite is put for a file whose old content is of no use to anyone.
func (f *files) overwrite(name string, data []byte) error {
	if bytes.Equal(f.read(name), data) {
		return nil
	}
	f.noteWritten(name)
	return write(f.path(name), data, publicMode)
}

func (f *files) noteWritten(name string) {
	if !slices.Contains(f.result.Written, f.path(name)) {
		f.result.Written = append(f.result.Written, f.path(name))
	}
}

func (f *files) exists(name string) bool { return durable.Exists(f.path(name)) }

func (f *files) setAside(name string) error {
	if !f.exists(name) {
		return nil
	}
	if err := f.mkdir(asideDir, 0o700); err != nil {
		return err
	}
	moved, err := durable.SetAside(f.path(name), f.path(asideDir))
	if err != nil {
		return err
	}
	f.options.Notef("Moved the old %s to %s", name, moved)
	f.result.SetAside = append(f.result.SetAside, moved)
	return nil
}

// key returns the host's key, and makes it if there is none. It never replaces one.
func (f *files) key(name string, mode fs.FileMode, passfile keyfile.Passfile) (crypto.Signer, error) {
	if !f.exists(name) {
		if err := f.createKey(f.path(name), mode, passfile); err != nil {
			return nil, err
		}
	}
	var key crypto.Signer
	text, err := textfile.ReadRegular(f.path(name))
	if err == nil {
		key, err = passfile.Parse(text)
	}
	if err != nil {
		return nil, fmt.Errorf("the host's key cannot be used (%w); to get a new key, move %s away", err, f.path(name))
	}
	return key, nil
}

func (f *files) createKey(path string, mode fs.FileMode, passfile keyfile.Passfile) error {
	key, err := f.options.KeyType.Generate()
	if err != nil {
		return err
	}
	text, err := encodeKey(key, passfile)
	if err != nil {
		return err
	}
	staged := filepath.Join(filepath.Dir(path), ".fleetpki-"+rand.Text())
	if err := write(staged, text, mode); err != nil {
		return err
	}
	defer os.Remove(staged)
	// Unlike a rename, a link spares a key that an agent or another run has made meanwhile.
	err = os.Link(staged, path)
	if errors.Is(err, fs.ErrExist) {
		return nil
	}
	if err != nil { // Some filesystems have no links.
		if err := os.Rename(staged, path); err != nil {
			return err
		}
	}
	f.result.Written = append(f.result.Written, path)
	return durable.SyncDir(filepath.Dir(path))
}

// encodeKey writes a key as an agent or a minion does, unless there is a password.
func encodeKey(key crypto.Signer, passfile keyfile.Passfile) ([]byte, error) {
	password, err := passfile.Password()
	if err != nil {
		return nil, err
	}
	if password != "" {
		return keyfile.Encrypt(key, password)
	}
	block, err := pemutil.Serialize(key)
	if err != nil {
		return nil, err
	}
	return pem.EncodeToMemory(block), nil
}
