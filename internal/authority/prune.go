package authority

import (
	"context"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/admission"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/state"
)

const (
	// A pass reads every certificate's record. The pause after it is pruneRest times as long, within these bounds.
	pruneRest                    = 1000
	minPrunePause, maxPrunePause = time.Minute, time.Hour
	// pruneDoubt is how long a new or restored store is left as it is. Its first date may have
	// been wrong, and a frontend that the backup lacks may yet tell of what was lost.
	pruneDoubt = 7 * 24 * time.Hour
)

// keepPruned drops what has ended from the records, until ctx ends.
func (a *Authority) keepPruned(ctx context.Context) {
	for pause := minPrunePause; flow.Sleep(ctx, pause); {
		began := time.Now()
		if err := a.prune(ctx); err != nil && ctx.Err() == nil {
			a.log.Warn("cannot drop the certificates and tokens that have ended, and will try again", "error", err)
		}
		pause = min(max(pruneRest*time.Since(began), minPrunePause), maxPrunePause)
	}
}

// prune cannot be undone, so it waits out any doubt about the date, and about what a restore lost.
func (a *Authority) prune(ctx context.Context) error {
	// The grace counts even while renewal is off, since that may be turned on again.
	now, grace := a.now(), a.settings().RenewalGrace
	doubted, err := state.Read(ctx, a.db, func(v *state.View) bool {
		if epoch := v.Epoch(); epoch != nil && (now.Sub(epoch.GetBegan().AsTime()) < pruneDoubt || v.AwaitedHandOver() != "" || len(v.ForgottenFrontends()) > 0) {
			return true
		}
		// The stored leap may be that of another authority, which this one's clock knows nothing of.
		return now.Before(v.Leap().Until) || now.Sub(v.TimeOf(1)) < min(pruneDoubt, grace)
	})
	// This comes after the reading of the clock, so that it has seen any step before that, even one that is not stored yet.
	if err != nil || doubted || !a.clock.Steady() {
		return err
	}
	pruning := state.Pruning{
		DB: a.db, Now: now, Horizon: now.Add(-grace), MemberTTL: memberTTL,
		MayFree: func(v *state.View, name string) bool { return a.gate.CheckDeparture(v, name) == nil },
		Admits:  func(v *state.View, t *pb.Token) bool { return len(admission.StillAdmits(v, t, now)) > 0 },
		Change: func(fn func(*state.Tx) error) error {
			_, err := a.commit.Change(ctx, commit.Itself, fn)
			return err
		},
	}
	return pruning.Run(ctx)
}
