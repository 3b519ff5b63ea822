package durable

import (
	"errors"
	"fmt"
	"math"
	"os"
	"syscall"
)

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
