package storetest

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/state/store"
)

// testRandomHistory holds a store against a map, through refusals and restarts.
// The values are large enough for pages to split and merge.
func testRandomHistory(t *testing.T, db Database) {
	random := rand.New(rand.NewPCG(1, 2)) //nolint:gosec // The history must repeat.
	s, model := db.store(t), map[string]string{}
	for step := range 60 {
		next := maps.Clone(model)
		refuse, deletes := random.IntN(3) == 0, random.IntN(11)
		err := s.Update(t.Context(), func(w store.Writer) error {
			for i := range random.IntN(80) {
				key := fmt.Sprint("k/", random.IntN(50))
				assert.Equal(t, next[key], string(w.Get(key)))
				if random.IntN(10) < deletes {
					w.Delete(key)
					delete(next, key)
				} else {
					next[key] = strings.Repeat(fmt.Sprint(step, i), 1+random.IntN(400))
					w.Put(key, []byte(next[key]))
				}
			}
			assert.Equal(t, slices.Sorted(maps.Keys(next)), scan(w, "k/", ""))
			if refuse {
				return errRefused
			}
			return nil
		})
		if refuse {
			require.ErrorIs(t, err, errRefused)
		} else {
			require.NoError(t, err)
			model = next
		}
		if step%15 == 14 {
			require.NoError(t, s.Close())
			s = db.store(t)
		}
		require.Equal(t, model, Contents(t, s, "k/"), "step %d", step)
	}
}

func testLog(t *testing.T, db Database) {
	s := db.store(t)
	acknowledged := make([]store.Position, 60)
	var writers sync.WaitGroup
	for i := range acknowledged {
		writers.Go(func() {
			err := s.Update(t.Context(), func(w store.Writer) error {
				head := store.Append(w, fmt.Append(nil, i))
				if i%3 == 0 {
					return errRefused
				}
				acknowledged[i] = head
				return nil
			})
			assert.Equal(t, i%3 == 0, err != nil, "writer %d: %v", i, err)
		})
	}
	writers.Wait()
	require.NoError(t, s.Close())

	require.NoError(t, db.store(t).View(t.Context(), func(r store.Reader) error {
		var at store.Position
		for entry := range store.Entries(r, 0) {
			at = at.Next(entry.Payload)
			assert.Equal(t, at, entry.Position)
			assert.Equal(t, fmt.Sprint(slices.IndexFunc(acknowledged, at.Equal)), string(entry.Payload))
		}
		assert.Equal(t, uint64(40), at.Revision)
		assert.Equal(t, at, store.Head(r))
		return nil
	}))
}
