package mirror

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"github.com/fleetpki/fleetpki/proxy/internal/files"

	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/salt/saltconfig"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/store"
	"github.com/fleetpki/fleetpki/keystore"
)

// Master is the salt-master on this machine, which need not be running.
type Master struct {
	keys  keyDir
	owner *durable.Owner
	// cacheDir is empty if the operator named none.
	cacheDir     string
	cacheOwner   *durable.Owner
	id           string
	loopInterval time.Duration
}

// keyDir is the part of [keystore.PKIDir] that a mirror uses.
type keyDir interface {
	Path() string
	Dir(keystore.State) string
	IDs(keystore.State) iter.Seq2[string, error]
	Read(state keystore.State, id string) ([]byte, error)
	Prepare() error
	Holds(state keystore.State, id, text string) bool
	Write(state keystore.State, id, text string) (bool, error)
	Remove(state keystore.State, id string) error
	SetAside(state keystore.State, id string) (string, error)
	Sync() error
}

// Owner is that of the files in the pki_dir, or nil for this process's user.
func (m *Master) Owner() *durable.Owner { return m.owner }

// FindMaster checks that a master's directories can be written, and leaves them
// as they are. The cache directory may be empty.
func FindMaster(settings *saltconfig.Master) (*Master, error) {
	cacheDir := settings.CacheDir
	pkiDir, err := filepath.Abs(settings.PKIDir)
	if err != nil {
		return nil, err
	}
	m := &Master{cacheDir: cacheDir, id: settings.ID, loopInterval: settings.LoopInterval}
	keys, err := keystore.OpenPKIDir(pkiDir)
	if err != nil {
		return nil, err
	}
	if err := checkWritable(pkiDir); err != nil {
		return nil, fmt.Errorf("cannot write to Salt's key directory %s: %w; run as root or the master's user", pkiDir, err)
	}
	if m.owner, err = ownerIn(pkiDir, settings.User); err != nil {
		return nil, err
	}
	if m.keys = keys; m.owner != nil {
		m.keys = keys.OwnedBy(m.owner.UID, m.owner.GID)
	}
	if cacheDir == "" {
		return m, nil
	}
	if err := checkWritable(cacheDir); err != nil {
		return nil, fmt.Errorf("cannot write to Salt's cache directory %s: %w; give --salt-cache-dir the master's cachedir, usually /var/cache/salt/master, and run as root or the master's user", cacheDir, err)
	}
	if m.cacheOwner, err = ownerIn(cacheDir, settings.User); err != nil {
		return nil, err
	}
	return m, nil
}

func checkWritable(dir string) error {
	err := durable.CheckWritable(dir)
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return pathErr.Err
	}
	return err
}

// configuredOwner returns nil if no user is named, or files need not be given away.
func configuredOwner(name string) (*durable.Owner, error) {
	owner, err := files.OwnerByUser(name)
	if errors.Is(err, files.ErrOtherUser) {
		return nil, fmt.Errorf("user: the Salt master runs as %q, and may ignore files of another; %w", name, files.ErrOtherUser)
	} else if err != nil {
		return nil, fmt.Errorf("user: cannot find the Salt master's user %q: %w; create it, or correct the option", name, err)
	}
	return owner, nil
}

// ownerIn says whose the files in dir are to be. Only root can give them away.
func ownerIn(dir, configured string) (*durable.Owner, error) {
	owner, err := configuredOwner(configured)
	if owner != nil || err != nil || os.Geteuid() != 0 {
		return owner, err
	}
	return durable.OwnerOf(dir)
}

// MakeDirs creates the directories that a master which has never run still lacks.
func MakeDirs(settings *saltconfig.Master) error {
	owner, err := configuredOwner(settings.User)
	if err != nil {
		return err
	}
	for _, dir := range []struct {
		path string
		mode os.FileMode
	}{{settings.PKIDir, 0o700}, {filepath.Dir(settings.Signatures()[0]), 0o700}, {settings.CacheDir, 0o755}} {
		err := durable.MkdirAll(filepath.Dir(dir.path), 0o755, nil)
		if err == nil {
			err = durable.MkdirAll(dir.path, dir.mode, owner)
		}
		if err != nil {
			return fmt.Errorf("cannot create the Salt master's directory %s: %w; create it for the master's user, or run as root", dir.path, err)
		}
	}
	return nil
}

// saltStaging matches the names under which newer masters write a key before renaming it.
var saltStaging = regexp.MustCompile(`^tmp[a-z0-9_]{8}$`)

// keyFile is an entry of a key directory, as it was read.
type keyFile struct {
	state keystore.State
	id    string
	text  string
	// unreadable says why there is no text, as for a link or a huge file.
	unreadable error
}

// digest is the same for texts that differ only in what Salt ignores.
func digest(text string) string { return fmt.Sprintf("%x", sha256.Sum256(keystore.FileText(text))) }

// key parses the file.
func (f *keyFile) key() (keystore.Key, error) {
	if f.unreadable != nil {
		return keystore.Key{}, f.unreadable
	}
	if err := keystore.CheckID(f.id); err != nil {
		return keystore.Key{}, err
	}
	return keystore.ParseKey([]byte(f.text))
}

// is reports whether the file is the one that e describes.
func (f *keyFile) is(e entry) bool { return f.state == e.state && digest(f.text) == e.digest }

// read returns nil if there is no such entry, or only Salt's key cache.
func (m *Master) read(state keystore.State, id string) (*keyFile, error) {
	text, err := m.keys.Read(state, id)
	switch {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, keystore.ErrInvalidID):
		return nil, nil
	case errors.Is(err, keystore.ErrInvalidKey), errors.Is(err, fs.ErrPermission):
		return &keyFile{state: state, id: id, unreadable: err}, nil
	case err != nil:
		return nil, err
	default:
		return &keyFile{state: state, id: id, text: string(text)}, nil
	}
}

