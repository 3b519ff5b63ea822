package listener

import (
	"container/list"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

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

// maxHeaderFields is Apache's default. In memory a field costs twenty times what a short one takes to send.
const maxHeaderFields = 100

// limitHeaders hangs up at once, so that such a header is not kept while its body is waited for.
func limitHeaders(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fields := 0
		for _, values := range r.Header {
			fields += len(values)
		}
		if fields <= maxHeaderFields {
			next.ServeHTTP(w, r)
			return
		}
		_ = http.NewResponseController(w).SetReadDeadline(time.Now())
		w.Header().Set("Connection", "close")
		http.Error(w, fmt.Sprintf("a request may have %d header fields at most", maxHeaderFields), http.StatusRequestHeaderFieldsTooLarge)
	})
}

// net/http keeps what it has read of a handshake or a header until that is complete, and
// no handler sees it before then. So the connections that wait in the middle of one share a budget.
const (
	// unfinishedAllowance is what each may have sent outside the budget. A ClientHello fits.
	unfinishedAllowance = 2 << 10
	unfinishedBudget    = 2 << 20
)

// meteredListener closes the connections that have waited longest when the budget is spent.
type meteredListener struct {
	net.Listener

	mu      sync.Mutex
	spent   int64
	waiting list.List // of *meteredConn, oldest first
}

func (l *meteredListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return &meteredConn{Conn: conn, port: l}, nil
}

// charge puts a connection on the budget in place of its earlier charge, or with zero takes it off.
func (l *meteredListener) charge(c *meteredConn, size int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.release(c)
	if size > 0 {
		l.spent += size
		c.charged, c.place = size, l.waiting.PushBack(c)
	}
	for l.spent > unfinishedBudget {
		oldest := l.waiting.Front().Value.(*meteredConn)
		l.release(oldest)
		_ = oldest.Close()
	}
}

func (l *meteredListener) release(c *meteredConn) {
	if c.place != nil {
		l.spent -= c.charged
		l.waiting.Remove(c.place)
		c.place = nil
	}
}

type meteredConn struct {
	net.Conn
	port *meteredListener
	// unfinished counts what has come since the last request, and serving means that its header is complete.
	unfinished atomic.Int64
	serving    atomic.Bool

	// The port's lock guards these.
	charged int64
	place   *list.Element
}

func (c *meteredConn) Read(p []byte) (int, error) {
	if size := c.unfinished.Load() - unfinishedAllowance; size > 0 && !c.serving.Load() {
		c.port.charge(c, size)
		defer c.port.charge(c, 0)
	}
	n, err := c.Conn.Read(p)
	c.unfinished.Add(int64(n))
	return n, err
}

// enter follows the connection's phases. net/http calls it active once it has a whole header.
func (c *meteredConn) enter(phase http.ConnState) {
	c.unfinished.Store(0)
	c.serving.Store(phase != http.StateNew && phase != http.StateIdle)
}

// SetLinger is that of the TCP connection, so that a revoked client can be cut off in the middle of a reply.
func (c *meteredConn) SetLinger(seconds int) error { return setLinger(c.Conn, seconds) }

func setLinger(conn net.Conn, seconds int) error {
	if tcp, ok := conn.(interface{ SetLinger(int) error }); ok {
		return tcp.SetLinger(seconds)
	}
	return errors.ErrUnsupported
}
