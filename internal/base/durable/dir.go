package durable

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"
)

// MkdirAll creates path and its missing parents with exactly this mode and,
// unless it is nil, this owner. Directories that exist are left as they are.
func MkdirAll(path string, mode fs.FileMode, owner *Owner) error {
	path = filepath.Clean(path)
	info, err := os.Stat(path)
	if err == nil {
		if !info.IsDir() {
			return fmt.Errorf("%q is not a directory; move it away or choose another path", path)
		}
		return nil
	}
	parent := filepath.Dir(path)
	if parent == path {
		return err
	}
	if err := MkdirAll(parent, mode, owner); err != nil {
		return err
	}
	if err := os.Mkdir(path, mode); err != nil {
		if info, statErr := os.Stat(path); statErr == nil && info.IsDir() {
			return nil // Another writer was first.
		}
		return err
	}
	if err := setDirAccess(path, mode, owner); err != nil {
		// Left in place, the directory would pass for finished on the next try.
		return errors.Join(fmt.Errorf("cannot create %q: %w", path, err), os.Remove(path))
	}
	return SyncDir(parent)
}

// SetAside moves a file or directory to dir/TIME-RANDOM/NAME and returns that
// path. A new directory for each move overwrites nothing and keeps the name
// whole, however long. dir is created if need be, and must be on the same
// filesystem. If path is missing, the error matches fs.ErrNotExist.
func SetAside(path, dir string) (string, error) {
	moved, err := moveIntoNewDir(filepath.Clean(path), dir)
	if err != nil {
		return "", fmt.Errorf("cannot set %q aside in %q: %w", path, dir, err)
	}
	return moved, nil
}

func moveIntoNewDir(path, dir string) (string, error) {
	if _, err := os.Lstat(path); err != nil {
		return "", err
	}
	if err := MkdirAll(dir, 0o700, nil); err != nil {
		return "", err
	}
	slot, err := os.MkdirTemp(dir, time.Now().UTC().Format("20060102T150405Z")+"-*")
	if err != nil {
		return "", err
	}
	moved := filepath.Join(slot, filepath.Base(path))
	// The new directory must be on disk before it holds the only copy.
	if err = SyncDir(dir); err == nil {
		err = os.Rename(path, moved)
	}
	if err != nil {
		return "", errors.Join(err, os.Remove(slot))
	}
	return moved, errors.Join(SyncDir(slot), SyncDir(filepath.Dir(path)))
}
