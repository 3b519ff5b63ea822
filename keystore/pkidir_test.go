package keystore_test

import (
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/keystore"
)

var allStates = []keystore.State{keystore.Pending, keystore.Accepted, keystore.Rejected, keystore.Denied}

func newPKIDir(t *testing.T) *keystore.PKIDir {
	t.Helper()
	dir, err := keystore.OpenPKIDir(t.TempDir())
	require.NoError(t, err)
	require.NoError(t, dir.Prepare())
	return dir
}

func ids(t *testing.T, dir *keystore.PKIDir, state keystore.State) []string {
	t.Helper()
	var all []string
	for id, err := range dir.IDs(state) {
		require.NoError(t, err)
		all = append(all, id)
	}
	return all
}

func TestReadsWhatARealMasterWrote(t *testing.T) {
	type entry struct {
		ID       string         `json:"id"`
		State    keystore.State `json:"state"`
		Identity string         `json:"spki_der_sha256"`
	}
	want := loadJSON[struct {
		Entries []entry `json:"entries"`
	}](t, "pki-master/expected.json").Entries

	dir, err := keystore.OpenPKIDir("testdata/pki-master/pki")
	require.NoError(t, err)
	var got []entry
	for _, state := range allStates {
		for _, id := range ids(t, dir, state) {
			text, err := dir.Read(state, id)
			require.NoError(t, err)
			found := entry{ID: id, State: state}
			if key, err := keystore.ParseKey(text); err == nil {
				found.Identity = key.Identity
			}
			got = append(got, found)
		}
	}
	require.NotEmpty(t, want)
	require.ElementsMatch(t, want, got)
}

func TestOpenPKIDirCreatesNothing(t *testing.T) {
	path := t.TempDir()
	_, err := keystore.OpenPKIDir(filepath.Join(path, "typo"))
	require.ErrorIs(t, err, fs.ErrNotExist)
	_, err = keystore.OpenPKIDir("testdata/keys/spki.pub")
	require.ErrorContains(t, err, "not a directory")

	dir, err := keystore.OpenPKIDir(path)
	require.NoError(t, err)
	require.Empty(t, ids(t, dir, keystore.Accepted))
	require.NoError(t, dir.Sync())
	entries, err := os.ReadDir(path)
	require.NoError(t, err)
	require.Empty(t, entries)
}

func TestWriteThenRemove(t *testing.T) {
	dir, id := newPKIDir(t), strings.Repeat("n", 255)
	text := fixture(t, "keys/spki-crlf.pub")
	for _, want := range []bool{true, false} {
		changed, err := dir.Write(keystore.Accepted, id, text)
		require.NoError(t, err)
		require.Equal(t, want, changed)
	}
	got, err := dir.Read(keystore.Accepted, id)
	require.NoError(t, err)
	require.Equal(t, keystore.FileText(text), got)
	require.Equal(t, []string{id}, ids(t, dir, keystore.Accepted))

	for range 2 {
		require.NoError(t, dir.Remove(keystore.Accepted, id))
	}
	_, err = dir.Read(keystore.Accepted, id)
	require.ErrorIs(t, err, fs.ErrNotExist)

	_, err = dir.Write(keystore.Pending, id, text)
	require.ErrorContains(t, err, "only Salt writes")
}

func TestRemovingWhileListingMissesNothing(t *testing.T) {
	dir := newPKIDir(t)
	for i := range 600 {
		require.NoError(t, os.WriteFile(filepath.Join(dir.Dir(keystore.Pending), strconv.Itoa(i)), nil, 0o600))
	}
	removed := 0
	for id, err := range dir.IDs(keystore.Pending) {
		require.NoError(t, err)
		require.NoError(t, dir.Remove(keystore.Pending, id))
		removed++
	}
	require.Equal(t, 600, removed)
}

func TestOnlyKeyFilesCanBeReached(t *testing.T) {
	dir := newPKIDir(t)
	for _, id := range []string{"", ".", "..", "../master.pem", "a/b", "/", ".key_cache"} {
		_, readErr := dir.Read(keystore.Accepted, id)
		_, writeErr := dir.Write(keystore.Accepted, id, "text")
		_, asideErr := dir.SetAside(keystore.Accepted, id)
		for _, err := range []error{readErr, writeErr, asideErr, dir.Remove(keystore.Accepted, id)} {
			require.ErrorIs(t, err, keystore.ErrInvalidID, id)
		}
	}
	require.ErrorContains(t, dir.Remove("signed", "master.pem"), "not a state")
}

func TestAHugeFileIsRefusedAndCanBeSetAside(t *testing.T) {
	dir := newPKIDir(t)
	huge := strings.Repeat("x", keystore.MaxKeySize+1)
	require.NoError(t, os.WriteFile(filepath.Join(dir.Dir(keystore.Accepted), "web1"), []byte(huge), 0o600))
	_, err := dir.Read(keystore.Accepted, "web1")
	require.ErrorIs(t, err, keystore.ErrInvalidKey)

	moved, err := dir.SetAside(keystore.Accepted, "web1")
	require.NoError(t, err)
	kept, err := os.ReadFile(moved)
	require.NoError(t, err)
	require.Equal(t, huge, string(kept))
	for _, state := range allStates {
		require.Empty(t, ids(t, dir, state))
	}
}
