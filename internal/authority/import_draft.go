package authority

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"time"

	"github.com/fleetpki/fleetpki/internal/datadir"
	"github.com/fleetpki/fleetpki/internal/durable"
	"github.com/fleetpki/fleetpki/internal/state"
)

// draftBatch bounds both the memory of a bulk change and the size of its log entries.
const draftBatch = 200

// storeDraft is the next store of a locked directory, built under another name
// and then renamed, so that any number of transactions happen all or not at all.
// It starts as a copy of the store, if there is one, and so continues its log.
// Nothing is written until the first change.
type storeDraft struct {
	dir    datadir.Dir
	db     *state.DB
	queued []func(*state.Tx)
}

func (d *storeDraft) path() string { return d.dir.Store() + ".new" }

func (d *storeDraft) open(ctx context.Context) (_ *state.DB, err error) {
	if d.db != nil {
		return d.db, nil
	}
	if err := d.discard(); err != nil {
		return nil, err
	}
	if err := d.copyStore(); err != nil {
		return nil, fmt.Errorf("copy the store, which needs as much free space again: %w", err)
	}
	d.db, err = openState(ctx, d.path(), time.Now)
	return d.db, err
}

func (d *storeDraft) copyStore() error {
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
	_, err = db.Change(ctx, itself.actor(), func(tx *state.Tx) error {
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
		err = os.Rename(d.path(), d.dir.Store())
	}
	if err != nil {
		return errors.Join(err, d.discard())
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
