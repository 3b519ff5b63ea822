package offline

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/fleetpki/fleetpki/internal/authority/cluster"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/locate"
	"github.com/fleetpki/fleetpki/internal/state/postgres"
	"github.com/fleetpki/fleetpki/internal/state/store"
	"github.com/fleetpki/fleetpki/internal/state/store/bolt"
)

// copyBatch bounds how many keys of a database are in memory while it is copied.
const copyBatch = 2000

// stagingStore is the next store of a locked directory. It is built in a file of
// its own and then put in place, so that any number of transactions happen all or
// not at all. Nothing is written until the first change.
type stagingStore struct {
	locate.Location
	// continues is set if there is a store at the location. The staging store then starts as a copy of it.
	continues bool
	// commits is how far a database had got when it was copied.
	commits int64
	db      *state.DB
	// suffix, if set, keeps its file apart from that of the next store.
	suffix string
}

func (s *stagingStore) path() string { return s.Dir.Store() + cmp.Or(s.suffix, ".new") }

// inspect opens a store for a command that may promise to change nothing. The earlier
// release must go on reading such a store, so a copy of it is migrated instead.
func inspect(ctx context.Context, at locate.Location, use func(*state.DB) error) (err error) {
	copied := &stagingStore{Location: at, continues: true, suffix: ".migrated"}
	defer func() { err = errors.Join(err, copied.discard()) }()
	// Whatever keeps this from telling, opening the store reports it with its fix.
	if outdated, _ := at.Outdated(ctx); outdated {
		err = copied.open(ctx)
	} else {
		copied.db, err = at.Open(ctx, time.Now)
	}
	if err != nil {
		return err
	}
	return use(copied.db)
}

// change makes one log entry, in the authority's own name.
func (s *stagingStore) change(ctx context.Context, writes ...func(*state.Tx)) error {
	if len(writes) == 0 {
		return nil
	}
	if err := s.open(ctx); err != nil {
		return err
	}
	_, err := s.db.Change(ctx, commit.Itself.Actor(), func(tx *state.Tx) error {
		for _, write := range writes {
			write(tx)
		}
		return nil
	})
	return err
}

// open sets db, unless that has been done.
func (s *stagingStore) open(ctx context.Context) error {
	if s.db != nil {
		return nil
	}
	err := s.discard()
	switch {
	case err != nil || !s.continues:
	case s.Database != nil:
		err = s.copyDatabase(ctx)
	default:
		if err = s.copyFile(); err != nil {
			err = fmt.Errorf("copy the store, which needs as much free space again: %w", err)
		}
	}
	if err != nil {
		return err
	}
	return s.reopen(ctx)
}

func (s *stagingStore) reopen(ctx context.Context) (err error) {
	if err = s.close(); err == nil {
		s.db, err = locate.OpenFile(ctx, s.path(), time.Now)
	}
	return err
}

func (s *stagingStore) copyFile() error {
	from, err := os.Open(s.Dir.Store())
	if err != nil {
		return err
	}
	defer from.Close()
	to, err := os.OpenFile(s.path(), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	// Root may run this for a service that has a user of its own.
	owner, err := durable.OwnerOf(s.Dir.Store())
	if owner != nil && os.Geteuid() == 0 {
		err = to.Chown(owner.UID, owner.GID)
	}
	if err == nil {
		_, err = io.Copy(to, from)
	}
	return errors.Join(err, to.Sync(), to.Close())
}

// copyDatabase refuses while an authority serves the database: the directory's lock keeps out only its own.
func (s *stagingStore) copyDatabase(ctx context.Context) error {
	return s.withBoth(ctx, func(file store.Backend, db *postgres.DB) error {
		notes, err := db.Notes(ctx)
		if err != nil {
			return err
		}
		if cluster.AnyServing(notes) {
			return fmt.Errorf("an authority is serving %s; stop every one first", s.Database)
		}
		if s.commits, err = db.Commits(ctx); err != nil {
			return err
		}
		return db.View(ctx, func(r store.Reader) error { return copyKeys(ctx, file, r) })
	})
}

// withBoth opens the staging store's file, which must be closed, and the database.
func (s *stagingStore) withBoth(ctx context.Context, use func(store.Backend, *postgres.DB) error) error {
	return bolt.With(s.path(), func(file store.Backend) error {
		return postgres.With(ctx, s.Database, func(db *postgres.DB) error { return use(file, db) })
	})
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

// commit puts the staging store, if it was opened, in the place of the store, which must be closed.
func (s *stagingStore) commit() (err error) {
	if s.db != nil {
		if err = s.close(); err == nil {
			// Like a rename, this is not given up halfway.
			err = s.install(context.Background())
		}
	}
	return errors.Join(err, s.discard())
}

func (s *stagingStore) install(ctx context.Context) error {
	switch {
	case s.Database == nil:
		if err := os.Rename(s.path(), s.Dir.Store()); err != nil {
			return err
		}
		return durable.SyncDir(string(s.Dir))
	case s.continues:
		err := s.withBoth(ctx, func(file store.Backend, db *postgres.DB) error { return db.Replace(ctx, file, s.commits) })
		if errors.Is(err, postgres.ErrChanged) {
			err = fmt.Errorf("nothing was stored, since %s %w; stop every authority, and try again", s.Database, err)
		}
		return err
	}
	if err := s.Publish(ctx, s.path()); err != nil {
		return err
	}
	return s.Remember()
}

// discard removes this staging store, or one that a killed process left.
func (s *stagingStore) discard() error { return errors.Join(s.close(), os.RemoveAll(s.path())) }

func (s *stagingStore) close() (err error) {
	if s.db != nil {
		err, s.db = s.db.Close(), nil
	}
	return err
}
