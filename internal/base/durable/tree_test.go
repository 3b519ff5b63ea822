package durable_test

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/base/durable"
)

func newTree(t *testing.T) (tree *durable.Tree, path string) {
	t.Helper()
	path = filepath.Join(t.TempDir(), "out")
	tree, err := durable.NewTree(path)
	require.NoError(t, err)
	return tree, path
}

func TestATreeAppearsAtCommit(t *testing.T) {
	tree, path := newTree(t)
	modified := time.Date(2020, 1, 2, 3, 4, 6, 0, time.UTC)
	tree.Put(tree.Path("key"), []byte("text"), 0o644, modified)
	require.NoDirExists(t, path)
	require.NoError(t, tree.Commit(0o700))
	require.NoError(t, tree.Close())
	requireContent(t, filepath.Join(path, "key"), "text")
	info, err := os.Stat(filepath.Join(path, "key"))
	require.NoError(t, err)
	require.Equal(t, modified, info.ModTime().UTC())
	requireEntries(t, filepath.Dir(path), 1)
}

func TestATreeWithAFailedFileLeavesNothing(t *testing.T) {
	tree, path := newTree(t)
	tree.Put(tree.Path("missing", "key"), nil, 0o644, time.Time{})
	require.ErrorContains(t, tree.Commit(0o700), "cannot write")
	require.NoError(t, tree.Close())
	requireEntries(t, filepath.Dir(path), 0)
}

func TestATreeSparesAFileThatTookItsPlace(t *testing.T) {
	tree, path := newTree(t)
	require.NoError(t, os.WriteFile(path, []byte("theirs"), 0o600))
	require.ErrorContains(t, tree.Commit(0o700), "not an empty directory")
	require.NoError(t, tree.Close())
	requireContent(t, path, "theirs")
}
