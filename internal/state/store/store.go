package store

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"iter"
	"runtime"
	"slices"
	"strconv"
	"strings"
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
	formatKey     = "meta/format"
	formatVersion = 1
	// movedFormat stands for the version in a store whose contents live on elsewhere.
	movedFormat = "moved"
	// maxGroup bounds how long the first change of a group waits for the last.
	maxGroup = 256
	// probeKey holds probeSize bytes for a moment, which is more than a usual change writes.
	probeKey, probeSize = "meta/probe", 256 << 10
)

// ErrFormat means that a database is not in the format of this release.
var ErrFormat = errors.New("the store cannot be read")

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

// Open takes over backend, which it closes on failure. It stamps an empty
// database with the current format, and refuses one in a format it does not know.
func Open(ctx context.Context, backend Backend) (*Store, error) {
	// A database that is stamped opens without the write lock, which a commit that waits for a standby may hold.
	stamped := false
	err := backend.View(ctx, func(r Reader) error {
		stamped = string(r.Get(formatKey)) == strconv.Itoa(formatVersion)
		return nil
	})
	if err == nil && !stamped {
		err = backend.Update(ctx, checkFormat)
	}
	if err != nil {
		return nil, errors.Join(err, backend.Close())
	}
	s := &Store{backend: backend, queue: make(chan *update), closing: make(chan struct{}), stopped: make(chan struct{})}
	s.stop = sync.OnceFunc(func() { close(s.closing) })
	go s.commitLoop(context.WithoutCancel(ctx))
	return s, nil
}

func checkFormat(w Writer) error {
	stored := w.Get(formatKey)
	if stored == nil {
		for range w.Scan("", "") {
			return fmt.Errorf("%w: it has data but no format version, so it is damaged or not ours; make a new data directory from a backup with `fleetpki restore`", ErrFormat)
		}
		w.Put(formatKey, []byte(strconv.Itoa(formatVersion)))
		return nil
	}
	if string(stored) == movedFormat {
		return fmt.Errorf("%w: it was moved to PostgreSQL and lacks what was revoked since; serve that database with --store", ErrFormat)
	}
	if version, err := strconv.Atoi(string(stored)); err != nil || version != formatVersion {
		return fmt.Errorf("%w: it has format %q and this fleetpki reads format %d; run the release that wrote it, or a later one", ErrFormat, stored, formatVersion)
	}
	return nil
}

// MarkMoved is an update after which Open refuses the database.
func MarkMoved(w Writer) error {
	w.Put(formatKey, []byte(movedFormat))
	return nil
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

// Buffer is a Writer that holds its writes back, and reads them over what a Reader has.
type Buffer struct {
	under  Reader
	keys   []string          // sorted
	added  []string          // not yet among keys
	values map[string][]byte // nil for a deletion
	err    error
}

// NewBuffer returns an empty buffer over a Reader.
func NewBuffer(under Reader) *Buffer { return &Buffer{under: under, values: map[string][]byte{}} }

// Err reports a write that no Backend could hold.
func (b *Buffer) Err() error { return b.err }

// Writes yields what was written, in the order of the keys. A deletion has a nil value.
func (b *Buffer) Writes() iter.Seq2[string, []byte] {
	return func(yield func(string, []byte) bool) {
		for _, key := range b.sortedKeys() {
			if !yield(key, b.values[key]) {
				return
			}
		}
	}
}

// Get implements Reader.
func (b *Buffer) Get(key string) []byte {
	if value, written := b.values[key]; written {
		return value
	}
	return b.under.Get(key)
}

// Scan implements Reader.
func (b *Buffer) Scan(prefix, after string) iter.Seq2[string, []byte] {
	return func(yield func(string, []byte) bool) {
		own := b.keysUnder(prefix, after)
		yieldOwn := func() bool {
			key := own[0]
			own = own[1:]
			return b.values[key] == nil || yield(key, b.values[key])
		}
		for key, value := range b.under.Scan(prefix, after) {
			for len(own) > 0 && own[0] <= key {
				if !yieldOwn() {
					return
				}
			}
			if _, written := b.values[key]; !written && !yield(key, value) {
				return
			}
		}
		for len(own) > 0 {
			if !yieldOwn() {
				return
			}
		}
	}
}

func (b *Buffer) keysUnder(prefix, after string) []string {
	keys := b.sortedKeys()
	start, _ := slices.BinarySearch(keys, max(prefix, after+"\x00"))
	end := start
	for end < len(keys) && strings.HasPrefix(keys[end], prefix) {
		end++
	}
	return slices.Clone(keys[start:end])
}

// sortedKeys sorts only when asked, so that a bulk write without scans moves no keys about.
func (b *Buffer) sortedKeys() []string {
	slices.Sort(b.added)
	for _, key := range b.added {
		i, _ := slices.BinarySearch(b.keys, key)
		b.keys = slices.Insert(b.keys, i, key)
	}
	b.added = b.added[:0]
	return b.keys
}

// Put implements Writer.
func (b *Buffer) Put(key string, value []byte) {
	if key == "" || len(key) > MaxKeySize || len(value) == 0 {
		b.err = fmt.Errorf("the store cannot hold a value of %d bytes under the key %.64q, of %d bytes", len(value), key, len(key))
		return
	}
	b.set(key, value)
}

// Delete implements Writer.
func (b *Buffer) Delete(key string) {
	if b.Get(key) != nil {
		b.set(key, nil)
	}
}

func (b *Buffer) set(key string, value []byte) {
	if _, written := b.values[key]; !written {
		b.added = append(b.added, key)
	}
	b.values[key] = value
}

// allOrNothing passes fn's writes on only if it succeeds, so that one failed
// update does not spoil the others in its group.
func allOrNothing(w Writer, fn func(Writer) error) error {
	buffer := NewBuffer(w)
	err := fn(buffer)
	if err = cmp.Or(buffer.err, err); err != nil {
		return err
	}
	for key, value := range buffer.Writes() {
		if value == nil {
			w.Delete(key)
		} else {
			w.Put(key, value)
		}
	}
	return nil
}
