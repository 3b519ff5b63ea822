//go:build unix

package durable_test

import (
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/base/durable"
)

func TestModesIgnoreTheUmask(t *testing.T) {
	defer syscall.Umask(syscall.Umask(0o077))
	root := t.TempDir()
	require.NoError(t, os.Chmod(root, 0o700))
	require.NoError(t, durable.MkdirAll(filepath.Join(root, "a", "b"), 0o755, nil))
	require.NoError(t, durable.WriteFile(filepath.Join(root, "a", "b", "f"), nil, 0o644))

	for name, want := range map[string]fs.FileMode{".": 0o700, "a": 0o755, "a/b": 0o755, "a/b/f": 0o644} {
		info, err := os.Stat(filepath.Join(root, name))
		require.NoError(t, err)
		require.Equal(t, want, info.Mode().Perm(), name)
	}
}

func TestAnotherOwner(t *testing.T) {
	root := t.TempDir()
	other := &durable.Owner{UID: os.Getuid() + 1, GID: os.Getgid() + 1}
	dir := filepath.Join(root, "dir")
	file := durable.File{Path: filepath.Join(root, "file"), Mode: 0o644, Owner: other}

	if os.Geteuid() != 0 {
		require.ErrorContains(t, durable.MkdirAll(dir, 0o755, other), "run as root")
		require.ErrorContains(t, file.Write(), "run as root")
		requireEntries(t, root, 0)
		return
	}

	require.NoError(t, durable.WriteFile(file.Path, nil, file.Mode))
	current, err := file.Current()
	require.NoError(t, err)
	require.False(t, current)

	require.NoError(t, durable.MkdirAll(dir, 0o755, other))
	require.NoError(t, file.Write())
	for _, path := range []string{dir, file.Path} {
		got, err := durable.OwnerOf(path)
		require.NoError(t, err)
		require.Equal(t, other, got)
	}
}

func TestALinkIsReplacedNotFollowed(t *testing.T) {
	dir := t.TempDir()
	target := filepath.Join(dir, "target")
	file := durable.File{Path: filepath.Join(dir, "link"), Data: []byte("old"), Mode: 0o644}
	require.NoError(t, durable.WriteFile(target, file.Data, file.Mode))
	require.NoError(t, os.Symlink(target, file.Path))

	current, err := file.Current()
	require.NoError(t, err)
	require.False(t, current)

	file.Data = []byte("new")
	require.NoError(t, file.Write())
	requireContent(t, target, "old")
	requireContent(t, file.Path, "new")
}
