package datadir

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/gofrs/flock"
)

// lockWait covers a predecessor that is still on its way out.
const lockWait = time.Second

// Lock prepares the directory and claims it for this process, until the result
// is closed or the process ends.
func (d Dir) Lock(ctx context.Context) (io.Closer, error) {
	if err := d.Prepare(); err != nil {
		return nil, err
	}
	wait, cancel := context.WithTimeout(ctx, lockWait)
	defer cancel()
	lock := flock.New(d.file("lock"))
	_, err := lock.TryLockContext(wait, lockWait/20)
	if errors.Is(err, context.DeadlineExceeded) {
		return nil, fmt.Errorf("%s is in use by another fleetpki process that is already running; stop that one first, or use another --dir", string(d))
	}
	if err != nil {
		return nil, fmt.Errorf("cannot lock the data directory: %w; run as its owner", err)
	}
	return lock, nil
}
