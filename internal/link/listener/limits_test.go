package listener

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type fakeConn struct {
	net.Conn
	ip     net.IP
	closed bool
}

func (c *fakeConn) RemoteAddr() net.Addr { return &net.TCPAddr{IP: c.ip} }

func (c *fakeConn) Close() error {
	c.closed = true
	return nil
}

func from(ip string) *fakeConn { return &fakeConn{ip: net.ParseIP(ip)} }

func TestOneSourceCannotTakeEveryConnection(t *testing.T) {
	var c Connections
	var last *fakeConn
	for range maxConnectionsPerSource {
		last = from("2001:db8::1")
		require.True(t, c.Add(last))
	}
	extra := from("2001:db8::2")
	assert.False(t, c.Add(extra))
	assert.True(t, extra.closed)
	assert.True(t, c.Add(from("2001:db8:1::1")))
	c.Release(last)
	c.Release(last)
	assert.True(t, c.Add(from("2001:db8::2")))
	assert.False(t, c.Add(from("2001:db8::2")))
}

func TestAFullPortDropsUnauthenticatedClientsOnly(t *testing.T) {
	var c Connections
	var all []*fakeConn
	for i := range maxConnections {
		all = append(all, &fakeConn{ip: net.IPv4(192, 0, 2, byte(i))})
		require.True(t, c.Add(all[i]))
	}
	c.Trust(all[0])
	late := from("198.51.100.1")
	require.True(t, c.Add(late))
	assert.Equal(t, []bool{false, true, false}, []bool{all[0].closed, all[1].closed, all[2].closed})

	for _, conn := range append(all, late) {
		c.Trust(conn)
	}
	assert.False(t, c.Add(from("198.51.100.2")))
}

func TestARequestWithTooManyHeaderFieldsIsRefusedBeforeItsBody(t *testing.T) {
	server := httptest.NewServer(limitHeaders(http.NotFoundHandler()))
	defer server.Close()
	for fields, want := range map[int]string{maxHeaderFields - 2: " 404 ", maxHeaderFields + 1: " 431 "} {
		conn, err := net.Dial("tcp", server.Listener.Addr().String())
		require.NoError(t, err)
		require.NoError(t, conn.SetDeadline(time.Now().Add(time.Minute)))
		body := "{}"
		if fields > maxHeaderFields {
			body = "{"
		}
		fmt.Fprintf(conn, "POST / HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Length: 2\r\n%s\r\n%s", strings.Repeat("A: b\r\n", fields), body)
		reply, err := io.ReadAll(conn)
		require.NoError(t, errors.Join(err, conn.Close()))
		assert.Contains(t, string(reply), want)
	}
}

func TestUnfinishedHeadersShareABudget(t *testing.T) {
	port, err := Listen(t.Context(), "127.0.0.1:0", "--listen")
	require.NoError(t, err)
	go func() {
		_ = ServeHTTP(t.Context(), port, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body)
		}), slog.New(slog.DiscardHandler), func(s *http.Server) { s.ReadHeaderTimeout = 0 })
	}()
	send := func(text string) net.Conn {
		conn, err := net.Dial("tcp", port.Addr().String())
		require.NoError(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		_, _ = io.WriteString(conn, text)
		return conn
	}
	const begun, size = "POST / HTTP/1.1\r\nHost: x\r\nConnection: close\r\n", 30 << 10
	padding := strings.Repeat("a", size)
	slowHeader, slowBody := send(begun), send(fmt.Sprintf("%sContent-Length: %d\r\n\r\n%s", begun, size+2, padding))

	const fit, excess = unfinishedBudget / (size - unfinishedAllowance), 20
	var closed atomic.Int32
	for range fit + excess {
		conn := send(begun + "A: " + padding)
		go func() {
			_, _ = io.Copy(io.Discard, conn)
			closed.Add(1)
		}()
	}
	require.Eventually(t, func() bool { return closed.Load() >= excess }, time.Minute, 10*time.Millisecond)

	for _, conn := range []net.Conn{slowHeader, slowBody} {
		_, _ = io.WriteString(conn, "\r\n")
		reply, err := io.ReadAll(conn)
		require.NoError(t, err)
		assert.Contains(t, string(reply), " 200 ", "a short header and a body are outside the budget")
	}
}
