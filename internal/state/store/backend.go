package store

import (
	"context"
	"iter"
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
