package store_test

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/state/store"
	"github.com/fleetpki/fleetpki/internal/state/store/bolt"
	"github.com/fleetpki/fleetpki/test/support/storetest"
)

// disk counts commits, and can fail them before or after they are stored.
type disk struct {
	store.Backend
	commits       int
	before, after error
}

func (d *disk) Update(ctx context.Context, fn func(store.Writer) error) error {
	d.commits++
	err := d.Backend.Update(ctx, func(w store.Writer) error { return errors.Join(fn(w), d.before) })
	return errors.Join(err, d.after)
}

func open(t *testing.T) (*store.Store, *disk) {
	t.Helper()
	backend, err := bolt.Open(filepath.Join(t.TempDir(), "store.db"))
	require.NoError(t, err)
	d := &disk{Backend: backend}
	s, err := store.Open(t.Context(), d, nil)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, s.Close()) })
	d.commits = 0
	return s, d
}

// together queues the updates, in order, while the first is held up.
func together(t *testing.T, s *store.Store, updates ...func(store.Writer) error) []error {
	t.Helper()
	errs, queued := make([]error, len(updates)), make(chan struct{})
	var callers sync.WaitGroup
	for i, update := range updates {
		callers.Go(func() {
			errs[i] = s.Update(t.Context(), func(w store.Writer) error {
				<-queued
				return update(w)
			})
		})
		synctest.Wait()
	}
	close(queued)
	callers.Wait()
	return errs
}

func TestQueuedUpdatesShareACommit(t *testing.T) {
	for updates, commits := range map[int]int{1: 1, 20: 1, 300: 2} {
		synctest.Test(t, func(t *testing.T) {
			s, d := open(t)
			errs := together(t, s, slices.Repeat([]func(store.Writer) error{func(w store.Writer) error {
				store.Append(w, []byte("change"))
				return nil
			}}, updates)...)
			require.NoError(t, errors.Join(errs...))
			assert.Equal(t, commits, d.commits)
			assert.Len(t, storetest.Contents(t, s, "log/"), updates)
		})
	}
}

func TestFailedUpdateSparesItsGroup(t *testing.T) {
	for name, fail := range map[string]func(store.Writer) error{
		"refused":      func(store.Writer) error { return errors.New("refused") },
		"key too long": storetest.Put(strings.Repeat("k", 1<<16), "1"),
		"empty key":    storetest.Put("", "1"),
		"empty value":  storetest.Put("k/empty", ""),
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s, d := open(t)
				errs := together(t, s, storetest.Put("k/a", "1", "k/b", "1"),
					func(w store.Writer) error {
						w.Put("k/a", []byte("2"))
						w.Put("k/a", []byte("3"))
						w.Delete("k/b")
						w.Put("k/new", []byte("2"))
						return fail(w)
					},
					func(w store.Writer) error { return storetest.Put("k/seen", string(w.Get("k/a")))(w) })
				require.NoError(t, errors.Join(errs[0], errs[2]))
				require.Error(t, errs[1])
				assert.Equal(t, 1, d.commits)
				assert.Equal(t, map[string]string{"k/a": "1", "k/b": "1", "k/seen": "1"}, storetest.Contents(t, s, "k/"))
			})
		})
	}
}

func TestFailedCommitAcknowledgesNothing(t *testing.T) {
	for _, stored := range []bool{false, true} {
		t.Run(fmt.Sprint("stored=", stored), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s, d := open(t)
				want := map[string]string{"k/later": "1"}
				if stored {
					d.after, want["k/a"], want["k/b"] = syscall.ENOSPC, "1", "1"
				} else {
					d.before = syscall.ENOSPC
				}
				taken := errors.New("k/a is taken")
				for _, err := range together(t, s, storetest.Put("k/a", "1"), func(store.Writer) error { return taken }, storetest.Put("k/b", "1")) {
					require.ErrorIs(t, err, syscall.ENOSPC)
					require.NotErrorIs(t, err, taken)
				}

				d.before, d.after = nil, nil
				require.NoError(t, s.Update(t.Context(), storetest.Put("k/later", "1")))
				assert.Equal(t, want, storetest.Contents(t, s, "k/"))
			})
		})
	}
}

func TestCloseWaitsForTheCommitUnderWay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, _ := open(t)
		closed := make(chan error, 1)
		require.NoError(t, s.Update(t.Context(), func(w store.Writer) error {
			go func() { closed <- s.Close() }()
			synctest.Wait()
			assert.Empty(t, closed)
			return storetest.Put("k", "1")(w)
		}))
		assert.NoError(t, <-closed)
	})
}
