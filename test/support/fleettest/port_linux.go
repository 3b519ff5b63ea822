package fleettest

import (
	"fmt"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// ReservePort returns a loopback address that refuses connections until a server listens there, and again
// after it has stopped. A port that was merely closed would meanwhile be given to any test that asks for a free one.
//
// It binds a socket that never listens. With SO_REUSEADDR, which Go's listeners set too, Linux lets
// a server take such a port by its number, but does not hand it out unasked.
func ReservePort(t T) string {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	t.Cleanup(func() { _ = unix.Close(socket) })
	require.NoError(t, unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1))
	require.NoError(t, unix.Bind(socket, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}))
	bound, err := unix.Getsockname(socket)
	require.NoError(t, err)
	address, ok := bound.(*unix.SockaddrInet4)
	require.True(t, ok)
	return fmt.Sprint("127.0.0.1:", address.Port)
}
