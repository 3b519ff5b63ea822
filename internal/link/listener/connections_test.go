package listener

import (
	"net"
	"testing"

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
