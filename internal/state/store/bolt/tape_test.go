package bolt

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	bbolt "go.etcd.io/bbolt"

	"github.com/fleetpki/fleetpki/internal/state/store"
	"github.com/fleetpki/fleetpki/test/support/storetest"
)

func openTaped(t *testing.T) (*store.Store, *bbolt.DB) {
	t.Helper()
	file, err := Open(filepath.Join(t.TempDir(), "db"))
	require.NoError(t, err)
	s, err := store.Open(t.Context(), file, nil)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, s.Close()) })
	return s, file.(*backend).db
}

func quoting(key string, payload []byte, from int) func(store.Writer) error {
	return func(w store.Writer) error {
		w.Put(key, payload[from:])
		store.QuoteLog(w, key, store.Append(w, payload).Revision, from)
		return nil
	}
}

func TestQuotedValuesReadTheSameAndTakeNoRoom(t *testing.T) {
	t.Parallel()
	s, db := openTaped(t)
	source := rand.NewChaCha8([32]byte{1})
	random, want, logged := rand.New(source), map[string]string{}, 0
	var payloads [][]byte
	for range 20 {
		require.NoError(t, s.Update(t.Context(), func(w store.Writer) error {
			for range 20 {
				payload, key := make([]byte, 1+random.IntN(3*chunkSize)), fmt.Sprint("k/", random.IntN(1000))
				_, _ = source.Read(payload)
				from := random.IntN(min(len(payload), 100))
				_ = quoting(key, payload, from)(w)
				want[key], logged, payloads = string(payload[from:]), logged+len(payload), append(payloads, payload)
				if random.IntN(10) == 0 {
					want[key] = "written after the quote"
					w.Put(key, []byte(want[key]))
				}
			}
			return nil
		}))
	}
	assert.Equal(t, want, storetest.Contents(t, s, "k/"))
	require.NoError(t, s.View(t.Context(), func(r store.Reader) error {
		read := 0
		for entry := range store.Entries(r, 0) {
			assert.True(t, bytes.Equal(payloads[read], entry.Payload))
			read++
		}
		assert.Equal(t, len(payloads), read)
		return nil
	}))
	require.NoError(t, db.View(func(tx *bbolt.Tx) error {
		assert.Less(t, tx.Bucket(bucketName).Stats().LeafInuse+tx.Bucket(tapeName).Stats().LeafAlloc, logged*12/10)
		return nil
	}))
}

func TestAValueThatLooksLikeAReferenceStaysAValue(t *testing.T) {
	t.Parallel()
	s, _ := openTaped(t)
	require.NoError(t, s.Update(t.Context(), quoting("k/secret", []byte("of another record"), 0)))
	lookalike := string(span{32, 5}.reference())
	require.NoError(t, s.Update(t.Context(), storetest.Put("v/1", lookalike)))
	assert.Equal(t, map[string]string{"v/1": lookalike}, storetest.Contents(t, s, "v/"))
}

func TestAMissingChunkIsDamageAndNoAbsentRecord(t *testing.T) {
	t.Parallel()
	for lost := range uint64(3) {
		s, db := openTaped(t)
		require.NoError(t, s.Update(t.Context(), quoting("k/1", make([]byte, 2*chunkSize), 0)))
		require.NoError(t, db.Update(func(tx *bbolt.Tx) error { return tx.Bucket(tapeName).Delete(chunkKey(lost * chunkSize)) }))
		require.ErrorIs(t, s.View(t.Context(), func(r store.Reader) error {
			r.Get("k/1")
			return nil
		}), ErrDamaged)
	}
}
