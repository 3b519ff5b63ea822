package bolt

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"

	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/state/store"
)

// lockWait covers a predecessor that is still closing the file.
const lockWait = time.Second

// fillPercent is where a page is split. Keys that come in order, as revisions and many
// hosts' names do, leave every page that full. Random keys lose little by it.
const fillPercent = 0.75

var (
	// ErrLocked means that another process has the file open.
	ErrLocked = errors.New("in use by another fleetpki process")
	// ErrDamaged means that the file is not a sound database.
	ErrDamaged = errors.New("damaged")

	bucketName   = []byte("fleetpki")
	errUnchanged = errors.New("nothing to commit")
)

type backend struct {
	db     *bbolt.DB
	latest atomic.Pointer[commit]
}

// commit is a write transaction. bbolt shows it to readers before its last sync
// has returned, when a power cut could still take it back.
type commit struct {
	id    int
	ended chan struct{}
}

// Open opens the file at path, and creates it if there is none.
func Open(path string) (store.Backend, error) {
	var db *bbolt.DB
	err := catchDamage(func() (err error) {
		db, err = bbolt.Open(path, 0o600, &bbolt.Options{Timeout: lockWait, FreelistType: bbolt.FreelistMapType})
		return err
	})
	_, fromSystem := errors.AsType[*os.PathError](err)
	_, fromKernel := errors.AsType[syscall.Errno](err)
	switch {
	case errors.Is(err, bolterrors.ErrTimeout):
		return nil, fmt.Errorf("%s is %w; stop that one first, or use another --dir", path, ErrLocked)
	case durable.IsFull(err):
		return nil, fmt.Errorf("%w; make room on that disk", err)
	case fromSystem:
		return nil, fmt.Errorf("%w; run as the user who owns the directory, and see that it can be written", err)
	case fromKernel:
		return nil, fmt.Errorf("lock and map %s: %w; keep it on a local file system", path, err)
	case errors.Is(err, ErrDamaged):
		return nil, fmt.Errorf("%s is %w", path, err)
	case err != nil:
		return nil, fmt.Errorf("%s is %w: %w", path, ErrDamaged, err)
	}
	if err := durable.SyncDir(filepath.Dir(path)); err != nil {
		return nil, errors.Join(err, db.Close())
	}
	return &backend{db: db}, nil
}

// With opens the file at path for one call of use.
func With(path string, use func(store.Backend) error) error {
	db, err := Open(path)
	if err != nil {
		return err
	}
	return errors.Join(use(db), db.Close())
}

func (b *backend) Close() error { return b.db.Close() }

func (b *backend) View(ctx context.Context, fn func(store.Reader) error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	return catchDamage(func() error {
		return b.db.View(func(tx *bbolt.Tx) error {
			// By then the commit needs no lock that this reader holds.
			if c := b.latest.Load(); c != nil && c.id == tx.ID() {
				<-c.ended
			}
			t := &transaction{bucket: tx.Bucket(bucketName)}
			err := fn(t)
			return cmp.Or(t.err, err)
		})
	})
}

func (b *backend) Update(ctx context.Context, fn func(store.Writer) error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	ended := make(chan struct{})
	defer close(ended)
	err := catchDamage(func() error {
		return b.db.Update(func(tx *bbolt.Tx) error {
			b.latest.Store(&commit{tx.ID(), ended})
			bucket, err := tx.CreateBucketIfNotExists(bucketName)
			if err != nil {
				return err
			}
			bucket.FillPercent = fillPercent
			t := &transaction{bucket: bucket}
			if err := fn(t); t.err != nil || err != nil {
				return errors.Join(t.err, err)
			}
			if !t.written {
				return errUnchanged
			}
			return nil
		})
	})
	if errors.Is(err, errUnchanged) {
		return nil
	}
	return err
}

// catchDamage turns bbolt's ways of reporting a broken file, a panic or a memory
// fault, into ErrDamaged. A panic in our own code stays one.
func catchDamage(fn func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		cause := recover()
		if cause == nil {
			return
		}
		if _, fault := cause.(interface{ Addr() uintptr }); !fault && !panickedInBolt() {
			panic(cause)
		}
		err = fmt.Errorf("%w: %v", ErrDamaged, cause)
	}()
	return fn()
}

// panickedInBolt is for a deferred function: the stack still shows where the panic began.
func panickedInBolt() bool {
	callers := make([]uintptr, 32)
	frames := runtime.CallersFrames(callers[:runtime.Callers(3, callers)])
	for {
		frame, more := frames.Next()
		if !strings.HasPrefix(frame.Function, "runtime.") || !more {
			return strings.HasPrefix(frame.Function, "go.etcd.io/bbolt")
		}
	}
}
