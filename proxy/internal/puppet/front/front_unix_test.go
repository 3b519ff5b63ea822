//go:build unix

package front

import (
	"io"
	"log/slog"
	"net"
	"net/http"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/link/listener"
)

// An orderly close would first deliver all that the kernel holds of a reply.
func TestACutResetsAConnectionOfTheRealListener(t *testing.T) {
	port, err := listener.Listen(t.Context(), "127.0.0.1:0", "--listen")
	require.NoError(t, err)
	accepted := make(chan net.Conn, 1)
	go func() {
		_ = listener.ServeHTTP(t.Context(), port, http.NotFoundHandler(), slog.New(slog.DiscardHandler), listener.WithConnState(func(conn net.Conn, phase http.ConnState) {
			if phase == http.StateNew {
				accepted <- conn
			}
		}))
	}()
	conn, err := net.Dial("tcp", port.Addr().String())
	require.NoError(t, err)
	defer conn.Close()
	cut(<-accepted)
	_, err = io.ReadAll(conn)
	require.ErrorIs(t, err, syscall.ECONNRESET)
}
