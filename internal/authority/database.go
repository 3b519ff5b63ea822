package authority

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/postgres"
	"github.com/fleetpki/fleetpki/internal/state/store/bolt"
)

const maxStoreURL = 64 << 10

var standbyCheck = finding.Check{Code: "database-standby", Level: finding.Fault}

func (a *Authority) databaseFindings() []*pb.HealthFinding {
	if shared := a.db.Shared(); shared != nil {
		if err := shared.Fault(); err != nil {
			return []*pb.HealthFinding{standbyCheck.Found(ownSubject, err)}
		}
	}
	return nil
}

// Locate returns the database that was given for a directory, or else the one
// that it remembers. Nil stands for the embedded store.
func Locate(dir datadir.Dir, given *postgres.Location) (*postgres.Location, error) {
	if given == nil {
		return rememberedDatabase(dir)
	}
	if durable.Exists(dir.Store()) && !durable.Exists(dir.StoreURL()) {
		return nil, fmt.Errorf("%s has an embedded store; leave out --store, or first run `fleetpki store move`", string(dir))
	}
	return given, nil
}

func rememberedDatabase(dir datadir.Dir) (*postgres.Location, error) {
	if _, err := os.Lstat(dir.StoreURL()); err != nil {
		return nil, nil //nolint:nilerr,nilnil // The embedded store has no location, and opening it reports an unreadable directory.
	}
	text, err := textfile.ReadUTF8(dir.StoreURL(), maxStoreURL)
	if err != nil {
		return nil, err
	}
	at, err := postgres.Parse(string(text))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", dir.StoreURL(), err)
	}
	return at, nil
}

func rememberDatabase(dir datadir.Dir, at *postgres.Location) error {
	if at == nil {
		return nil
	}
	file := durable.File{Path: dir.StoreURL(), Data: []byte(at.String() + "\n"), Mode: 0o644}
	if current, err := file.Current(); current || err != nil {
		return err
	}
	return file.Write()
}

func withDatabase(ctx context.Context, at *postgres.Location, use func(*postgres.DB) error) error {
	db, err := postgres.Open(ctx, at)
	if err != nil {
		return err
	}
	return errors.Join(use(db), db.Close())
}

// HasCA reports whether a directory, or the database if one is given, holds a CA.
func HasCA(ctx context.Context, dir string, at *postgres.Location) (bool, error) {
	found, err := Initialized(dir)
	if found || err != nil || at == nil {
		return found, err
	}
	if err = CheckEmpty(ctx, at); errors.Is(err, postgres.ErrNotEmpty) {
		return true, nil
	}
	return false, err
}

// CheckEmpty fails if a database is given that cannot take a new store.
func CheckEmpty(ctx context.Context, at *postgres.Location) error {
	if at == nil {
		return nil
	}
	return withDatabase(ctx, at, func(db *postgres.DB) error {
		if empty, err := db.Empty(ctx); empty || err != nil {
			return err
		}
		return errOccupied(at)
	})
}

func errOccupied(at *postgres.Location) error {
	return fmt.Errorf("%s %w; name an empty database, or to serve that CA copy keys/ from one of its authorities and run `fleetpki serve --store URL`", at, postgres.ErrNotEmpty)
}

// openDatabase never starts a store: only publishStore does.
func openDatabase(ctx context.Context, at *postgres.Location, now func() time.Time) (*state.DB, error) {
	db, err := postgres.Open(ctx, at)
	if err != nil {
		return nil, err
	}
	empty, err := db.Empty(ctx)
	if empty && err == nil {
		err = fmt.Errorf("there is no CA in %s; check --store, or fill it from a backup with `fleetpki restore --store` and a new --dir", at)
	}
	if err != nil {
		return nil, errors.Join(err, db.Close())
	}
	return state.Open(ctx, db, now)
}

// publishStore copies the closed embedded store at path into an empty database,
// all or nothing. The caller then has the directory remember the database.
func publishStore(ctx context.Context, path string, at *postgres.Location) error {
	source, err := bolt.Open(path)
	if err != nil {
		return err
	}
	err = withDatabase(ctx, at, func(db *postgres.DB) error { return db.Publish(ctx, source) })
	if errors.Is(err, postgres.ErrNotEmpty) {
		err = errOccupied(at)
	}
	return errors.Join(err, source.Close())
}
