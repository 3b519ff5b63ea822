package durable

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"syscall"
	"time"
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

// Keep writes the file unless it is current.
func (f File) Keep() error {
	if current, err := f.Current(); current || err != nil {
		return err
	}
	return f.Write()
}

// Exists reports whether anything is at path. It is true when in doubt, so that
// nothing is overwritten and reading the file reports the fault.
func Exists(path string) bool {
	_, err := os.Lstat(path)
	return !errors.Is(err, fs.ErrNotExist)
}

// Same reports whether two paths lead to one file or directory, which exists.
func Same(one, other string) bool {
	a, errA := os.Stat(one)
	b, errB := os.Stat(other)
	return errA == nil && errB == nil && os.SameFile(a, b)
}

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

// Owner is the numeric user and group of a file.
type Owner struct{ UID, GID int }

// OwnerOf returns the owner of path, following symbolic links. On Windows,
// where files inherit their access from the directory, it returns nil.
func OwnerOf(path string) (*Owner, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	return ownerIn(info), nil
}

// UnknownSpace is what FreeSpace returns where the system does not say.
const UnknownSpace = math.MaxInt64

// IsFull reports whether err comes from a full disk, a quota or a limit on the size of files.
func IsFull(err error) bool {
	return errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) || errors.Is(err, syscall.EFBIG)
}

// CheckSpace returns an error for which [IsFull] holds if the disk of dir has less than size bytes free.
// It is for work that is costly or harmful to begin in vain. It does not see quotas.
func CheckSpace(dir string, size int64) error {
	if FreeSpace(dir) >= size {
		return nil
	}
	return fmt.Errorf("the disk of %s is full, or nearly: %w", dir, syscall.ENOSPC)
}

// CheckWritable returns an error if this user may not create files in dir. A full disk is
// none, since a server must be able to start on one and serve what it has.
func CheckWritable(dir string) error {
	probe, err := os.CreateTemp(dir, ".fleetpki-probe-*")
	if IsFull(err) {
		return nil
	}
	if err != nil {
		return err
	}
	return errors.Join(probe.Close(), os.Remove(probe.Name()))
}

// Overwrite is WriteFile for a short file that changes often. If the length stays the same it writes in place, which
// takes one sync and no change to the directory. That is as atomic as a write of one sector, which disks do not tear.
func Overwrite(path string, data []byte, mode fs.FileMode) error {
	const sector = 512
	if info, err := os.Lstat(path); err != nil || !info.Mode().IsRegular() || info.Size() != int64(len(data)) || len(data) > sector {
		return WriteFile(path, data, mode)
	}
	file, err := os.OpenFile(path, os.O_WRONLY, mode)
	if err != nil {
		return WriteFile(path, data, mode)
	}
	if _, err = file.Write(data); err == nil {
		err = syncData(file)
	}
	return File{Path: path}.explain(errors.Join(err, file.Close()))
}
