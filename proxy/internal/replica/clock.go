package replica

import (
	"errors"
	"time"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/client"
	"github.com/fleetpki/fleetpki/internal/state"
)

const fixClock = "set the clock that is wrong, as with `timedatectl set-ntp true`; the frontend then catches up by itself or says what else it needs, so leave its --dir as it is until then"

// ClockFailure is not nil while this machine's clock, or a certificate from a wrong date, keeps the replica from
// the authority, so that its CRLs stand still. It blames this clock only if the replica's own CRL speaks
// against it too: an authority that is away for long, or whose clock is wrong, must not take
// its frontends down with it.
func (r *Replica) ClockFailure() error {
	trust, cause := r.Trust(), r.LinkFailure()
	if trust == nil || cause == nil {
		return nil
	}
	if err := r.link.lockedOut(); err != nil {
		return err
	}
	now, side := r.opts.Now(), "before"
	if errors.Is(cause, client.ErrOutOfDate) && now.Sub(trust.Dated()) > state.MaxQuiet {
		side = "long after"
	} else if !now.Before(trust.Dated()) {
		return nil
	}
	return errkind.WithFix(fixClock, "its clock says %s, which is %s the date of its newest CRL, %s, so it is not ready",
		now.UTC().Format(time.DateOnly), side, trust.Dated().UTC().Format(time.DateOnly))
}
