package listener

import (
	"container/list"
	"crypto/tls"
	"net"
	"net/http"
	"sync"

	"github.com/fleetpki/fleetpki/internal/base/netaddr"
)

const (
	maxConnections          = 8192
	maxConnectionsPerSource = 2048
)

// Connections bounds the open connections of one port. A full port drops the
// oldest that has shown no certificate, so that unauthenticated clients cannot keep
// others out by holding it. The zero value is ready.
type Connections struct {
	mu        sync.Mutex
	open      map[net.Conn]*connection
	bySource  map[string]int
	anonymous list.List // of net.Conn, oldest first
}

type connection struct {
	source string
	place  *list.Element // in anonymous, or nil once it is trusted
}

// Add counts a new connection until Release, or else closes it and reports false.
func (c *Connections) Add(conn net.Conn) bool {
	host, _, _ := net.SplitHostPort(conn.RemoteAddr().String())
	dropped := c.count(conn, netaddr.Network(host))
	if dropped != nil {
		_ = dropped.Close()
	}
	return dropped != conn
}

func (c *Connections) count(conn net.Conn, source string) (dropped net.Conn) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.open == nil {
		c.open, c.bySource = map[net.Conn]*connection{}, map[string]int{}
	}
	full := len(c.open) >= maxConnections
	if c.bySource[source] >= maxConnectionsPerSource || full && c.anonymous.Len() == 0 {
		return conn
	}
	if full {
		dropped = c.anonymous.Front().Value.(net.Conn)
		c.remove(dropped)
	}
	c.open[conn] = &connection{source, c.anonymous.PushBack(conn)}
	c.bySource[source]++
	return dropped
}

// Trust notes that a connection has shown a certificate.
func (c *Connections) Trust(conn net.Conn) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if open := c.open[conn]; open != nil && open.place != nil {
		c.anonymous.Remove(open.place)
		open.place = nil
	}
}

// Release stops counting a connection, if it still is counted.
func (c *Connections) Release(conn net.Conn) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.remove(conn)
}

func (c *Connections) remove(conn net.Conn) {
	open := c.open[conn]
	if open == nil {
		return
	}
	if open.place != nil {
		c.anonymous.Remove(open.place)
	}
	delete(c.open, conn)
	if c.bySource[open.source]--; c.bySource[open.source] == 0 {
		delete(c.bySource, open.source)
	}
}

// track returns a ConnState hook that keeps the count, and then calls next, if there is one.
func (c *Connections) track(next func(net.Conn, http.ConnState)) func(net.Conn, http.ConnState) {
	return func(conn net.Conn, phase http.ConnState) {
		raw := conn
		secured, isTLS := conn.(*tls.Conn)
		if isTLS {
			raw = secured.NetConn()
		}
		if metered, ok := raw.(*meteredConn); ok {
			metered.enter(phase)
		}
		switch {
		case phase == http.StateNew:
			c.Add(raw)
		case phase == http.StateClosed, phase == http.StateHijacked:
			c.Release(raw)
		case phase == http.StateActive && isTLS && len(secured.ConnectionState().PeerCertificates) > 0:
			c.Trust(raw)
		}
		if next != nil {
			next(conn, phase)
		}
	}
}
