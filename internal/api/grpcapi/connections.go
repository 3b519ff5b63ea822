package grpcapi

import (
	"crypto/tls"
	"net"

	"google.golang.org/grpc/credentials"

	"github.com/fleetpki/fleetpki/internal/link/listener"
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
	if !c.open.Admit(raw) {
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
