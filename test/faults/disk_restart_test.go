//go:build faults && linux

package faults

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAnAuthorityRestartsOnAFullDisk(t *testing.T) {
	t.Parallel()
	disk, err := smallDisk(t)
	if err != nil {
		t.Skip(err)
	}
	f := startFleet(t, disk)
	known := f.host()
	f.authority.kill()
	// This gives the start something to write that it can do without.
	require.NoError(t, os.Remove(filepath.Join(f.authority.dir, "listener-serials")))
	fillDisk(t, disk)

	f.authority.start()
	_, err = f.get(f.authority.server, crlPath)
	require.NoError(t, err)
	require.Equal(t, signed, f.list()[known].State)
}
