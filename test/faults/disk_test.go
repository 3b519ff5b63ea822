//go:build faults && linux

package faults

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/fleetpki/fleetpki/internal/link/datadir"
)

// smallDisk returns a tmpfs that lives in a mount namespace of its own, and so
// goes away with the test. The path leads through the process that holds it.
func smallDisk(t *testing.T) (string, error) {
	t.Helper()
	dir := t.TempDir()
	holder := command(t.Context(), "sh", "-c", `PATH=/usr/bin:/bin; mount -t tmpfs -o size="$1"m tmpfs "$0" && echo && exec sleep infinity`, dir, fmt.Sprint(times(32, 128)))
	holder.SysProcAttr.Unshareflags = syscall.CLONE_NEWNS
	mounted, err := holder.StdoutPipe()
	require.NoError(t, err)
	if err = holder.Start(); err == nil {
		t.Cleanup(func() { _ = holder.Wait() })
		_, err = bufio.NewReader(mounted).ReadByte()
	}
	if err != nil {
		return "", fmt.Errorf("cannot mount a tmpfs in a namespace (%w); the file size limit stands in for it", err)
	}
	return filepath.Join("/proc", fmt.Sprint(holder.Process.Pid), "root", dir), nil
}

// fillDisk takes all the room that is left on a small disk.
func fillDisk(t *testing.T, disk string) (free func()) {
	t.Helper()
	ballast, err := os.Create(filepath.Join(disk, "ballast"))
	require.NoError(t, err)
	defer ballast.Close()
	for block := make([]byte, 1<<20); err == nil; {
		_, err = ballast.Write(block)
	}
	require.ErrorIs(t, err, syscall.ENOSPC)
	return func() { require.NoError(t, os.Remove(ballast.Name())) }
}

// limitFiles has every write of s beyond an offset fail, until lift is called.
func (s *server) limitFiles(offset uint64) (lift func()) {
	s.t.Helper()
	var old unix.Rlimit
	require.NoError(s.t, unix.Prlimit(s.cmd.Process.Pid, unix.RLIMIT_FSIZE, nil, &old))
	require.NoError(s.t, unix.Prlimit(s.cmd.Process.Pid, unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: offset, Max: old.Max}, nil))
	return func() {
		if !s.hasEnded() {
			require.NoError(s.t, unix.Prlimit(s.cmd.Process.Pid, unix.RLIMIT_FSIZE, &old, nil))
		}
	}
}

func TestAFullDisk(t *testing.T) {
	t.Parallel()
	t.Run("tmpfs", func(t *testing.T) {
		disk, err := smallDisk(t)
		if err != nil {
			t.Skip(err)
		}
		survivesAFullDisk(startFleet(t, disk), func() func() { return fillDisk(t, disk) })
	})
	t.Run("file size limit", func(t *testing.T) {
		f := startFleet(t, t.TempDir())
		survivesAFullDisk(f, func() func() {
			info, err := os.Stat(datadir.Dir(f.authority.dir).Store())
			require.NoError(t, err)
			return f.authority.limitFiles(uint64(info.Size()))
		})
	})
}

func survivesAFullDisk(f *fleet, fill func() (free func())) {
	f.addFrontend(f.authority.grpc)
	known := f.host()
	stopLoad := f.startLoad()
	rounds := times(1, 3)
	for range rounds {
		f.awaitMore(3, everyChange...)
		free := fill()
		f.awaitFailures(50)
		for _, s := range []*server{f.authority.server, f.frontends[0].server} {
			_, crlErr := f.get(s, crlPath)
			_, certErr := f.servedSerial(s, known)
			require.NoError(f.t, errors.Join(crlErr, certErr), "reads go on")
		}
		require.Equal(f.t, signed, f.list()[known].State)
		free()
	}
	f.awaitMore(3, everyChange...)
	stopLoad()
	f.awaitEqualFrontends()
	require.Empty(f.t, f.breaches())

	// What was acknowledged must be on the disk, and not only in memory.
	f.authority.kill()
	f.authority.start()
	f.verify()
	f.t.Logf("the disk was full %d times", rounds)
}
