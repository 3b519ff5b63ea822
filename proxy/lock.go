package proxy

import (
	"fmt"
	"os"
	"path/filepath"
	"time"
)

// A predecessor that was told to stop gets a second to let go.
const (
	lockAttempts = 20
	lockInterval = 50 * time.Millisecond
)

// lockDir takes a lock that the system drops with the file or the process, so
// none is ever stale. The replica's own lock would not do: there is no replica
// before the token is spent.
func lockDir(dir string) (*os.File, error) {
	file, err := os.OpenFile(filepath.Join(dir, "frontend.lock"), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, fmt.Errorf("%w; run as the user who owns the directory", err)
	}
	for range lockAttempts {
		if err = tryLock(file); !isLockHeld(err) {
			break
		}
		time.Sleep(lockInterval)
	}
	if err == nil {
		return file, nil
	}
	_ = file.Close()
	if isLockHeld(err) {
		return nil, fmt.Errorf("%s is in use by another frontend; stop that one first, or use another --dir", dir)
	}
	return nil, fmt.Errorf("cannot lock %s: %w; choose a --dir on a local disk", dir, err)
}
