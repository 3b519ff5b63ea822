//go:build unix

package keystore_test

import (
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/keystore"
)

func TestEntriesThatAreNoFiles(t *testing.T) {
	dir := newPKIDir(t)
	pending := dir.Dir(keystore.Pending)
	target := filepath.Join(dir.Path(), "master.pub")
	require.NoError(t, os.WriteFile(target, []byte(numberedKey(t, 0).Text), 0o600))
	require.NoError(t, os.Symlink(target, filepath.Join(pending, "link")))
	require.NoError(t, syscall.Mkfifo(filepath.Join(pending, "pipe"), 0o600))
	require.NoError(t, os.Mkdir(filepath.Join(pending, `back\slash`), 0o700))

	found := ids(t, dir, keystore.Pending)
	require.Len(t, found, 3)
	for _, id := range found {
		_, err := dir.Read(keystore.Pending, id)
		require.ErrorIs(t, err, keystore.ErrInvalidKey, id)
		_, err = dir.SetAside(keystore.Pending, id)
		require.NoError(t, err)
	}
	require.Empty(t, ids(t, dir, keystore.Pending))
	require.FileExists(t, target)
}

func TestTheMasterCanReadWhatIsWritten(t *testing.T) {
	defer syscall.Umask(syscall.Umask(0o077))
	path := t.TempDir()
	if os.Geteuid() == 0 {
		require.NoError(t, os.Chown(path, 1234, 5678))
	}
	master, err := durable.OwnerOf(path)
	require.NoError(t, err)
	dir, err := keystore.OpenPKIDir(path)
	require.NoError(t, err)
	_, err = dir.Write(keystore.Accepted, "web1", numberedKey(t, 0).Text)
	require.NoError(t, err)

	for name, mode := range map[string]fs.FileMode{"minions": 0o755, "minions/web1": 0o644} {
		info, err := os.Stat(filepath.Join(path, name))
		require.NoError(t, err)
		require.Equal(t, mode, info.Mode().Perm(), name)
		owner, err := durable.OwnerOf(filepath.Join(path, name))
		require.NoError(t, err)
		require.Equal(t, master, owner, name)
	}
}
