package offline

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"time"

	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/locate"
	"github.com/fleetpki/fleetpki/internal/state/postgres"
)

// draftBatch bounds both the memory of a bulk change and the size of its log entries.
const draftBatch = 200

// storeDraft is the next store of a locked directory, built under another name
// and then renamed, so that any number of transactions happen all or not at all.
// It starts as a copy of the store, if there is one, and so continues its log.
// Nothing is written until the first change.
type storeDraft struct {
	dir datadir.Dir
	// database, if set, is an empty one that a new store is published to, and that dir then remembers.
	database *postgres.URL
	origin   *draftOrigin
	db       *state.DB
	queued   []func(*state.Tx)
}

func (d *storeDraft) path() string { return d.dir.Store() + ".new" }

func (d *storeDraft) open(ctx context.Context) (_ *state.DB, err error) {
	if d.db != nil {
		return d.db, nil
	}
	if err := d.discard(); err != nil {
		return nil, err
	}
	if err := d.copyStore(ctx); err != nil {
		return nil, err
	}
	d.db, err = locate.OpenFile(ctx, d.path(), time.Now)
	return d.db, err
}

// create makes a whole store in one step.
func (d *storeDraft) create(ctx context.Context, fill func(*state.DB) error) error {
	db, err := d.open(ctx)
	if err == nil {
		err = fill(db)
	}
	if err != nil {
		return errors.Join(err, d.discard())
	}
	return d.commit()
}

func (d *storeDraft) copyStore(ctx context.Context) error {
	if d.database != nil {
		return nil
	}
	held, err := locate.Store(d.dir, nil)
	if err != nil {
		return err
	}
	if held.Database != nil {
		return d.copyDatabase(ctx, held.Database)
	}
	if err := d.copyFile(); err != nil {
		return fmt.Errorf("copy the store, which needs as much free space again: %w", err)
	}
	return nil
}

func (d *storeDraft) copyFile() error {
	from, err := os.Open(d.dir.Store())
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	defer from.Close()
	to, err := os.OpenFile(d.path(), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	// Root may run this for a service that has a user of its own.
	owner, err := durable.OwnerOf(d.dir.Store())
	if owner != nil && os.Geteuid() == 0 {
		err = to.Chown(owner.UID, owner.GID)
	}
	if err == nil {
		_, err = io.Copy(to, from)
	}
	return errors.Join(err, to.Sync(), to.Close())
}

// queue adds a write to the next batch.
func (d *storeDraft) queue(write func(*state.Tx)) { d.queued = append(d.queued, write) }

// flush makes the queued writes one log entry.
func (d *storeDraft) flush(ctx context.Context) error {
	writes := d.queued
	if d.queued = nil; len(writes) == 0 {
		return nil
	}
	db, err := d.open(ctx)
	if err != nil {
		return err
	}
	_, err = db.Change(ctx, commit.Itself.Actor(), func(tx *state.Tx) error {
		for _, write := range writes {
			write(tx)
		}
		return nil
	})
	return err
}

// commit puts the draft in the place of the store, which must be closed.
func (d *storeDraft) commit() error {
	if d.db == nil {
		return d.discard()
	}
	err := d.db.Close()
	if d.db = nil; err == nil {
		// Like a rename, this is not given up halfway.
		err = d.install(context.Background())
	}
	return errors.Join(err, d.discard())
}

func (d *storeDraft) install(ctx context.Context) error {
	switch {
	case d.database != nil:
		at := locate.Location{Dir: d.dir, Database: d.database}
		if err := at.Publish(ctx, d.path()); err != nil {
			return err
		}
		return at.Remember()
	case d.origin != nil:
		return d.replaceOrigin(ctx)
	}
	if err := os.Rename(d.path(), d.dir.Store()); err != nil {
		return err
	}
	return durable.SyncDir(string(d.dir))
}

// discard removes this draft, or one that a killed process left.
func (d *storeDraft) discard() (err error) {
	if d.db != nil {
		err, d.db = d.db.Close(), nil
	}
	return errors.Join(err, os.RemoveAll(d.path()))
}
