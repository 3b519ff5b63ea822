package grpcapi

import (
	"context"
	"crypto/tls"
	"net"
	"sync"
	"time"

	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/tap"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/netaddr"
	"github.com/fleetpki/fleetpki/internal/link/listener"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
)

// countedTLS applies the limits on connections, from before the handshake.
type countedTLS struct {
	credentials.TransportCredentials
	open *listener.Connections
}

func newCountedTLS(config *tls.Config) countedTLS {
	return countedTLS{credentials.NewTLS(config), new(listener.Connections)}
}

func (c countedTLS) ServerHandshake(raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
	if !c.open.Add(raw) {
		return nil, nil, net.ErrClosed
	}
	conn, info, err := c.TransportCredentials.ServerHandshake(raw)
	if err != nil {
		c.open.Release(raw)
		return nil, nil, err
	}
	if secured, ok := info.(credentials.TLSInfo); ok && showsMember(&secured.State) {
		c.open.Trust(raw)
	}
	return countedConn{conn, raw, c.open}, info, nil
}

type countedConn struct {
	net.Conn
	raw  net.Conn
	open *listener.Connections
}

func (c countedConn) Close() error {
	c.open.Release(c.raw)
	return c.Conn.Close()
}

const (
	maxUnauthenticatedCalls          = 64
	maxUnauthenticatedCallsPerSource = 16
	unauthenticatedTimeout           = 20 * time.Second
)

// unauthenticatedCalls bounds the open calls of clients that show no frontend's or admin's certificate.
// gRPC reads a whole message before the gate sees it, so without this they
// could make the authority buffer any amount.
type unauthenticatedCalls struct {
	mu       sync.Mutex
	total    int
	bySource map[string]int
}

// showsMember reports whether a connection has a frontend's or an admin's certificate, without reading
// the store: of the certificates that the handshake verifies, only theirs have a URI.
func showsMember(conn *tls.ConnectionState) bool {
	return conn != nil && len(conn.PeerCertificates) > 0 && len(conn.PeerCertificates[0].URIs) > 0
}

// count refuses a call past the limits. gRPC runs it on a call's headers, where it must not block.
func (s *unauthenticatedCalls) count(ctx context.Context, _ *tap.Info) (context.Context, error) {
	conn, source := connection(ctx)
	if showsMember(conn) {
		return ctx, nil
	}
	source = netaddr.Network(source)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.total >= maxUnauthenticatedCalls || s.bySource[source] >= maxUnauthenticatedCallsPerSource {
		return ctx, rpc.EncodeError(errkind.Exhausted.Errorf("too many calls without a frontend's or admin's certificate are open; try again shortly"))
	}
	if s.bySource == nil {
		s.bySource = map[string]int{}
	}
	s.total++
	s.bySource[source]++
	ctx, cancel := context.WithTimeout(ctx, unauthenticatedTimeout)
	context.AfterFunc(ctx, func() {
		cancel()
		s.leave(source)
	})
	return ctx, nil
}

func (s *unauthenticatedCalls) leave(source string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.total--
	if s.bySource[source]--; s.bySource[source] == 0 {
		delete(s.bySource, source)
	}
}
