package backup

import (
	"os"
	"path/filepath"
	"runtime"
	"time"

	"github.com/gofrs/flock"
)

const (
	// stagePattern names the file that a backup is written to until it is whole.
	stagePattern = ".fleetpki-backup-*.tmp"
	// unlockedPattern also matches files whose writers take no lock, so those count as left behind only at unlockedAge.
	unlockedPattern, unlockedAge = ".fleetpki-*.tmp", 24 * time.Hour
)

// locksOpenFiles is false on Windows, where a lock would bar the writer too, and an open file cannot be removed anyway.
const locksOpenFiles = runtime.GOOS != "windows"

// stage creates the file for a backup in dir, after removing those of backups that were killed.
// The file is locked until release, which is how other backups know that its writer lives.
func stage(dir string) (staged *os.File, release func(), err error) {
	removeAbandoned(dir)
	for {
		if staged, err = os.CreateTemp(dir, stagePattern); err != nil {
			return nil, nil, err
		}
		lock := lockOf(staged.Name())
		// Where locks do not work, nobody else gets one either, and so nobody removes the file.
		if locksOpenFiles {
			_ = lock.Lock()
		}
		if _, err := os.Lstat(staged.Name()); err == nil {
			return staged, func() { _ = lock.Close() }, nil
		}
		// Another backup took the file for abandoned in the moment before it was locked.
		_, _ = staged.Close(), lock.Close()
	}
}

func lockOf(path string) *flock.Flock { return flock.New(path, flock.SetFlag(os.O_RDWR)) }

// removeAbandoned ignores failures, since another user's litter is no reason to go without a backup.
func removeAbandoned(dir string) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if temporary, _ := filepath.Match(unlockedPattern, entry.Name()); !temporary || !entry.Type().IsRegular() {
			continue
		}
		ours, _ := filepath.Match(stagePattern, entry.Name())
		if info, err := entry.Info(); err != nil || !ours && time.Since(info.ModTime()) < unlockedAge {
			continue
		}
		lock := lockOf(filepath.Join(dir, entry.Name()))
		if !locksOpenFiles {
			_ = os.Remove(lock.Path())
		} else if free, _ := lock.TryLock(); free {
			_, _ = os.Remove(lock.Path()), lock.Close()
		}
	}
}