func (m *Master) path(f *keyFile) string { return filepath.Join(m.keys.Dir(f.state), f.id) }

// isGone reports whether a file that was read has since been removed or replaced.
func (m *Master) isGone(f *keyFile) bool {
	if f == nil {
		return false
	}
	now, err := m.read(f.state, f.id)
	return err == nil && (now == nil || now.text != f.text)
}

// removeIfUnchanged spares a key that another minion has left there since f was read.
func (m *Master) removeIfUnchanged(f *keyFile) error {
	now, err := m.read(f.state, f.id)
	if err != nil || now == nil || now.text != f.text {
		return err
	}
	return m.keys.Remove(f.state, f.id)
}

// unfinished reports whether Salt may still be writing or about to rename f.
func (m *Mirror) unfinished(f *keyFile) bool {
	if _, err := f.key(); err == nil && !saltStaging.MatchString(f.id) {
		return false
	}
	info, err := os.Lstat(m.opts.Master.path(f))
	return err != nil || time.Since(info.ModTime()).Abs() < m.timing.writing
}

// setAside moves a file that we did not write to where Salt does not look. If
// the same bytes are there from last time they are not kept twice, so that a
// master which keeps writing them cannot fill the disk.
func (m *Mirror) setAside(ctx context.Context, f *keyFile) error {
	key := asideTable + string(f.state) + "/" + f.id
	last, err := m.ledger.get(ctx, key)
	if err != nil {
		return err
	}
	if f.unreadable == nil && files.Holds(last, []byte(f.text)) {
		return m.opts.Master.removeIfUnchanged(f)
	}
	moved, err := m.opts.Master.keys.SetAside(f.state, f.id)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	m.opts.Logger.Info("set a Salt key file aside", "id", f.id, "moved_to", moved)
	return m.ledger.update(ctx, func(w store.Writer) { w.Put(key, []byte(moved)) })
}

const maxExamples = 3

// takeOver makes the pki_dir the mirror's to write. The first time, it refuses
// one whose minions the authority would lock out merely by not knowing them.
func (m *Mirror) takeOver(ctx context.Context) error {
	keys := m.opts.Master.keys
	taken, err := m.ledger.get(ctx, pkiDirKey)
	if err != nil {
		return err
	}
	if taken == keys.Path() {
		return keys.Prepare()
	}
	if err := m.checkImported(ctx); err != nil {
		return err
	}
	if err := keys.Prepare(); err != nil {
		return err
	}
	return m.ledger.update(ctx, func(w store.Writer) { w.Put(pkiDirKey, []byte(keys.Path())) })
}

func (m *Mirror) checkImported(ctx context.Context) error {
	keys := m.opts.Master.keys
	var examples []string
	lacking := 0
	for id, err := range keys.IDs(keystore.Accepted) {
		if err != nil {
			return err
		}
		lacks, err := m.authorityLacks(ctx, id)
		if err != nil {
			return err
		}
		if !lacks {
			continue
		}
		if lacking++; lacking <= maxExamples {
			examples = append(examples, fmt.Sprintf("%q", id))
		}
	}
	if lacking == 0 {
		return nil
	}
	return fmt.Errorf("%s holds accepted keys that the authority lacks (%d, such as %s), and mirroring would lock those minions out; "+
		"if they are still wanted (`fleetpki show ID` tells whether one was cleaned), run `fleetpki import salt %[1]s`, or else move them away; then start the frontend again: it has joined and needs no new token",
		keys.Path(), lacking, strings.Join(examples, ", "))
}

// authorityLacks reports whether the authority has never heard of an accepted file's key.
// One that it holds in another state, as after an import of rival keys, is an admin's to decide.
func (m *Mirror) authorityLacks(ctx context.Context, id string) (lacks bool, err error) {
	file, err := m.opts.Master.read(keystore.Accepted, id)
	if err != nil || file == nil {
		return false, err
	}
	key, err := file.key()
	if err != nil {
		// A link, or a file closed to us, may well be a minion's working key. Text that is no key is not.
		return file.unreadable != nil, nil //nolint:nilerr // The error is the answer.
	}
	err = m.opts.Replica.View(ctx, func(v *state.View) error {
		lacks = state.FindKey(v.Minion(id), key.Identity) == nil
		return nil
	})
	return lacks, err
}

// A file in this directory has the master accept any key under that id.
const permitDirName = "minions_autosign"

func (m *Master) permitDir() string { return filepath.Join(m.keys.Path(), permitDirName) }

// withdrawPermits sets autosign permits aside. A key that used one first is
// undone like any that was accepted locally.
func (m *Mirror) withdrawPermits() {
	master := m.opts.Master
	paths, err := master.permits()
	aside := files.AsideIn(master.keys.Path(), permitDirName, master.owner)
	for _, path := range paths {
		if _, failure := aside.Move(path); failure == nil {
			m.drifted(filepath.Base(path), "had a permit in "+permitDirName+", which has been set aside")
		} else if !errors.Is(failure, fs.ErrNotExist) {
			err = failure
		}
	}
	if err != nil {
		err = fmt.Errorf("permits in %s may admit keys that the authority never saw: %w", master.permitDir(), err)
	}
	m.problems.Set(permitsCheck, err)
}

func (m *Master) permits() (paths []string, err error) {
	info, err := os.Lstat(m.permitDir())
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	// We may be root, so nothing is moved from where a link leads.
	if !info.IsDir() {
		return []string{m.permitDir()}, nil
	}
	entries, err := os.ReadDir(m.permitDir())
	for _, entry := range entries {
		paths = append(paths, filepath.Join(m.permitDir(), entry.Name()))
	}
	return paths, err
}
