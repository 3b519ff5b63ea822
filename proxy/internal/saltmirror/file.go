package saltmirror

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"time"

	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/state/store"
	"github.com/fleetpki/fleetpki/keystore"
)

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

// is reports whether the file is the one that m describes.
func (f *keyFile) is(m mark) bool { return f.state == m.state && digest(f.text) == m.digest }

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
	return err != nil || time.Since(info.ModTime()).Abs() < m.timing.settle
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
	if info, err := os.Lstat(last); err == nil && info.Mode().IsRegular() && info.Size() == int64(len(f.text)) && f.unreadable == nil {
		if kept, err := textfile.ReadRegular(last); err == nil && string(kept) == f.text {
			return m.opts.Master.removeIfUnchanged(f)
		}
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
