package fleettest

import (
	"context"
	"net"
	"time"

	"github.com/stretchr/testify/require"
)

// AwaitClosed returns once nothing listens at the reserved address of a server that has ended. A program that
// another test is just starting holds a copy of each socket until its exec, so a port may stay open a moment longer.
func AwaitClosed(t T, address string) {
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(5 * time.Millisecond) {
		conn, err := new(net.Dialer).DialContext(context.Background(), "tcp", address)
		if err != nil {
			return
		}
		require.NoError(t, conn.Close())
		require.True(t, time.Now().Before(deadline), "%s is still open", address)
	}
}
