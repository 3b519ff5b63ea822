package proxy

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"os"
	"time"

	"golang.org/x/sync/errgroup"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/api/metrics"
	"github.com/fleetpki/fleetpki/internal/api/puppetapi"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/link/client"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/listener"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/internal/salt/saltconfig"
	"github.com/fleetpki/fleetpki/internal/salt/saltwire"
	"github.com/fleetpki/fleetpki/proxy/internal/block"
	"github.com/fleetpki/fleetpki/proxy/internal/puppet/front"
	puppetmirror "github.com/fleetpki/fleetpki/proxy/internal/puppet/mirror"
	"github.com/fleetpki/fleetpki/proxy/internal/replica"
	"github.com/fleetpki/fleetpki/proxy/internal/salt/bus"
	"github.com/fleetpki/fleetpki/proxy/internal/salt/extension"
	saltmirror "github.com/fleetpki/fleetpki/proxy/internal/salt/mirror"
	"github.com/fleetpki/fleetpki/proxy/internal/salt/signing"
	"github.com/fleetpki/fleetpki/proxy/internal/worker"
)

// Run runs a frontend until ctx ends, and then returns nil. It checks all that
// is local before it joins, so that a mistake there spends no token. An
// authority that cannot be reached is no error: Run keeps trying.
//
// A frontend of a pool leaves it when ctx ends, if nothing beside it serves on.
// Run fails once such a frontend's certificate has ended or is refused.
func Run(ctx context.Context, config Config) error {
	return run(ctx, config.withDefaults(), clock{time.Now, time.Hour, stopPatience})
}

// clock is what the dates of certificates and CRLs are held against, and how often renewals are considered.
type clock struct {
	now        func() time.Time
	renewEvery time.Duration
	// stopPatience is how long a frontend that is to leave its pool waits for its master and compiler to stop.
	stopPatience time.Duration
}

func run(ctx context.Context, config Config, clock clock) (err error) {
	defer func() {
		if ctx.Err() != nil && errors.Is(err, ctx.Err()) {
			err = nil
		}
	}()
	lock, err := claimDir(ctx, datadir.Dir(config.Dir))
	if err != nil {
		return err
	}
	defer lock.Close()
	port, closePort, err := listener.ListenIfAsked(ctx, config.Listen, "--listen")
	if err != nil {
		return err
	}
	defer closePort()
	ocspPort, release, err := listener.ListenIfAsked(ctx, config.OCSPListen, "--ocsp-listen")
	if err != nil {
		return err
	}
	defer release()
	monitor, err := metrics.Start(ctx, config.MetricsListen, "frontend", config.Logger)
	if err != nil {
		return err
	}
	defer monitor.Close()
	master, err := findSaltMaster(ctx, config)
	if err != nil {
		return err
	}
	var own net.Addr
	if port != nil {
		own = port.Addr()
	}
	puppet, err := findCompiler(config, own)
	if err != nil {
		return err
	}

	conn, err := connect(ctx, config, clock)
	if err != nil {
		return err
	}
	defer conn.Close()
	return serve(ctx, config, clock, conn, port, ocspPort, master, puppet, monitor)
}

// claimDir makes dir this frontend's alone, until the result is closed.
func claimDir(ctx context.Context, dir datadir.Dir) (io.Closer, error) {
	for _, path := range []string{dir.Store(), dir.SigningKeys()} {
		if _, err := os.Lstat(path); err == nil && dir != "" {
			return nil, fmt.Errorf("%s is an authority's data directory; give the frontend one of its own with --dir", dir)
		}
	}
	return dir.Lock(ctx)
}

