package fleettest

import (
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// RefuseWrites has every write fail to a file that this process holds open, until allow is called.
// It puts a read-only descriptor in the place of the file's own, which needs no root and affects no other test.
func RefuseWrites(t testing.TB, path string) (allow func()) {
	t.Helper()
	file, err := os.Stat(path)
	require.NoError(t, err)
	open, err := filepath.Glob("/proc/self/fd/*")
	require.NoError(t, err)
	for _, link := range open {
		if info, err := os.Stat(link); err != nil || !os.SameFile(info, file) {
			continue
		}
		fd, err := strconv.Atoi(filepath.Base(link))
		require.NoError(t, err)
		writable, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
		require.NoError(t, err)
		readOnly, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
		require.NoError(t, err)
		require.NoError(t, unix.Dup3(readOnly, fd, unix.O_CLOEXEC))
		require.NoError(t, unix.Close(readOnly))
		allow = sync.OnceFunc(func() {
			require.NoError(t, unix.Dup3(writable, fd, unix.O_CLOEXEC))
			require.NoError(t, unix.Close(writable))
		})
		t.Cleanup(allow)
		return allow
	}
	require.FailNow(t, "the file is not open", path)
	return nil
}
