package locate

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/postgres"
	"github.com/fleetpki/fleetpki/internal/state/store"
	"github.com/fleetpki/fleetpki/internal/state/store/bolt"
)

const maxURLSize = 64 << 10

// FixRestore is the way out for a store that is lost or damaged. It does not
// suggest a copy of the file, which would undo later revocations unnoticed.
const FixRestore = "move the data directory away, and make it again from a backup with `fleetpki restore`"

// Location is where the store of a data directory is, or is to be.
type Location struct {
	Dir datadir.Dir
	// Database is nil for the embedded store.
	Database *postgres.URL
}

// Store finds the store of dir: in the database that was given, if any, or else
// in the one that dir remembers, or else in dir itself.
func Store(dir datadir.Dir, given *postgres.URL) (Location, error) {
	l := Location{dir, given}
	if given != nil {
		if durable.Exists(dir.Store()) && !durable.Exists(dir.StoreURL()) {
			return Location{Dir: dir}, fmt.Errorf("%s has an embedded store; leave out --store, or first run `fleetpki store move`", string(dir))
		}
		return l, nil
	}
	if _, err := os.Lstat(dir.StoreURL()); err != nil {
		return l, nil //nolint:nilerr // Opening the embedded store reports an unreadable directory.
	}
	text, err := textfile.ReadUTF8(dir.StoreURL(), maxURLSize)
	if err != nil {
		return l, err
	}
	if l.Database, err = postgres.Parse(string(text)); err != nil {
		return l, fmt.Errorf("%s: %w", dir.StoreURL(), err)
	}
	return l, nil
}

// Initialized reports whether dir holds a CA: it has an embedded store, or remembers a database.
func Initialized(dir string) (bool, error) {
	_, err := os.Stat(datadir.Dir(dir).Store())
	if err == nil || errors.Is(err, fs.ErrNotExist) {
		return err == nil || durable.Exists(datadir.Dir(dir).StoreURL()), nil
	}
	return false, fmt.Errorf("cannot read the data directory %s: %w; run as its owner, or choose another with --dir", dir, errors.Unwrap(err))
}

// Open opens the store that dir has or remembers.
func Open(ctx context.Context, dir datadir.Dir) (*state.DB, error) {
	l, err := Store(dir, nil)
	if err != nil {
		return nil, err
	}
	return l.Open(ctx, time.Now)
}

// Open opens the store. It refuses an empty database, which only [Location.Publish] fills.
func (l Location) Open(ctx context.Context, now func() time.Time) (*state.DB, error) {
	if l.Database == nil {
		return OpenFile(ctx, l.Dir.Store(), now)
	}
	db, err := postgres.Open(ctx, l.Database)
	if err != nil {
		return nil, err
	}
	empty, err := db.Empty(ctx)
	if empty && err == nil {
		err = fmt.Errorf("there is no CA in %s; check --store, or fill it from a backup with `fleetpki restore --store` and a new --dir", l.Database)
	}
	if err != nil {
		return nil, errors.Join(err, db.Close())
	}
	return state.Open(ctx, db, now)
}

// Outdated reports whether Open would migrate the store.
func (l Location) Outdated(ctx context.Context) (outdated bool, err error) {
	look := func(backend store.Backend) (err error) {
		outdated, err = store.Outdated(ctx, backend)
		return err
	}
	if l.Database == nil {
		err = bolt.With(l.Dir.Store(), look)
	} else {
		err = postgres.With(ctx, l.Database, func(db *postgres.DB) error { return look(db) })
	}
	return outdated, err
}

// OpenFile is [state.OpenFile] for a store of an authority, whose damage takes a restore.
func OpenFile(ctx context.Context, path string, now func() time.Time) (*state.DB, error) {
	db, err := state.OpenFile(ctx, path, now)
	if state.IsDamage(err) {
		return nil, fmt.Errorf("%w; %s", err, FixRestore)
	}
	return db, err
}

// ErrNoCA is for a store of dir that opens, but has no CA chain.
func ErrNoCA(dir datadir.Dir) error { return fmt.Errorf("%s holds no CA; %s", dir.Store(), FixRestore) }

// Remember notes the database, if there is one, in the directory.
func (l Location) Remember() error {
	if l.Database == nil {
		return nil
	}
	return durable.File{Path: l.Dir.StoreURL(), Data: []byte(l.Database.String() + "\n"), Mode: 0o644}.Keep()
}

// HasCA reports whether the directory or the database holds a CA.
func (l Location) HasCA(ctx context.Context) (bool, error) {
	if found, err := Initialized(string(l.Dir)); found || err != nil {
		return found, err
	}
	err := l.CheckEmpty(ctx)
	if errors.Is(err, postgres.ErrNotEmpty) {
		return true, nil
	}
	return false, err
}

// CheckEmpty fails if there is a database, and it cannot take a new store.
func (l Location) CheckEmpty(ctx context.Context) error {
	if l.Database == nil {
		return nil
	}
	return postgres.With(ctx, l.Database, func(db *postgres.DB) error {
		if empty, err := db.Empty(ctx); empty || err != nil {
			return err
		}
		return l.errOccupied()
	})
}

// Publish copies the closed embedded store at path into the empty database, all or nothing.
func (l Location) Publish(ctx context.Context, path string) error {
	return bolt.With(path, func(source store.Backend) error {
		err := postgres.With(ctx, l.Database, func(db *postgres.DB) error { return db.Publish(ctx, source) })
		if errors.Is(err, postgres.ErrNotEmpty) {
			return l.errOccupied()
		}
		return err
	})
}

func (l Location) errOccupied() error {
	return fmt.Errorf("%s %w; name an empty database, or to serve that CA copy keys/ from one of its authorities and run `fleetpki serve --store URL`", l.Database, postgres.ErrNotEmpty)
}
