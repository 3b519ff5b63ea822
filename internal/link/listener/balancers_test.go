package listener

import (
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/pires/go-proxyproto"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	plainRequest = "POST / HTTP/1.0\r\nContent-Length: 0\r\n\r\n"
	proxyLine    = "PROXY TCP4 192.0.2.7 192.0.2.1 4000 8140\r\n"
)

func balancedPort(t *testing.T, network string) net.Listener {
	port, err := Listen(t.Context(), "127.0.0.1:0", "--listen")
	require.NoError(t, err)
	port = Balancers{netip.MustParsePrefix(network)}.Believe(port, slog.New(slog.DiscardHandler))
	t.Cleanup(func() { _ = port.Close() })
	return port
}

// echoSources answers each request with where it comes from.
func echoSources(t *testing.T, network string) net.Listener {
	port := balancedPort(t, network)
	go func() {
		_ = ServeHTTP(t.Context(), port, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			host, _, _ := net.SplitHostPort(r.RemoteAddr)
			_, _ = io.WriteString(w, host)
		}), slog.New(slog.DiscardHandler))
	}()
	return port
}

func send(t *testing.T, port net.Listener, text string) net.Conn {
	conn, err := net.Dial("tcp", port.Addr().String())
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	require.NoError(t, conn.SetDeadline(time.Now().Add(time.Minute)))
	_, err = io.WriteString(conn, text)
	require.NoError(t, err)
	return conn
}

func bodyOf(conn net.Conn) string {
	reply, _ := io.ReadAll(conn)
	_, body, _ := strings.Cut(string(reply), "\r\n\r\n")
	return body
}

func binaryHeader(t *testing.T, command proxyproto.ProtocolVersionAndCommand, client net.Addr) string {
	header := proxyproto.HeaderProxyFromAddrs(2, client, client)
	header.Command = command
	text, err := header.Format()
	require.NoError(t, err)
	return string(text)
}

func TestOnlyAListedBalancerIsBelieved(t *testing.T) {
	t.Parallel()
	const unknown, refused = "behind-127.0.0.1", "400 Bad Request"
	listed, unlisted := echoSources(t, "127.0.0.1/32"), echoSources(t, "192.0.2.0/24")
	client := &net.TCPAddr{IP: net.ParseIP("2001:db8::7"), Port: 4000}
	for header, want := range map[string]string{
		proxyLine: "192.0.2.7",
		"PROXY TCP6 ::ffff:192.0.2.7 ::1 4000 8140\r\n":                            "192.0.2.7",
		binaryHeader(t, proxyproto.PROXY, client):                                  "2001:db8::7",
		binaryHeader(t, proxyproto.LOCAL, client):                                  unknown,
		binaryHeader(t, proxyproto.PROXY, &net.UnixAddr{Net: "unix", Name: "::1"}): unknown,
		"PROXY UNKNOWN\r\n":                              unknown,
		"PROXY TCP4 127.0.0.1 127.0.0.1 4000 8140\r\n":   unknown,
		"PROXY TCP4 192.0.2.777 127.0.0.1 4000 8140\r\n": "",
		"PROXY " + strings.Repeat("7", 500):              "",
		// The second is the client's own.
		proxyLine + proxyLine: refused,
	} {
		assert.Equal(t, want, bodyOf(send(t, listed, header+plainRequest)), "%q", header)
	}
	assert.Equal(t, unknown, bodyOf(send(t, listed, plainRequest)))
	assert.Equal(t, "127.0.0.1", bodyOf(send(t, unlisted, plainRequest)))
	for _, header := range []string{proxyLine, binaryHeader(t, proxyproto.PROXY, client)} {
		assert.Equal(t, refused, bodyOf(send(t, unlisted, header+plainRequest)), "%q", header)
	}
}

func TestASlowHeaderHoldsUpNoOtherConnection(t *testing.T) {
	t.Parallel()
	port := echoSources(t, "127.0.0.0/8")
	silent, slow := send(t, port, ""), send(t, port, proxyLine[:15])
	assert.Equal(t, "192.0.2.7", bodyOf(send(t, port, proxyLine+plainRequest)))

	// Had the port waited for these, it would have closed them by now.
	for conn, rest := range map[net.Conn]string{silent: proxyLine, slow: proxyLine[15:]} {
		_, err := io.WriteString(conn, rest+plainRequest)
		require.NoError(t, err)
		assert.Equal(t, "192.0.2.7", bodyOf(conn))
	}
}

func TestConnectionsCountAgainstTheClientAndNotItsBalancer(t *testing.T) {
	t.Parallel()
	port := balancedPort(t, "127.0.0.1/32")
	var open Connections
	for range maxConnectionsPerSource {
		require.True(t, open.Add(from("192.0.2.7")))
		require.True(t, open.Add(from("127.0.0.1")))
	}
	for header, room := range map[string]bool{proxyLine: false, strings.Replace(proxyLine, ".7", ".8", 1): true} {
		send(t, port, header)
		conn, err := port.Accept()
		require.NoError(t, err)
		if assert.Equal(t, room, open.Add(conn), header) && room {
			require.NoError(t, (&meteredConn{Conn: conn}).SetLinger(0), "a revoked client can still be cut off")
			require.NoError(t, conn.Close())
		}
	}
}
