package server

import (
	"context"
	"errors"
	"net"
	"net/http"

	"golang.org/x/sync/errgroup"

	"github.com/fleetpki/fleetpki/internal/api/grpcapi"
	"github.com/fleetpki/fleetpki/internal/api/metrics"
	"github.com/fleetpki/fleetpki/internal/api/puppetapi"
	"github.com/fleetpki/fleetpki/internal/api/saltapi"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/link/client"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/listener"
)

// Config describes an authority and its ports.
type Config struct {
	Authority authority.Options
	// Listen is for the Puppet CA API, unless it is [listener.Off], and GRPCListen for frontends and admins.
	Listen, GRPCListen string
	// OCSPListen, if set, is for OCSP and CRLs over plain HTTP.
	OCSPListen string
	// MetricsListen, if set, is for metrics, liveness and readiness over plain HTTP.
	MetricsListen string
	SaltAPI       SaltAPI
	// Balancers are believed on every port but that of the metrics, where no address matters.
	Balancers listener.Balancers
	// OnReady, if set, is called once all ports answer.
	OnReady func(Addresses)
	// Reloader is optional.
	Reloader Reloader
}

// Addresses are the ports that were taken.
type Addresses struct{ Puppet, GRPC, SaltAPI string }

// Run serves until ctx ends, and then stops gracefully and returns nil.
func Run(ctx context.Context, config Config) (err error) {
	monitor, err := metrics.Start(ctx, config.MetricsListen, "authority", config.Authority.Logger)
	if err != nil {
		return err
	}
	defer monitor.Close()
	config.Authority.OnSigned, config.Authority.OnCommitted = monitor.Timers()
	a, err := authority.Open(ctx, config.Authority)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, a.Close()) }()

	puppetPort, closePuppetPort, err := listener.ListenIfAsked(ctx, config.Listen, "--listen")
	if err != nil {
		return err
	}
	defer closePuppetPort()
	grpcPort, err := listener.Listen(ctx, config.GRPCListen, "--grpc-listen")
	if err != nil {
		return err
	}
	defer grpcPort.Close()
	ocspPort, release, err := listener.ListenIfAsked(ctx, config.OCSPListen, "--ocsp-listen")
	if err != nil {
		return err
	}
	defer release()
	addresses := Addresses{Puppet: listener.Address(puppetPort), GRPC: grpcPort.Addr().String()}
	var saltAPI *saltapi.Server
	var saltPort net.Listener
	if config.SaltAPI.Listen != "" {
		if saltAPI, saltPort, err = config.SaltAPI.open(ctx, a); err != nil {
			return err
		}
		defer saltPort.Close()
		addresses.SaltAPI = saltPort.Addr().String()
	}
	if err := client.WriteEndpoint(datadir.Dir(config.Authority.Dir), []string{localAddress(grpcPort.Addr())}); durable.IsFull(err) {
		a.Logger().Error("commands with this --dir will not find the authority", "cause", err, "fix", "free some space on that disk, and restart")
	} else if err != nil {
		return err
	}

	group, ctx := errgroup.WithContext(ctx)
	balanced := func(port net.Listener) net.Listener { return config.Balancers.Believe(port, a.Logger()) }
	handler := &puppetapi.Handler{Backend: puppetBackend{a, a.SaltMasters()}, Logger: a.Logger()}
	if puppetPort != nil {
		group.Go(func() error {
			return listener.ServeHTTPS(ctx, balanced(puppetPort), a.TLSConfig(), monitor.HTTP("puppet", puppetapi.RouteName, handler), a.Logger())
		})
	}
	if ocspPort != nil {
		group.Go(func() error {
			return listener.ServeHTTP(ctx, balanced(ocspPort), monitor.HTTP("ocsp", puppetapi.PlainRouteName, handler.Plain()), a.Logger())
		})
	}
	if saltAPI != nil {
		saltAPI.Wrap(func(next http.Handler) http.Handler { return monitor.HTTP("salt-api", saltapi.RouteName, next) })
		group.Go(func() error { return saltAPI.Serve(ctx, balanced(saltPort)) })
	}
	group.Go(func() error { return grpcapi.Serve(ctx, balanced(grpcPort), a, monitor.GRPC()...) })
	group.Go(func() error {
		a.Maintain(ctx)
		return nil
	})
	group.Go(func() error { return config.Reloader.run(ctx, a, saltAPI) })
	monitor.WatchAuthority(handler.Backend.Ready, a.OwnStatus)
	if config.OnReady != nil {
		config.OnReady(addresses)
	}
	return group.Wait()
}

// localAddress returns what a program on this machine dials to reach addr.
func localAddress(addr net.Addr) string {
	if tcp, ok := addr.(*net.TCPAddr); ok && tcp.IP.IsUnspecified() {
		addr = &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: tcp.Port}
	}
	return addr.String()
}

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

// Reloader runs beside the authority until ctx ends, and calls reload to change its policy.
type Reloader func(ctx context.Context, reload func(authority.Options) error)

// run reloads all or nothing: the salt-api, which does so for its own file, goes between the check and the change.
func (r Reloader) run(ctx context.Context, a *authority.Authority, saltAPI *saltapi.Server) error {
	if r == nil {
		return nil
	}
	r(ctx, func(opts authority.Options) error {
		apply, err := a.PrepareReload(opts)
		if err == nil && saltAPI != nil {
			err = saltAPI.Reload()
		}
		if err == nil {
			apply()
		}
		return err
	})
	return nil
}
