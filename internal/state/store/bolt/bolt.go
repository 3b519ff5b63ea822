package bolt

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"iter"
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
			return fn(&transaction{bucket: tx.Bucket(bucketName)})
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

type transaction struct {
	bucket  *bbolt.Bucket // nil in a file that was never written
	written bool
	err     error
}

func (t *transaction) Get(key string) []byte {
	if t.bucket == nil {
		return nil
	}
	if k, v := t.bucket.Cursor().Seek([]byte(key)); k != nil && string(k) == key {
		return valueOf(t.bucket, k, v)
	}
	return nil
}

func (t *transaction) Scan(prefix, after string) iter.Seq2[string, []byte] {
	return func(yield func(string, []byte) bool) {
		if t.bucket == nil {
			return
		}
		cursor, start := t.bucket.Cursor(), []byte(prefix)
		for k, v := cursor.Seek([]byte(max(prefix, after))); k != nil && bytes.HasPrefix(k, start); k, v = cursor.Next() {
			if key := string(k); key != after && !yield(key, valueOf(t.bucket, k, v)) {
				return
			}
		}
	}
}

func (t *transaction) Put(key string, value []byte) { t.note(put(t.bucket, []byte(key), value)) }

func (t *transaction) Delete(key string) { t.note(remove(t.bucket, []byte(key))) }

func (t *transaction) note(err error) {
	t.written = true
	if t.err == nil {
		t.err = err
	}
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

// A value over maxInline bytes has a bucket to itself, under its key. bbolt keeps
// two keys or more in a leaf and writes a leaf whole, so a long CRL would else be
// written again with each change to the counter beside it.
const maxInline = 8 << 10

var largeKey = []byte("value")

// valueOf completes what a cursor found, which is nil for a bucket.
func valueOf(parent *bbolt.Bucket, key, found []byte) []byte {
	if found != nil {
		return found
	}
	if own := parent.Bucket(key); own != nil {
		return own.Get(largeKey)
	}
	return nil
}

func put(parent *bbolt.Bucket, key, value []byte) error {
	if len(value) <= maxInline {
		if err := parent.Put(key, value); !errors.Is(err, bolterrors.ErrIncompatibleValue) {
			return err
		}
		return errors.Join(parent.DeleteBucket(key), parent.Put(key, value))
	}
	if err := remove(parent, key); err != nil {
		return err
	}
	own, err := parent.CreateBucket(key)
	if err != nil {
		return err
	}
	return own.Put(largeKey, value)
}

func remove(parent *bbolt.Bucket, key []byte) error {
	if err := parent.Delete(key); !errors.Is(err, bolterrors.ErrIncompatibleValue) {
		return err
	}
	return parent.DeleteBucket(key)
}
