package store_test

import (
	"encoding/hex"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/state/store"
)

// Stored logs and replicas depend on this value; changing it needs a new format.
func TestChainHashIsStable(t *testing.T) {
	head := store.Position{}.Next([]byte("a")).Next([]byte("b"))
	assert.Equal(t, "2d86d28f79ce29ee0f82b3f236f38eac0d298ae4ce036dd81128eeab8837e93f", hex.EncodeToString(head.Hash))
	assert.False(t, head.Equal(store.Position{}.Next([]byte("edited")).Next([]byte("b"))))
}

func TestEntriesResumeAndStopAtAGap(t *testing.T) {
	s, _ := open(t)
	payloads := func(r store.Reader, after uint64) (all string) {
		for entry := range store.Entries(r, after) {
			all += string(entry.Payload)
		}
		return all
	}
	require.NoError(t, s.Update(t.Context(), func(w store.Writer) error {
		assert.Zero(t, store.Head(w))
		store.Append(w, []byte("a"))
		head := store.Append(w, []byte("b"))
		store.SetHead(w, head.Next([]byte("c")))
		assert.Equal(t, uint64(4), store.Append(w, []byte("d")).Revision)

		assert.Equal(t, "ab", payloads(w, 0))
		assert.Equal(t, "b", payloads(w, 1))
		assert.Equal(t, "d", payloads(w, 3))
		assert.Empty(t, payloads(w, 4))
		return nil
	}))
}
