// Package storetest is the conformance suite that every store.Backend must pass.
package storetest

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/state/store"
)

// Database opens one database, and the same one again after it has been closed.
type Database func() (store.Backend, error)

// Run runs the suite. Each call of newDatabase must give an empty database.
func Run(t *testing.T, newDatabase func(t *testing.T) Database) {
	t.Helper()
	for _, test := range []struct {
		name string
		run  func(*testing.T, Database)
	}{
		{"scans", testScans},
		{"values that grow and shrink", testSizes},
		{"rollback", testRollback},
		{"uncommitted writes are hidden", testIsolation},
		{"cancelled and closed", testCancelledAndClosed},
		{"format", testFormat},
		{"random history", testRandomHistory},
		{"one log from many writers", testLog},
	} {
		t.Run(test.name, func(t *testing.T) { test.run(t, newDatabase(t)) })
	}
}

var errRefused = errors.New("refused")

func (d Database) backend(t *testing.T) store.Backend {
	t.Helper()
	backend, err := d()
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, backend.Close()) })
	return backend
}

func (d Database) store(t *testing.T) *store.Store {
	t.Helper()
	s, err := store.Open(t.Context(), d.backend(t), nil)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, s.Close()) })
	return s
}

// Put returns an update that stores pairs of keys and values.
func Put(pairs ...string) func(store.Writer) error {
	return func(w store.Writer) error {
		for i := 0; i+1 < len(pairs); i += 2 {
			w.Put(pairs[i], []byte(pairs[i+1]))
		}
		return nil
	}
}

// Contents returns what a Backend or a Store holds under a prefix.
func Contents(t *testing.T, db store.Backend, prefix string) map[string]string {
	t.Helper()
	contents := map[string]string{}
	require.NoError(t, db.View(t.Context(), func(r store.Reader) error {
		for key, value := range r.Scan(prefix, "") {
			contents[key] = string(value)
		}
		return nil
	}))
	return contents
}
