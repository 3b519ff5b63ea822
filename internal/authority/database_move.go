package authority

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"time"

	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/state/postgres"
	"github.com/fleetpki/fleetpki/internal/state/store"
	"github.com/fleetpki/fleetpki/internal/state/store/bolt"
)

// MoveStore moves the embedded store of a stopped authority into an empty
// database. It returns where the old file is now, or nothing if the store had
// been moved before. A move that was cut short is finished by the next.
func MoveStore(ctx context.Context, path string, to *postgres.Location) (setAside string, err error) {
	dir := datadir.Dir(path)
	if found, err := Initialized(path); !found {
		return "", cmp.Or(err, fmt.Errorf("there is no CA in %s; run this on the authority's machine, with its --dir", path))
	}
	lock, err := dir.Lock(ctx)
	if err != nil {
		return "", err
	}
	defer lock.Close()
	switch held, err := rememberedDatabase(dir); {
	case err != nil:
		return "", err
	case held == nil:
		if err := copyVerified(ctx, dir, to); err != nil {
			return "", err
		}
		// From here on the database is the store.
		if err := rememberDatabase(dir, to); err != nil {
			return "", err
		}
	case held.String() != to.String():
		return "", fmt.Errorf("the store is in %s already; move that with PostgreSQL's own tools, and give the new URL to `fleetpki serve --store`", held)
	case !durable.Exists(dir.Store()):
		return "", nil
	}
	old, err := bolt.Open(dir.Store())
	if err != nil {
		return "", err
	}
	if err := errors.Join(old.Update(ctx, store.MarkMoved), old.Close()); err != nil {
		return "", err
	}
	return durable.SetAside(dir.Store(), dir.SetAside())
}

func copyVerified(ctx context.Context, dir datadir.Dir, to *postgres.Location) error {
	if err := checkSound(ctx, dir); err != nil {
		return err
	}
	// What the database holds may be this very store, from a move that was cut short.
	occupied := publishStore(ctx, dir.Store(), to)
	if occupied != nil && !errors.Is(occupied, postgres.ErrNotEmpty) {
		return occupied
	}
	source, err := bolt.Open(dir.Store())
	if err != nil {
		return err
	}
	defer source.Close()
	return withDatabase(ctx, to, func(db *postgres.DB) error {
		want, sourceErr := contentsDigest(ctx, source)
		got, err := contentsDigest(ctx, db)
		if err := errors.Join(sourceErr, err); err != nil || bytes.Equal(got, want) {
			return err
		}
		return cmp.Or(occupied, fmt.Errorf("the copy in %s differs from the store, which stays in use; move it to a new database that nothing else writes to", to))
	})
}

func checkSound(ctx context.Context, dir datadir.Dir) error {
	db, err := openState(ctx, dir.Store(), time.Now)
	if err != nil {
		return err
	}
	if db.Trust() == nil {
		return errors.Join(errNoCA(dir.Store()), db.Close())
	}
	result, err := verify(ctx, dir, db, nil)
	if err == nil && result.GetFault() != "" {
		err = fmt.Errorf("nothing was moved, since %s; %s", result.GetFault(), fixRestore)
	}
	return errors.Join(err, db.Close())
}

func contentsDigest(ctx context.Context, db store.Backend) ([]byte, error) {
	digest := sha256.New()
	err := db.View(ctx, func(r store.Reader) error {
		for key, value := range r.Scan("", "") {
			fmt.Fprintf(digest, "%d %d %s%s", len(key), len(value), key, value)
		}
		return nil
	})
	return digest.Sum(nil), err
}
