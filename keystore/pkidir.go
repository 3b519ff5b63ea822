package keystore

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"iter"
	"os"
	"path/filepath"
	"syscall"

	"github.com/fleetpki/fleetpki/internal/base/durable"
)

// Any file in a key directory lets a minion in or shuts it out, dot-files included, so
// ours live beside those directories.
const (
	stageDirName = ".fleetpki-stage"
	asideDirName = "fleetpki-set-aside"
)

var keyDirNames = map[State]string{
	Pending:  "minions_pre",
	Accepted: "minions",
	Rejected: "minions_rejected",
	Denied:   "minions_denied",
}

// Folder returns the name of the directory in a pki_dir that holds the keys in this state.
func (s State) Folder() string { return keyDirNames[s] }

// PKIDir is the pki_dir of a salt-master, which may be running. Its methods
// are safe for concurrent use.
type PKIDir struct {
	path  string
	owner *durable.Owner
}

// OpenPKIDir opens an existing directory, and changes nothing in it.
func OpenPKIDir(path string) (*PKIDir, error) {
	const fix = "give the master's pki_dir, usually /etc/salt/pki/master"
	info, err := os.Stat(path)
	if err != nil {
		return nil, fmt.Errorf("cannot open Salt's key directory: %w; %s, and run as root or the master's user", err, fix)
	}
	if !info.IsDir() {
		return nil, fmt.Errorf("%q is not a directory; %s", path, fix)
	}
	d := &PKIDir{path: filepath.Clean(path)}
	// Only root can give files away. Anyone else's are still readable by the master.
	if os.Geteuid() == 0 {
		if d.owner, err = durable.OwnerOf(path); err != nil {
			return nil, err
		}
	}
	return d, nil
}

// OwnedBy returns the same directory, with what is written there given to this
// user and group instead of the directory's own.
func (d *PKIDir) OwnedBy(uid, gid int) *PKIDir {
	return &PKIDir{path: d.path, owner: &durable.Owner{UID: uid, GID: gid}}
}

// Path returns the path of the pki_dir.
func (d *PKIDir) Path() string { return d.path }

// Dir returns the directory that holds the keys in state, for watching.
func (d *PKIDir) Dir(state State) string { return filepath.Join(d.path, keyDirNames[state]) }

// Prepare creates the key directories that a master which has never run still
// lacks, and checks that keys can be staged.
func (d *PKIDir) Prepare() error {
	for state := range keyDirNames {
		if err := d.makeDirs(state); err != nil {
			return d.unwritable(err)
		}
	}
	if err := durable.CheckWritable(d.stageDir()); err != nil {
		return d.unwritable(err)
	}
	return nil
}

// IDs yields the names of the entries in state, in no order and a few at a
// time. It leaves out only Salt's key cache, so a name may fail [CheckID] and
// its entry may be no key. A missing directory is empty. An error ends the list.
func (d *PKIDir) IDs(state State) iter.Seq2[string, error] {
	return func(yield func(string, error) bool) {
		if err := d.list(state, func(id string) bool { return yield(id, nil) }); err != nil {
			yield("", fmt.Errorf("cannot list the %s keys: %w", state, err))
		}
	}
}

