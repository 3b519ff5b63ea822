//go:build unix

package durable

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// SyncDir puts the creations, renames and removals made in dir on disk.
func SyncDir(dir string) error {
	d, err := os.OpenFile(dir, os.O_RDONLY|syscall.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	err = d.Sync()
	if errors.Is(err, syscall.EINVAL) || errors.Is(err, errors.ErrUnsupported) {
		err = nil // Some network and shared-folder filesystems cannot sync a directory.
	}
	return errors.Join(err, d.Close())
}

func ownerIn(info fs.FileInfo) *Owner {
	stat, ok := info.Sys().(*syscall.Stat_t)
	if !ok {
		return nil
	}
	return &Owner{UID: int(stat.Uid), GID: int(stat.Gid)}
}

func ownedBy(info fs.FileInfo, owner *Owner) bool {
	actual := ownerIn(info)
	return owner == nil || actual != nil && *actual == *owner
}

func hasAccess(info fs.FileInfo, mode fs.FileMode, owner *Owner) bool {
	return info.Mode().Perm() == mode.Perm() && ownedBy(info, owner)
}

// setAccess works on an open file so that nobody can swap a link in for it.
func setAccess(f *os.File, mode fs.FileMode, owner *Owner) error {
	info, err := f.Stat()
	if err != nil {
		return err
	}
	if !ownedBy(info, owner) {
		if err := f.Chown(owner.UID, owner.GID); err != nil {
			return fmt.Errorf("%w; run as root, or as user %d with group %d", err, owner.UID, owner.GID)
		}
	}
	return f.Chmod(mode)
}

func setDirAccess(path string, mode fs.FileMode, owner *Owner) error {
	d, err := os.OpenFile(path, os.O_RDONLY|syscall.O_DIRECTORY|syscall.O_NOFOLLOW, 0)
	if err != nil {
		return err
	}
	return errors.Join(setAccess(d, mode, owner), d.Close())
}

// Changed returns when a file, or the link to it, was last written or put in place, which no copy can date back. It is zero if that is not known.
func Changed(path string) time.Time {
	var file, link unix.Stat_t
	if unix.Stat(path, &file) != nil || unix.Lstat(path, &link) != nil {
		return time.Time{}
	}
	return time.Unix(0, max(file.Ctim.Nano(), link.Ctim.Nano()))
}
