package offline

import (
	"context"
	"errors"
	"fmt"

	"github.com/fleetpki/fleetpki/internal/authority/cluster"
	"github.com/fleetpki/fleetpki/internal/state/postgres"
	"github.com/fleetpki/fleetpki/internal/state/store"
	"github.com/fleetpki/fleetpki/internal/state/store/bolt"
)

// copyBatch bounds how many keys of a copy are in memory.
const copyBatch = 2000

// draftOrigin is the database that a draft was copied from, and how far that had got.
type draftOrigin struct {
	at      *postgres.URL
	commits int64
}

func (d *storeDraft) copyDatabase(ctx context.Context, at *postgres.URL) error {
	draft, err := bolt.Open(d.path())
	if err != nil {
		return err
	}
	d.origin = &draftOrigin{at: at}
	return errors.Join(postgres.With(ctx, at, func(db *postgres.DB) error {
		notes, err := db.Notes(ctx)
		if err != nil {
			return err
		}
		if cluster.AnyServing(notes) {
			return fmt.Errorf("an authority is serving %s; stop every one first", at)
		}
		if d.origin.commits, err = db.Commits(ctx); err != nil {
			return err
		}
		return db.View(ctx, func(r store.Reader) error { return copyKeys(ctx, draft, r) })
	}), draft.Close())
}

func copyKeys(ctx context.Context, to store.Backend, from store.Reader) (err error) {
	for last, copied := "", copyBatch; copied == copyBatch && err == nil; {
		copied = 0
		err = to.Update(ctx, func(w store.Writer) error {
			for key, value := range from.Scan("", last) {
				w.Put(key, value)
				if last, copied = key, copied+1; copied == copyBatch {
					break
				}
			}
			return nil
		})
	}
	return err
}

// replaceOrigin puts the closed draft in the place of what it was copied from.
func (d *storeDraft) replaceOrigin(ctx context.Context) error {
	draft, err := bolt.Open(d.path())
	if err != nil {
		return err
	}
	err = postgres.With(ctx, d.origin.at, func(db *postgres.DB) error { return db.Replace(ctx, draft, d.origin.commits) })
	if errors.Is(err, postgres.ErrChanged) {
		err = fmt.Errorf("nothing was stored, since %s %w; stop every authority, and try again", d.origin.at, err)
	}
	return errors.Join(err, draft.Close())
}