// serve wires the parts of a frontend that has joined, and runs them.
func serve(ctx context.Context, config Config, clock clock, conn *client.Client, port, ocspPort net.Listener, master *saltMaster, puppet compiler, monitor *metrics.Monitor) error {
	name := peerid.MemberName(conn.Certificate())
	health := &health{name: name, now: clock.now}
	env := worker.Env{Dir: config.Dir, Name: name, Authority: pb.NewFrontendServiceClient(conn), Logger: config.Logger, OnChange: health.changed.Broadcast}
	local, err := replica.Open(ctx, replica.Options{Env: env, Reporter: health, Now: clock.now})
	if err != nil {
		return err
	}
	defer local.Close()
	blocks, err := block.Open(env, local)
	if err != nil {
		return err
	}
	health.replica, health.blocks = local, blocks
	local.Observe(func(replica.Update) { health.changed.Broadcast() })

	credentials := newCredentials(env, clock, conn, local)
	backend, abandoned := newPuppetBackend(conn, health), findAbandoned(config)
	membership := &membership{Env: env, clock: clock, pooled: inPool(config), credentials: credentials, replica: local, beside: []stoppable{abandoned}}
	health.membership = membership
	lookout := &lookout{env: env, hearTime: membership.hearTime, log: &backend.sightings, mirrors: puppet.ssldir != nil && puppet.upstream == nil, abandoned: abandoned, rollCalls: rollCalls{ping: noMaster}}
	health.components = append(health.components, credentials, abandoned, blocks)
	blocks.Mirrors = lookout.mirrors || abandoned.puppet != nil
	grant := func(ctx context.Context) *pb.Grant { return credentials.issuance(ctx, conn.Certificate()).GetGrant() }
	if master != nil {
		var (
			watcher  *bus.Watcher
			extended *extension.Extension
		)
		keys := saltmirror.New(saltmirror.Options{
			Env: env, Master: master.mirrored, Scope: config.SaltKeys, Replica: local,
			Blocked: func(id string) bool { return blocks.HasMinion(id) || membership.out.Load() },
			Rotated: func() time.Time { return watcher.State().Rotated },
			Hurry:   func(enforced uint64) { extended.Hurry(enforced, blocks.AwaitsCutOff() || membership.out.Load()) },
		})
		watcher = bus.New(bus.Options{
			Env: env, Settings: master.settings, Scope: config.SaltKeys, Sightings: &backend.sightings,
			Hear: func(event saltwire.Event) {
				keys.Hear(event)
				extended.Hear(event)
			},
			Reread: func() (*saltconfig.Master, error) { return saltSettings(config) },
		})
		extended = extension.New(extension.Options{
			Env: env, Settings: master.settings, Scope: config.SaltKeys, Owner: master.mirrored.Owner(),
			Master: watcher.State, Replica: local, Mirror: keys, Changed: health.Changed,
		})
		membership.beside, membership.salt = append(membership.beside, watcher), keys
		blocks.Salt, blocks.Scope = keys, config.SaltKeys
		lookout.master, lookout.rollCalls.ping = watcher, extended.Ping
		// Each amends what the one before it has put in a report.
		health.components = append(health.components,
			keys, watcher, extended,
			signing.New(signing.Options{Env: env, Files: master.files, Settings: master.settings, Hash: config.SaltSigningHash, Master: watcher, Grant: grant, Replica: local}))
	}
	if puppet.ssldir != nil {
		ssldir := puppetmirror.New(puppetmirror.Options{
			Env: env, SSLDir: puppet.ssldir, Reload: config.PuppetReload, ReloadOnCRL: config.PuppetReloadOnCRL, Probe: puppet.probe,
			Drain: puppet.gate.Shut,
			AltNames: func(ctx context.Context) []string {
				own := grant(ctx)
				return local.Trust().ServerNames(own).Besides(own.GetName()).Plain()
			},
			Replica: local, Now: clock.now, RenewEvery: clock.renewEvery,
		})
		health.components = append(health.components, ssldir)
		if puppet.upstream == nil {
			membership.beside = append(membership.beside, ssldir)
		}
	}
	handler := &puppetapi.Handler{Backend: limit(backend), Logger: config.Logger}
	var track func(net.Conn, http.ConnState)
	if puppet.upstream != nil {
		forwarder := front.New(front.Options{
			Env: env, Upstream: puppet.upstream, Identify: backend.recheck, Revision: local.Revision(),
			Identity: puppet.probe.Frontend, CompilerKey: puppet.key(name), Trust: local.Trust, Gate: puppet.gate,
		})
		health.components = append(health.components, forwarder)
		handler.Next, track, blocks.Cut = forwarder.Forward, forwarder.Track, forwarder.Cut
		membership.beside, membership.cut = append(membership.beside, forwarder), forwarder.Cut
	}

	balancers := listener.Balancers(config.ProxyProtocolFrom)
	group, ctx := errgroup.WithContext(ctx)
	for _, c := range health.components {
		local.Observe(c.Observe)
	}
	// Requests that finish during a stop still need the link to the authority.
	following, stopFollowing := context.WithCancel(context.WithoutCancel(ctx))
	defer stopFollowing()
	group.Go(func() error { return local.Run(following) })
	group.Go(func() error { return backend.probeStalls(ctx) })
	group.Go(func() error {
		answerLocally(ctx, config, health)
		return nil
	})
	serving, closePorts := context.WithCancel(ctx)
	defer closePorts()
	group.Go(func() error { return membership.watch(ctx, closePorts) })
	monitor.WatchFrontend(health)
	if !membership.awaitInStep(ctx) {
		stopFollowing()
		return membership.end(ctx, group.Wait())
	}
	for _, c := range health.components {
		group.Go(func() error { return c.Run(ctx) })
	}
	group.Go(func() error {
		defer stopFollowing()
		if port == nil {
			<-ctx.Done()
			return nil
		}
		secure, served := credentials.server.TLSConfig(), http.Handler(handler)
		if puppet.webServer != nil {
			secure, served = puppet.webServer.admit(secure), puppet.webServer.relay(served, local.Trust)
		}
		return listener.ServeHTTPS(serving, balancers.Believe(port, config.Logger), secure, monitor.HTTP("puppet", puppetapi.RouteName, served), config.Logger, listener.WithConnState(track))
	})
	if ocspPort != nil {
		group.Go(func() error {
			return listener.ServeHTTP(serving, balancers.Believe(ocspPort, config.Logger), monitor.HTTP("ocsp", puppetapi.PlainRouteName, handler.Plain()), config.Logger)
		})
	}
	if health.awaitReady(ctx) {
		group.Go(func() error { return lookout.run(ctx) })
		config.Logger.Info("the frontend is ready", "name", name, "address", listener.Address(port))
		if config.OnReady != nil {
			config.OnReady(listener.Address(port))
		}
	}
	return membership.end(ctx, group.Wait())
}

