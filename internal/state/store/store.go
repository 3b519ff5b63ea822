package store

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"iter"
	"runtime"
	"sync"
)

// MaxKeySize is the longest key, in bytes, that every Backend can index.
const MaxKeySize = 2048

// Backend is an ordered key-value database.
type Backend interface {
	// View runs fn on a consistent snapshot, which shows no commit that is still
	// on its way to the disk. fn must not wait for the network: an open reader
	// can stall a writer.
	View(ctx context.Context, fn func(Reader) error) error
	// Update runs fn with no other writer at work, and commits all of its writes
	// or, if it fails, none. A nil result means that they are on disk. After an
	// error from the commit itself they may or may not be. A transaction that
	// wrote nothing costs no sync.
	Update(ctx context.Context, fn func(Writer) error) error
	// Close may be called more than once.
	Close() error
}

// Reader reads inside a transaction. Values are valid until it ends, and must
// not be changed. If the database fails, reads come back empty and the
// transaction returns that failure, whatever its function returned.
type Reader interface {
	// Get returns nil for a key that is absent.
	Get(key string) []byte
	// Scan yields, in byte order, the keys that start with prefix and sort after
	// after. The loop must not write.
	Scan(prefix, after string) iter.Seq2[string, []byte]
}

// Writer reads its own writes. As with reads, a failure ends the transaction.
type Writer interface {
	Reader
	// Put keeps value, which must not be empty, until the transaction ends.
	// A key has from 1 to MaxKeySize bytes, of any value.
	Put(key string, value []byte)
	Delete(key string)
}

// Prefetcher is a Reader for which each read is a round trip.
type Prefetcher interface {
	// Prefetch reads in one trip the keys that Get is about to be asked for.
	Prefetch(keys []string)
	// Expect says how many keys the next Scan is to yield at most, so that it reads no more.
	Expect(keys int)
}

// Quoter is a Writer that can keep one copy of bytes that are both a value and a part of the log.
type Quoter interface {
	// Quote says that the value which was just put under key is also in the value under
	// logKey, from offset on. It makes no difference to what anybody reads.
	Quote(key, logKey string, offset int)
}

// Shared is a Backend that other processes write to as well.
type Shared interface {
	Backend
	// Get is a View that reads one key, at a fraction of the cost. The value must not be changed.
	Get(ctx context.Context, key string) ([]byte, error)
	// Committed returns a channel that is closed after another process's next commit.
	// It can miss one, so poll as well.
	Committed() <-chan struct{}
	// Versions returns a number for each prefix, which changes with every Put
	// under it. It reads no values, but is for prefixes with few keys.
	Versions(ctx context.Context, prefixes ...string) ([]int64, error)
	// Fault says why the database, though it answers, could confirm no write a moment ago. It does not block.
	Fault() error
	// FenceEarlierRelease makes the running processes of the release with the earlier format fail,
	// since they look at the format only when they start. It may be repeated.
	FenceEarlierRelease(ctx context.Context) error

	// PostNote replaces this process's note to the others. Notes are not durable.
	PostNote(ctx context.Context, text []byte) error
	// Notes returns the notes of the other processes.
	Notes(ctx context.Context) ([]Note, error)
	// Noted is Committed for notes.
	Noted() <-chan struct{}
}

// Note is what a process last told the others on a Shared database.
type Note struct {
	Text []byte
	// AgeSeconds is by the database's clock, on which all agree.
	AgeSeconds float64
}

const (
	// maxGroup bounds how long the first change of a group waits for the last.
	maxGroup = 256
	// probeKey holds probeSize bytes for a moment, which is more than a usual change writes.
	probeKey, probeSize = "meta/probe", 256 << 10
)

// ErrClosed is returned by an Update that came after Close.
var ErrClosed = errors.New("the store is closed")

// ErrWrite is the failure of the database itself, as opposed to that of an update's function.
var ErrWrite = errors.New("write to the store")

// Store adds a format version and group commit to a Backend. It is safe for concurrent use.
type Store struct {
	backend Backend
	queue   chan *update
	stop    func()
	closing chan struct{}
	stopped chan struct{}
}

type update struct {
	fn   func(Writer) error
	err  error
	done chan struct{}
}

// Open takes over backend, which it closes on failure. It stamps an empty database with the
// current format, migrates one in the earlier format, and refuses one in a format it does not know.
func Open(ctx context.Context, backend Backend, migrate Migration) (*Store, error) {
	s := &Store{backend: backend, queue: make(chan *update), closing: make(chan struct{}), stopped: make(chan struct{})}
	s.stop = sync.OnceFunc(func() { close(s.closing) })
	go s.commitLoop(context.WithoutCancel(ctx))
	if err := s.settleFormat(ctx, migrate); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

// View runs fn on a consistent snapshot.
func (s *Store) View(ctx context.Context, fn func(Reader) error) error {
	return s.backend.View(ctx, fn)
}

// Update runs fn once, as a transaction of its own, and returns when its writes
// are on disk. Updates that queue up during a commit share the next sync.
// Once fn has started, ctx no longer matters: the caller learns the real result.
func (s *Store) Update(ctx context.Context, fn func(Writer) error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	u := &update{fn: fn, done: make(chan struct{})}
	select {
	case s.queue <- u:
		<-u.done
		return u.err
	case <-s.closing:
		return ErrClosed
	case <-ctx.Done():
		return ctx.Err()
	}
}

// ProbeWrite finds out whether a change could be stored, and leaves the contents as they were.
func (s *Store) ProbeWrite(ctx context.Context) error {
	filler := make([]byte, probeSize)
	_, _ = rand.Read(filler) // It never fails. A database or a disk might compress zeros away.
	if err := s.Update(ctx, func(w Writer) error {
		w.Put(probeKey, filler)
		return nil
	}); err != nil {
		return err
	}
	return s.Update(context.WithoutCancel(ctx), func(w Writer) error {
		w.Delete(probeKey)
		return nil
	})
}

// Close waits for the commit under way and closes the backend.
func (s *Store) Close() error {
	s.stop()
	<-s.stopped
	return s.backend.Close()
}

func (s *Store) commitLoop(ctx context.Context) {
	defer close(s.stopped)
	for {
		select {
		case first := <-s.queue:
			// On busy processors this lets more updates join the group. On idle ones it takes no time.
			runtime.Gosched()
			s.commit(ctx, first)
		case <-s.closing:
			return
		}
	}
}

func (s *Store) commit(ctx context.Context, first *update) {
	group := []*update{first}
	err := s.backend.Update(ctx, func(w Writer) error {
		for i := 0; i < len(group); i++ {
			group[i].err = allOrNothing(w, group[i].fn)
			if len(group) < maxGroup {
				select {
				case next := <-s.queue:
					group = append(group, next)
				default:
				}
			}
		}
		return nil
	})
	for _, u := range group {
		// A refusal is void too, since it may rest on a neighbour's lost write.
		if err != nil {
			u.err = fmt.Errorf("%w: %w", ErrWrite, err)
		}
		close(u.done)
	}
}
