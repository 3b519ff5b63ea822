package store

import "context"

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
