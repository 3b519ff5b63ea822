package listener

import (
	"bufio"
	"context"
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/pires/go-proxyproto"

	"github.com/fleetpki/fleetpki/internal/base/flow"
)

const (
	proxyHeaderTimeout = 10 * time.Second
	// maxProxyLine is the length of the longest header of version 1.
	maxProxyLine = 107
)

// Balancers are the networks whose connections may begin with a header of the PROXY protocol.
type Balancers []netip.Prefix

// Believe returns a port on which a balancer's connections come from the address in their
// header. Those of anyone else are not looked at, so a header fails there as any noise does.
//
// The library's own listener reads the header when it is first asked for the address, which
// the limits do in the loop that accepts: one slow header would hold up the whole port.
func (b Balancers) Believe(port net.Listener, logger *slog.Logger) net.Listener {
	if len(b) == 0 {
		return port
	}
	open, cancel := context.WithCancel(context.Background())
	return &balancedListener{Listener: port, balancers: b, logger: logger, open: open, cancel: cancel, ready: make(chan accepted)}
}

type balancedListener struct {
	net.Listener
	balancers Balancers
	logger    *slog.Logger
	quota     flow.LogQuota

	open   context.Context
	cancel context.CancelFunc
	start  sync.Once
	ready  chan accepted
	// unread are the connections whose header has yet to come.
	unread Connections
}

type accepted struct {
	conn net.Conn
	err  error
}

func (l *balancedListener) Accept() (net.Conn, error) {
	l.start.Do(func() { go l.acceptAll() })
	select {
	case next := <-l.ready:
		return next.conn, next.err
	case <-l.open.Done():
		return nil, net.ErrClosed
	}
}

func (l *balancedListener) Close() error {
	l.cancel()
	return l.Listener.Close()
}

func (l *balancedListener) acceptAll() {
	for l.open.Err() == nil {
		conn, err := l.Listener.Accept()
		if err != nil || !slices.ContainsFunc(l.balancers, func(n netip.Prefix) bool { return n.Contains(ipOf(conn.RemoteAddr())) }) {
			l.pass(accepted{conn, err})
			continue
		}
		// Each counts as a source of its own, so that the oldest gives way and a balancer is never turned away.
		if oldest := l.unread.count(conn, conn.RemoteAddr().String()); oldest != nil {
			_ = oldest.Close()
		}
		go l.await(conn)
	}
}

func (l *balancedListener) await(conn net.Conn) {
	defer l.unread.Release(conn)
	defer context.AfterFunc(l.open, func() { _ = conn.Close() })()
	relayed, err := readProxyHeader(conn)
	if err == nil {
		l.pass(accepted{conn: relayed})
		return
	}
	// A health check may reset its connection, which is nobody's mistake.
	if _, broken := errors.AsType[*net.OpError](err); !broken {
		l.quota.Spend(l.logger).Warn("closed a balancer's connection, whose PROXY header is malformed", "balancer", conn.RemoteAddr().String(), "cause", err,
			"fix", "have it send version 1 or 2 of the PROXY protocol, or take it out of --proxy-protocol-from")
	}
	_ = conn.Close()
}

func (l *balancedListener) pass(next accepted) {
	select {
	case l.ready <- next:
	case <-l.open.Done():
		if next.conn != nil {
			_ = next.conn.Close()
		}
	}
}

func readProxyHeader(conn net.Conn) (net.Conn, error) {
	if err := conn.SetReadDeadline(time.Now().Add(proxyHeaderTimeout)); err != nil {
		return nil, err
	}
	relayed := &relayedConn{Conn: conn, reader: bufio.NewReaderSize(conn, 2*maxProxyLine), client: behind{conn.RemoteAddr()}}
	// The library refuses a line that comes in pieces.
	for n := 1; n <= maxProxyLine; n++ {
		line, err := relayed.reader.Peek(n)
		if _, broken := errors.AsType[*net.OpError](err); broken {
			return nil, err
		}
		if err != nil || line[0] != proxyproto.SIGV1[0] || line[n-1] == '\n' {
			break
		}
	}
	header, err := proxyproto.Read(relayed.reader)
	switch {
	case errors.Is(err, proxyproto.ErrNoProxyProtocol):
	case err != nil:
		return nil, err
	case header.Command.IsProxy():
		// In a health check of version 1, a balancer names itself.
		if client := ipOf(header.SourceAddr); client.IsValid() && client != ipOf(conn.RemoteAddr()) {
			relayed.client = header.SourceAddr
		}
	}
	return relayed, conn.SetReadDeadline(time.Time{})
}

// ipOf is invalid for what is no TCP address.
func ipOf(address net.Addr) netip.Addr {
	tcp, _ := address.(*net.TCPAddr)
	return tcp.AddrPort().Addr().Unmap().WithZone("")
}

// behind stands for a client that its balancer did not name. It reads "behind-10.0.0.5", which
// tells people what is known, and is no address: no rule's network contains it.
type behind struct{ net.Addr }

func (b behind) String() string {
	host, port, _ := net.SplitHostPort(b.Addr.String())
	return net.JoinHostPort("behind-"+host, port)
}

type relayedConn struct {
	net.Conn
	reader *bufio.Reader
	client net.Addr
}

func (c *relayedConn) Read(p []byte) (int, error)  { return c.reader.Read(p) }
func (c *relayedConn) RemoteAddr() net.Addr        { return c.client }
func (c *relayedConn) SetLinger(seconds int) error { return setLinger(c.Conn, seconds) }
