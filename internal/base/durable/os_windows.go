package durable

import (
	"io/fs"
	"os"
	"time"
)

// SyncDir only checks that dir exists: Windows cannot sync a directory.
func SyncDir(dir string) error {
	_, err := os.Stat(dir)
	return err
}

func ownerIn(fs.FileInfo) *Owner { return nil }

// hasAccess compares the one permission bit that Windows keeps.
func hasAccess(info fs.FileInfo, mode fs.FileMode, _ *Owner) bool {
	const writable = 0o200
	return info.Mode()&writable == mode&writable
}

func setAccess(f *os.File, mode fs.FileMode, _ *Owner) error { return f.Chmod(mode) }

func setDirAccess(string, fs.FileMode, *Owner) error { return nil }

// Changed returns when a file was last written. It is zero if that is not known.
func Changed(path string) time.Time {
	info, err := os.Stat(path)
	if err != nil {
		return time.Time{}
	}
	return info.ModTime()
}
