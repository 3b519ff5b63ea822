package durable

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"
)

// ParallelWrites is how many files to write at once, so that the disk can serve their syncs together.
const ParallelWrites = 16

// Tree builds a directory beside its destination, where it appears whole at
// Commit or not at all.
type Tree struct {
	path, stage string
	files       errgroup.Group
}

// NewTree starts a directory at path, which must be new or empty. The caller must Close the Tree.
func NewTree(path string) (*Tree, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return nil, err
	}
	if resolved, err := filepath.EvalSymlinks(path); err == nil {
		path = resolved
	}
	if err := checkVacant(path); err != nil {
		return nil, err
	}
	t := &Tree{path: path}
	t.files.SetLimit(ParallelWrites)
	if err = MkdirAll(filepath.Dir(path), 0o755, nil); err == nil {
		t.stage, err = os.MkdirTemp(filepath.Dir(path), ".fleetpki-export-")
	}
	if err != nil {
		return nil, fmt.Errorf("cannot write beside %q: %w; choose a place that this user may write to", path, err)
	}
	return t, nil
}

func checkVacant(path string) error {
	if _, err := os.Lstat(path); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if entries, err := os.ReadDir(path); err != nil || len(entries) > 0 {
		return fmt.Errorf("%q is not an empty directory, and an export overwrites nothing; move it away, or name a new one", path)
	}
	return nil
}

// Path returns where an entry lies until Commit, out of other users' reach.
func (t *Tree) Path(parts ...string) string { return filepath.Join(t.stage, filepath.Join(parts...)) }

// Put writes a file under [Tree.Path] in the background, and Commit reports a
// failure. The zero time leaves the file's own.
func (t *Tree) Put(path string, data []byte, mode fs.FileMode, modified time.Time) {
	t.files.Go(func() error {
		if err := (File{Path: path, Data: data, Mode: mode}).Place(); err != nil {
			return err
		}
		return os.Chtimes(path, modified, modified)
	})
}

// Commit gives the directory this mode and moves it into place.
func (t *Tree) Commit(mode fs.FileMode) error {
	if err := errors.Join(t.files.Wait(), os.Chmod(t.stage, mode)); err != nil {
		return err
	}
	if err := errors.Join(t.syncDirs(), checkVacant(t.path)); err != nil {
		return err
	}
	if err := os.Remove(t.path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%w; name a new directory inside it", err)
	}
	if err := os.Rename(t.stage, t.path); err != nil {
		return err
	}
	t.stage = ""
	return SyncDir(filepath.Dir(t.path))
}

func (t *Tree) syncDirs() error {
	return filepath.WalkDir(t.stage, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.IsDir() {
			return err
		}
		return SyncDir(path)
	})
}

// Close removes whatever was not committed.
func (t *Tree) Close() error {
	_ = t.files.Wait() // Commit has reported these, or they no longer matter.
	return os.RemoveAll(t.stage)
}
