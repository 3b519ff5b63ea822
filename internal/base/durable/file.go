// Package durable changes files so that a reader, or a restart after a power
// cut, finds either the old state or the new one, and never part of either.
package durable

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

// File describes a file as it should be on disk.
type File struct {
	Path string
	Data []byte
	// Mode is applied exactly, whatever the umask.
	Mode fs.FileMode
	// Owner is nil to leave the file to the user who writes it.
	Owner *Owner
	// StageDir holds the file until it is complete, for directories in which
	// any name has a meaning. It must exist on the same filesystem as Path.
	// By default the file is staged beside Path.
	StageDir string
}

// WriteFile replaces path atomically with a file of the current user's.
func WriteFile(path string, data []byte, mode fs.FileMode) error {
	return File{Path: path, Data: data, Mode: mode}.Write()
}

// Write replaces the file atomically, and returns once the change is on disk.
// A symbolic link at Path is replaced, not followed.
func (f File) Write() error {
	if err := f.Place(); err != nil {
		return err
	}
	return f.explain(SyncDir(filepath.Dir(f.Path)))
}

// Place is Write for one of many files in a directory. Until the caller's
// [SyncDir], a power cut may bring the old file back, though never part of one.
func (f File) Place() error { return f.explain(f.replace()) }

func (f File) explain(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("cannot write %q: %w", f.Path, err)
}

func (f File) replace() error {
	stageDir := cmp.Or(f.StageDir, filepath.Dir(f.Path))
	// The staged name leaves out the final one, which may be as long as a name can be.
	staged, err := os.CreateTemp(stageDir, ".fleetpki-*.tmp")
	if err != nil {
		return err
	}
	err = errors.Join(f.fill(staged), staged.Close())
	if err == nil {
		err = os.Rename(staged.Name(), f.Path)
	}
	if err != nil {
		return errors.Join(err, os.Remove(staged.Name()))
	}
	return nil
}

func (f File) fill(staged *os.File) error {
	if _, err := staged.Write(f.Data); err != nil {
		return err
	}
	if err := setAccess(staged, f.Mode, f.Owner); err != nil {
		return err
	}
	return staged.Sync()
}

// Current reports whether Path is already a regular file with this content,
// mode and owner. A missing file is not current, and is not an error.
func (f File) Current() (bool, error) {
	info, err := os.Lstat(f.Path)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	if !info.Mode().IsRegular() || info.Size() != int64(len(f.Data)) || !hasAccess(info, f.Mode, f.Owner) {
		return false, nil
	}
	data, err := os.ReadFile(f.Path)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	return bytes.Equal(data, f.Data), nil
}

// Exists reports whether anything is at path. It is true when in doubt, so that
// nothing is overwritten and reading the file reports the fault.
func Exists(path string) bool {
	_, err := os.Lstat(path)
	return !errors.Is(err, fs.ErrNotExist)
}
