package offline

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/locate"
	"github.com/fleetpki/fleetpki/internal/state/postgres"
	"github.com/fleetpki/fleetpki/internal/state/store"
	"github.com/fleetpki/fleetpki/internal/state/store/bolt"
)

// MoveStore moves the embedded store of a stopped authority into an empty
// database. It returns where the old file is now, or nothing if the store had
// been moved before. A move that was cut short is finished by the next.
func MoveStore(ctx context.Context, path string, to *postgres.URL) (setAside string, err error) {
	dir := datadir.Dir(path)
	if found, err := locate.Initialized(path); !found {
		return "", cmp.Or(err, fmt.Errorf("there is no CA in %s; run this on the authority's machine, with its --dir", path))
	}
	lock, err := dir.Lock(ctx)
	if err != nil {
		return "", err
	}
	defer lock.Close()
	target := locate.Location{Dir: dir, Database: to}
	switch held, err := locate.Store(dir, nil); {
	case err != nil:
		return "", err
	case held.Database == nil:
		if err := copyVerified(ctx, target); err != nil {
			return "", err
		}
		// From here on the database is the store.
		if err := target.Remember(); err != nil {
			return "", err
		}
	case held.Database.String() != to.String():
		return "", fmt.Errorf("the store is in %s already; move that with PostgreSQL's own tools, and give the new URL to `fleetpki serve --store`", held.Database)
	case !durable.Exists(dir.Store()):
		return "", nil
	}
	if err := bolt.With(dir.Store(), func(old store.Backend) error { return old.Update(ctx, store.MarkMoved) }); err != nil {
		return "", err
	}
	return durable.SetAside(dir.Store(), dir.SetAside())
}

func copyVerified(ctx context.Context, to locate.Location) error {
	if err := checkSound(ctx, to.Dir); err != nil {
		return err
	}
	// What the database holds may be this very store, from a move that was cut short.
	occupied := to.Publish(ctx, to.Dir.Store())
	if occupied != nil && !errors.Is(occupied, postgres.ErrNotEmpty) {
		return occupied
	}
	var want, got contentsDigest
	if err := errors.Join(
		bolt.With(to.Dir.Store(), func(source store.Backend) error { return source.View(ctx, want.read) }),
		postgres.With(ctx, to.Database, func(db *postgres.DB) error { return db.View(ctx, got.read) }),
	); err != nil || got == want {
		return err
	}
	return cmp.Or(occupied, fmt.Errorf("the copy in %s differs from the store, which stays in use; move it to a new database that nothing else writes to", to.Database))
}

func checkSound(ctx context.Context, dir datadir.Dir) error {
	db, err := locate.Open(ctx, dir)
	if err != nil {
		return err
	}
	if db.Trust() == nil {
		return errors.Join(locate.ErrNoCA(dir), db.Close())
	}
	result, err := db.Verify(ctx, string(dir), nil)
	if err == nil && result.GetFault() != "" {
		err = fmt.Errorf("nothing was moved, since %s; %s", result.GetFault(), locate.FixRestore)
	}
	return errors.Join(err, db.Close())
}

// contentsDigest sums up every key and value of a store.
type contentsDigest [sha256.Size]byte

func (d *contentsDigest) read(r store.Reader) error {
	sum := sha256.New()
	for key, value := range r.Scan("", "") {
		fmt.Fprintf(sum, "%d %d %s%s", len(key), len(value), key, value)
	}
	*d = contentsDigest(sum.Sum(nil))
	return nil
}

// VerifyStopped checks the store of a directory whose authority does not run, or cannot. It needs no key.
func VerifyStopped(ctx context.Context, path string, anchor *pb.Position) (verdict *pb.VerifyResponse, err error) {
	dir := datadir.Dir(path)
	lock, err := dir.Lock(ctx)
	if err != nil {
		return nil, err
	}
	defer lock.Close()
	at, err := locate.Store(dir, nil)
	if err != nil {
		return nil, err
	}
	err = inspect(ctx, at, func(db *state.DB) (err error) {
		verdict, err = db.Verify(ctx, path, anchor)
		return err
	})
	return verdict, err
}
