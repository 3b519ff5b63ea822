package commit

import (
	"context"
	"errors"
	"sync/atomic"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/store"
)

const (
	// minFreeSpace is enough for a large decision, besides the CRL that follows it.
	minFreeSpace = 1 << 20
	// sqlDiskFull is PostgreSQL's code for a full disk.
	sqlDiskFull = "53100"
)

var diskCheck = finding.Check{
	Code: "authority-disk", Level: finding.Fault,
	Fix: "make room on that disk, or mend it; the authority then goes on by itself, and a command that failed can be repeated",
}

// Disk knows whether the store can be written, from free space and from failed writes. A
// quota, a read-only mount and a database's disk show only in the latter.
type Disk struct {
	Dir datadir.Dir
	DB  *state.DB

	// failure stands from a failed commit until a probe succeeds. A small change may
	// still fit into free pages of the store, so its success proves nothing.
	failure atomic.Pointer[error]
	// workPending is set while work may have been left undone for want of space.
	workPending atomic.Bool
}

// NoteWrite remembers a commit that the disk refused, and adds the fix to its error.
func (d *Disk) NoteWrite(err error) error {
	if !errors.Is(err, store.ErrWrite) {
		return err
	}
	var fromSQL interface{ SQLState() string }
	if d.DB.Shared() != nil && (!errors.As(err, &fromSQL) || fromSQL.SQLState() != sqlDiskFull) || state.IsDamage(err) {
		return err
	}
	d.failure.Store(&err)
	d.workPending.Store(true)
	return errkind.WithFix(diskCheck.Fix, "%w", err)
}

// Probe finds out whether a store that refused a commit takes one again.
func (d *Disk) Probe(ctx context.Context) {
	if failure := d.failure.Load(); failure != nil && d.spaceFailure() == nil && d.DB.ProbeWrite(ctx) == nil {
		d.failure.CompareAndSwap(failure, nil)
	}
}

func (d *Disk) spaceFailure() error {
	return durable.CheckSpace(string(d.Dir), minFreeSpace+int64(d.DB.Trust().CRLs.Size()))
}

// Failure says why a write is likely to fail, or is nil.
func (d *Disk) Failure() error {
	if failure := d.failure.Load(); failure != nil {
		return *failure
	}
	return d.spaceFailure()
}

// Recovered reports, once, that the disk takes writes again.
func (d *Disk) Recovered(ctx context.Context) bool {
	d.Probe(ctx)
	if d.Failure() != nil {
		d.workPending.Store(true)
		return false
	}
	return d.workPending.Swap(false)
}

// Findings reports a disk that may refuse a write.
func (d *Disk) Findings() []*pb.HealthFinding {
	err := d.Failure()
	if err == nil {
		return nil
	}
	atStake := "a revocation"
	if d.DB.Shared() != nil && d.failure.Load() == nil {
		atStake = "its next server certificate"
	}
	return []*pb.HealthFinding{diskCheck.Foundf(OwnSubject, "it may be unable to store %s: %v", atStake, err)}
}
