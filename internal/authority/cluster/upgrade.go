package cluster

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/state/locate"
	"github.com/fleetpki/fleetpki/internal/state/postgres"
	"github.com/fleetpki/fleetpki/internal/state/store"
)

// upgradeWait lets authorities be restarted one after the other, and outlasts the note of one that was killed.
const upgradeWait = 2 * time.Minute

// AwaitEarlierRelease returns once no authority serves a database that is due to be migrated. After the
// migration such an authority could change nothing, but it would keep its frontends, and send them no new CRL.
func AwaitEarlierRelease(ctx context.Context, at locate.Location, log *slog.Logger) error {
	if at.Database == nil {
		return nil
	}
	return postgres.With(ctx, at.Database, func(db *postgres.DB) error {
		for began, told := time.Now(), false; ; told = true {
			notes, err := db.Notes(ctx)
			if err != nil || !AnyServing(notes) {
				return err
			}
			if outdated, err := store.Outdated(ctx, db); err != nil || !outdated {
				return err
			}
			if time.Since(began) > upgradeWait {
				return fmt.Errorf("an authority of an earlier release still serves %s, which this release must migrate; stop every authority, and then start the upgraded ones", at.Database)
			}
			if !told {
				log.WarnContext(ctx, "the database must be migrated, so this authority waits until those of the earlier release have stopped")
			}
			if !flow.Sleep(ctx, time.Second) {
				return ctx.Err()
			}
		}
	})
}
