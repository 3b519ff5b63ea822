package bolt

import (
	"bytes"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/state/store"
	"github.com/fleetpki/fleetpki/test/support/storetest"
)

func TestConformance(t *testing.T) {
	storetest.Run(t, func(t *testing.T) storetest.Database {
		path := filepath.Join(t.TempDir(), "store.db")
		return func() (store.Backend, error) { return Open(path) }
	})
}

func openNew(t *testing.T) (*backend, string) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "store.db")
	b, err := Open(path)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, b.Close()) })
	require.NoError(t, b.Update(t.Context(), storetest.Put("k", "1")))
	return b.(*backend), path
}

func readFile(t *testing.T, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	return data
}

func TestSecondOpenerIsRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		first, path := openNew(t)
		_, err := Open(path)
		require.ErrorIs(t, err, ErrLocked)
		require.ErrorContains(t, err, path)
		assert.NoError(t, first.Update(t.Context(), storetest.Put("k", "2")))
	})
}

func TestMissingDirectoryIsNotDamage(t *testing.T) {
	_, err := Open(filepath.Join(t.TempDir(), "missing", "store.db"))
	require.ErrorIs(t, err, fs.ErrNotExist)
	assert.NotErrorIs(t, err, ErrDamaged)
}

func TestUpdateThatWritesNothingLeavesTheFileAlone(t *testing.T) {
	b, path := openNew(t)
	before := readFile(t, path)
	require.NoError(t, b.Update(t.Context(), storetest.Put()))
	assert.True(t, bytes.Equal(before, readFile(t, path)))
}

func TestReaderWaitsForTheLastSync(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, _ := openNew(t)
		// Put the commit back to where it is visible and its sync has not returned.
		syncing := &commit{b.latest.Load().id, make(chan struct{})}
		b.latest.Store(syncing)

		read := make(chan error, 1)
		go func() { read <- b.View(t.Context(), func(store.Reader) error { return nil }) }()
		synctest.Wait()
		assert.Empty(t, read)
		close(syncing.ended)
		assert.NoError(t, <-read)
	})
}

func TestDamagedFile(t *testing.T) {
	b, path := openNew(t)
	for i := range 3 {
		require.NoError(t, b.Update(t.Context(), storetest.Put(fmt.Sprint(i), strings.Repeat("record ", 20000))))
	}
	require.NoError(t, b.Close())
	sound, page := readFile(t, path), os.Getpagesize()
	lostRecords := bytes.Clone(sound)
	for at := 2 * page; at < len(sound); at += page {
		if bytes.Contains(sound[at:at+page], []byte("record ")) {
			clear(lostRecords[at : at+page])
		}
	}

	for name, damaged := range map[string][]byte{
		"some other file":      bytes.Repeat([]byte("text\n"), page),
		"cut inside the head":  sound[:100],
		"copy cut short":       sound[:3*page],
		"all but the head out": append(bytes.Clone(sound[:2*page]), make([]byte, len(sound)-2*page)...),
		"records zeroed":       lostRecords,
	} {
		t.Run(name, func(t *testing.T) {
			path := filepath.Join(t.TempDir(), "store.db")
			require.NoError(t, os.WriteFile(path, damaged, 0o600))
			b, err := Open(path)
			if err == nil {
				require.ErrorIs(t, b.Update(t.Context(), storetest.Put("1", "new")), ErrDamaged)
				err = b.View(t.Context(), func(r store.Reader) error { return fmt.Errorf("read %d bytes", len(r.Get("1"))) })
				require.NoError(t, b.Close())
			}
			require.ErrorIs(t, err, ErrDamaged)
			assert.True(t, bytes.Equal(damaged, readFile(t, path)), "the file was changed")
		})
	}
}

func TestOurOwnPanicIsNotCalledDamage(t *testing.T) {
	b, _ := openNew(t)
	assert.PanicsWithValue(t, "bug", func() {
		_ = b.Update(t.Context(), func(w store.Writer) error {
			w.Delete("k")
			panic("bug")
		})
	})
	assert.Equal(t, map[string]string{"k": "1"}, storetest.Contents(t, b, ""))
}

func TestLargeValueIsNotWrittenAgainWithItsNeighbours(t *testing.T) {
	b, _ := openNew(t)
	large := strings.Repeat("x", 1<<20)
	require.NoError(t, b.Update(t.Context(), storetest.Put("l", large, "m", "1")))
	before := b.db.Stats()
	require.NoError(t, b.Update(t.Context(), storetest.Put("k", "2", "m", "2")))
	after := b.db.Stats()
	assert.Less(t, after.TxStats.GetPageAlloc()-before.TxStats.GetPageAlloc(), int64(len(large)))
}
