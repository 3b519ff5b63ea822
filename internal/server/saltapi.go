package server

import (
	"context"
	"net"

	"github.com/fleetpki/fleetpki/internal/api/saltapi"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/link/listener"
)

// SaltAPI is off while Listen is empty. An address without a host means loopback.
type SaltAPI struct{ Listen, AuthFile string }

func (c SaltAPI) open(ctx context.Context, a *authority.Authority) (*saltapi.Server, net.Listener, error) {
	api, err := saltapi.New(a, c.AuthFile)
	if err != nil {
		return nil, nil, err
	}
	if host, port, err := net.SplitHostPort(c.Listen); err == nil && host == "" {
		c.Listen = net.JoinHostPort("127.0.0.1", port)
	}
	port, err := listener.Listen(ctx, c.Listen, "--salt-api-listen")
	return api, port, err
}
