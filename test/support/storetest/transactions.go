package storetest

import (
	"context"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/state/store"
)

func scan(r store.Reader, prefix, after string) []string {
	var keys []string
	for key := range r.Scan(prefix, after) {
		keys = append(keys, key)
	}
	return keys
}

func testScans(t *testing.T, db Database) {
	backend := db.backend(t)
	require.Empty(t, Contents(t, backend, ""))
	// In byte order, which is that of no collation; % and _ are no wildcards.
	keys := []string{"h", "h/%", "h/Z", "h/_", "h/a", "h/a\x00b", "h/a.b", "h/é", "h/\xff", "h/\xff\xff", "h0", strings.Repeat("k", store.MaxKeySize)}
	for _, key := range keys {
		require.NoError(t, backend.Update(t.Context(), Put(key, "\x00"+key)))
	}
	require.NoError(t, backend.View(t.Context(), func(r store.Reader) error {
		for _, tt := range []struct {
			prefix, after string
			want          []string
		}{
			{"", "", keys},
			{"h/", "", keys[1:10]},
			{"h/", "a", keys[1:10]},
			{"h/", "h/a", keys[5:10]},
			{"h/", "h/b", keys[7:10]},
			{"h/", "i", nil},
			{"h/%", "", keys[1:2]},
			{"h/a\x00", "", keys[5:6]},
			{"h/\xff", "", keys[8:10]},
			{"z", "", nil},
		} {
			assert.Equal(t, tt.want, scan(r, tt.prefix, tt.after), "prefix %q after %q", tt.prefix, tt.after)
		}
		for key := range r.Scan("", "") {
			assert.Equal(t, "\x00"+key, string(r.Get(key)), "a read inside a scan that ends early")
			break
		}
		assert.Nil(t, r.Get("h/"))
		return nil
	}))
}

func testRollback(t *testing.T, db Database) {
	backend := db.backend(t)
	require.NoError(t, backend.Update(t.Context(), Put("a", "1", "b", "1")))
	require.ErrorIs(t, backend.Update(t.Context(), func(w store.Writer) error {
		w.Put("a", []byte("2"))
		w.Delete("b")
		w.Put("c", []byte("2"))
		return errRefused
	}), errRefused)
	assert.Equal(t, map[string]string{"a": "1", "b": "1"}, Contents(t, backend, ""))
	assert.ErrorIs(t, backend.View(t.Context(), func(store.Reader) error { return errRefused }), errRefused)
}

func testIsolation(t *testing.T, db Database) {
	backend := db.backend(t)
	require.NoError(t, backend.Update(t.Context(), Put("a", "old")))
	written, read, committed := make(chan struct{}), make(chan struct{}), make(chan error)
	go func() {
		committed <- backend.Update(t.Context(), func(w store.Writer) error {
			w.Put("a", []byte("new"))
			close(written)
			<-read
			return nil
		})
	}()
	<-written
	assert.Equal(t, "old", Contents(t, backend, "")["a"])
	close(read)
	require.NoError(t, <-committed)
	assert.Equal(t, "new", Contents(t, backend, "")["a"])
}

func testCancelledAndClosed(t *testing.T, db Database) {
	s := db.store(t)
	ctx, cancel := context.WithCancel(t.Context())
	require.NoError(t, s.Update(ctx, func(w store.Writer) error {
		cancel()
		return Put("k/begun", "1")(w)
	}), "a caller that leaves midway learns the real result")
	for range 20 {
		require.ErrorIs(t, s.Update(ctx, Put("k/late", "1")), context.Canceled)
	}
	require.ErrorIs(t, s.View(ctx, func(store.Reader) error { return nil }), context.Canceled)

	require.NoError(t, s.Close())
	require.ErrorIs(t, s.Update(t.Context(), Put("k/closed", "1")), store.ErrClosed)
	require.Error(t, s.View(t.Context(), func(store.Reader) error { return nil }))
	assert.Equal(t, map[string]string{"k/begun": "1"}, Contents(t, db.store(t), "k/"))
}

func testFormat(t *testing.T, db Database) {
	// Each step builds on what the one before left.
	for _, tt := range []struct{ key, value, refusal string }{
		{"host/web1", "x", "no format version"},
		{"meta/format", "3", "run the release that wrote it"},
		{"meta/format", "junk", `format "junk"`},
	} {
		backend := db.backend(t)
		require.NoError(t, backend.Update(t.Context(), Put(tt.key, tt.value)))
		before := Contents(t, backend, "")
		_, err := store.Open(t.Context(), backend, nil)
		require.ErrorContains(t, err, tt.refusal)

		backend = db.backend(t)
		assert.Equal(t, before, Contents(t, backend, ""))
		require.NoError(t, backend.Close())
	}
}

func testSizes(t *testing.T, db Database) {
	backend := db.backend(t)
	require.NoError(t, backend.Update(t.Context(), Put("a", "1", "c", "3")))
	for _, size := range []int{1 << 20, 100_000, 1, 100_000, 0, 1} {
		want := map[string]string{"a": "1", "b": strings.Repeat("x", size), "c": "3"}
		require.NoError(t, backend.Update(t.Context(), func(w store.Writer) error {
			if size == 0 {
				w.Delete("b")
				delete(want, "b")
			} else {
				w.Put("b", []byte(want["b"]))
			}
			assert.Len(t, w.Get("b"), size)
			return nil
		}))
		require.Equal(t, want, Contents(t, backend, ""), "%d bytes", size)
	}
}
