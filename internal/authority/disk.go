package authority

import (
	"context"
	"errors"
	"sync/atomic"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/store"
)

const (
	// minFreeSpace is room for a large decision, besides the CRL that follows it.
	minFreeSpace = 1 << 20
	// sqlDiskFull is PostgreSQL's code for a full disk.
	sqlDiskFull = "53100"
)

var diskCheck = finding.Check{
	Code: "authority-disk", Level: finding.Fault,
	Fix: "make room on that disk, or mend it; the authority then goes on by itself, and a command that failed can be repeated",
}

// diskState is what failed writes have shown. A quota, a read-only mount and a
// database's disk show in no other way.
type diskState struct {
	// failure stands from a failed commit until a probe succeeds. A small change may
	// still fit into free pages of the store, so its success proves nothing.
	failure atomic.Pointer[error]
	// upkeepOwed is set while work may have been left undone for want of room.
	upkeepOwed atomic.Bool
}

// noteWrite remembers a commit that the disk refused, and adds the fix to its error.
func (a *Authority) noteWrite(err error) error {
	if !errors.Is(err, store.ErrWrite) {
		return err
	}
	var fromSQL interface{ SQLState() string }
	if a.db.Shared() != nil && (!errors.As(err, &fromSQL) || fromSQL.SQLState() != sqlDiskFull) || state.IsDamage(err) {
		return err
	}
	a.disk.failure.Store(&err)
	a.disk.upkeepOwed.Store(true)
	return errkind.WithFix(diskCheck.Fix, "%w", err)
}

// probeDisk finds out whether a store that refused a commit takes one again.
func (a *Authority) probeDisk(ctx context.Context) {
	if failure := a.disk.failure.Load(); failure != nil && a.spaceFailure() == nil && a.db.ProbeWrite(ctx) == nil {
		a.disk.failure.CompareAndSwap(failure, nil)
	}
}

func (a *Authority) spaceFailure() error {
	return durable.CheckSpace(string(a.dir), minFreeSpace+int64(len(a.Trust().CRLs.PEM)))
}

// diskFailure says why a write is likely to fail, or is nil.
func (a *Authority) diskFailure() error {
	if failure := a.disk.failure.Load(); failure != nil {
		return *failure
	}
	return a.spaceFailure()
}

// diskRecovered reports, once, that there is room again.
func (a *Authority) diskRecovered(ctx context.Context) bool {
	a.probeDisk(ctx)
	if a.diskFailure() != nil {
		a.disk.upkeepOwed.Store(true)
		return false
	}
	return a.disk.upkeepOwed.Swap(false)
}

func (a *Authority) diskFindings() []*pb.HealthFinding {
	err := a.diskFailure()
	if err == nil {
		return nil
	}
	atStake := "a revocation"
	if a.db.Shared() != nil && a.disk.failure.Load() == nil {
		atStake = "its next server certificate"
	}
	return []*pb.HealthFinding{diskCheck.Foundf(ownSubject, "it may be unable to store %s: %v", atStake, err)}
}