func (d *PKIDir) list(state State, yield func(id string) bool) error {
	if err := checkState(state); err != nil {
		return err
	}
	dir, err := os.OpenFile(d.Dir(state), os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	defer dir.Close()
	for {
		names, err := dir.Readdirnames(256)
		for _, name := range names {
			if name != keyCacheName && !yield(name) {
				return nil
			}
		}
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
	}
}

// Read returns the content of a key file, unparsed. It is empty for a moment
// while Salt creates the file. The error matches [fs.ErrNotExist] if there is no
// entry, and [ErrInvalidKey] if it is a link, not a file, or over [MaxKeySize].
func (d *PKIDir) Read(state State, id string) ([]byte, error) {
	path, err := d.entry(state, id)
	if err != nil {
		return nil, err
	}
	if err := checkRegular(path, func() (fs.FileInfo, error) { return os.Lstat(path) }); err != nil {
		return nil, err
	}
	// The entry may have been swapped since: do not wait for a pipe, and look again.
	f, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	if err := checkRegular(path, f.Stat); err != nil {
		return nil, err
	}
	data, err := io.ReadAll(io.LimitReader(f, MaxKeySize+1))
	if err != nil {
		return nil, err
	}
	if len(data) > MaxKeySize {
		return nil, fmt.Errorf("%w: %q is larger than %d bytes; move it out of that directory", ErrInvalidKey, path, MaxKeySize)
	}
	return data, nil
}

func checkRegular(path string, stat func() (fs.FileInfo, error)) error {
	info, err := stat()
	if err != nil {
		return err
	}
	if !info.Mode().IsRegular() {
		return fmt.Errorf("%w: %q is not a regular file; move it out of that directory", ErrInvalidKey, path)
	}
	return nil
}

// Write atomically stores [FileText] of text as the accepted or rejected key of
// id, and reports whether content, mode or owner had to change. It replaces
// what is there: use [PKIDir.SetAside] first on a file that should be kept.
// The change outlasts a power cut after [PKIDir.Sync].
func (d *PKIDir) Write(state State, id, text string) (bool, error) {
	if state != Accepted && state != Rejected {
		return false, fmt.Errorf("cannot write a %s key for %q: only Salt writes those", state, id)
	}
	if err := CheckID(id); err != nil {
		return false, err
	}
	path, err := d.entry(state, id)
	if err != nil {
		return false, err
	}
	file := d.keyFile(path, text)
	if current, err := file.Current(); err == nil && current {
		return false, nil
	}
	if err := d.makeDirs(state); err != nil {
		return false, d.unwritable(err)
	}
	if err := file.Place(); err != nil {
		return false, d.unwritable(err)
	}
	return true, nil
}

// Holds reports whether [PKIDir.Write] would find nothing to change.
func (d *PKIDir) Holds(state State, id, text string) bool {
	path, err := d.entry(state, id)
	if err != nil {
		return false
	}
	current, _ := d.keyFile(path, text).Current() // Writing tells of any failure.
	return current
}

func (d *PKIDir) keyFile(path, text string) durable.File {
	return durable.File{Path: path, Data: FileText(text), Mode: 0o644, Owner: d.owner, StageDir: d.stageDir()}
}

// Remove deletes a key file. One that is already gone is not an error.
// The change outlasts a power cut after [PKIDir.Sync].
func (d *PKIDir) Remove(state State, id string) error {
	path, err := d.entry(state, id)
	if err != nil {
		return err
	}
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return d.unwritable(err)
	}
	return nil
}

// Sync puts all changes to the accepted and rejected keys on disk, also those of
// a process that was killed. An offer that returns after a power cut lets nobody in.
func (d *PKIDir) Sync() error {
	for _, state := range []State{Accepted, Rejected} {
		if err := durable.SyncDir(d.Dir(state)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// SetAside moves an entry of any type to where Salt does not look, under
// fleetpki-set-aside in the pki_dir, and returns its new path. The error matches
// [fs.ErrNotExist] if there is no entry.
func (d *PKIDir) SetAside(state State, id string) (string, error) {
	path, err := d.entry(state, id)
	if err != nil {
		return "", err
	}
	aside := filepath.Join(d.path, asideDirName, keyDirNames[state])
	if err := durable.MkdirAll(aside, 0o700, d.owner); err != nil {
		return "", d.unwritable(err)
	}
	return durable.SetAside(path, aside)
}

// entry is laxer than CheckID, so that whatever IDs yields can be cleared away.
func (d *PKIDir) entry(state State, id string) (string, error) {
	if err := checkState(state); err != nil {
		return "", err
	}
	if id == "." || id == keyCacheName || !filepath.IsLocal(id) || filepath.Base(id) != id {
		return "", fmt.Errorf("%w: %q cannot name a key file", ErrInvalidID, id)
	}
	return filepath.Join(d.Dir(state), id), nil
}

func checkState(state State) error {
	if _, ok := keyDirNames[state]; !ok {
		return fmt.Errorf("%q is not a state of a Salt key", state)
	}
	return nil
}

func (d *PKIDir) stageDir() string { return filepath.Join(d.path, stageDirName) }

func (d *PKIDir) makeDirs(state State) error {
	if err := durable.MkdirAll(d.Dir(state), 0o755, d.owner); err != nil {
		return err
	}
	return durable.MkdirAll(d.stageDir(), 0o700, d.owner)
}

func (d *PKIDir) unwritable(err error) error {
	if errors.Is(err, fs.ErrPermission) {
		return fmt.Errorf("%w; run as root or as the owner of %q", err, d.path)
	}
	return err
}
