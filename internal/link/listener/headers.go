package listener

import (
	"container/list"
	"errors"
	"fmt"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"
)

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
func (c *meteredConn) SetLinger(seconds int) error {
	if tcp, ok := c.Conn.(*net.TCPConn); ok {
		return tcp.SetLinger(seconds)
	}
	return errors.ErrUnsupported
}
