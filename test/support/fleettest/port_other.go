//go:build !linux

package fleettest

import (
	"context"
	"net"

	"github.com/stretchr/testify/require"
)

// ReservePort returns a loopback address that is free. Only Linux can keep it so for the test.
func ReservePort(t T) string {
	port, err := new(net.ListenConfig).Listen(context.Background(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	require.NoError(t, port.Close())
	return port.Addr().String()
}