const (
	// callTimeout bounds a call that has the authority sign or commit something.
	callTimeout   = 20 * time.Second
	maxRetryDelay = 2 * time.Second
)

// connect opens the frontend's credentials, and joins first if it has none, or has left its pool.
func connect(ctx context.Context, config Config, clock clock) (*client.Client, error) {
	conn, err := client.Open(config.Dir, pb.Role_ROLE_FRONTEND, config.Authorities)
	switch {
	case err == nil && inPool(config) && hasLeft(ctx, config, conn, clock.now):
		_ = conn.Close()
		if config.TokenFile == "" || len(config.Authorities) == 0 {
			return nil, fmt.Errorf("the frontend in %s is no longer in its pool; pass --authority and --token-file, and it joins again", config.Dir)
		}
		config.Logger.Info("this frontend is no longer in its pool, so it joins again")
	case !errors.Is(err, fs.ErrNotExist):
		return conn, err
	}
	if config.TokenFile == "" {
		return nil, fmt.Errorf("the frontend in %s has not joined an authority yet; run `fleetpki token create --role frontend --name NAME` there, and pass the token with --token-file", config.Dir)
	}
	t, err := token.Read(config.TokenFile)
	if err != nil {
		return nil, err
	}
	if err := join(ctx, config, t); err != nil {
		return nil, fmt.Errorf("cannot join: %w", err)
	}
	return client.Open(config.Dir, pb.Role_ROLE_FRONTEND, config.Authorities)
}

func join(ctx context.Context, config Config, t token.Token) error {
	backoff := worker.Backoff{Max: maxRetryDelay}
	for first := true; ; first = false {
		attempt, cancel := context.WithTimeout(ctx, callTimeout)
		grant, err := client.JoinAs(attempt, config.Dir, pb.Role_ROLE_FRONTEND, config.Authorities, t, config.Name)
		cancel()
		if err == nil {
			config.Logger.Info("joined the authority", "name", grant.GetName())
			return nil
		}
		if kind := errkind.Of(err); kind != errkind.Unavailable && kind != errkind.Exhausted {
			return err
		}
		if first && ctx.Err() == nil {
			config.Logger.Warn("cannot join yet; trying again until the authority answers", "cause", err)
		}
		if !flow.Sleep(ctx, backoff.Next()) {
			return ctx.Err()
		}
	}
}
