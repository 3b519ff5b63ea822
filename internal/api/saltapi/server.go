package saltapi

import (
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/upstream"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/link/listener"
)

const (
	// maxBackground is how many wheel_async calls run at once. The next one waits.
	maxBackground = 16
	// maxAuthorizing is how many calls are checked against the rules at once. A check may
	// compile its target and list the whole fleet, which takes megabytes.
	maxAuthorizing = 4
)

// Server is the salt-api of one authority.
type Server struct {
	authority *authority.Authority
	authFile  string
	hub       *hub
	handler   http.Handler
	// settings is replaced whole, so that a request sees one version of the auth file.
	settings atomic.Pointer[settings]
	reloaded chan struct{}
	review   sessionReview
	// deliveries outlast a reload.
	deliveries deliveries

	sessionPool, anonymousPool *lowstate.Pool
	authorizing                *semaphore.Weighted

	background errgroup.Group

	started          time.Time
	requests, active atomic.Int64
}

// New reads the auth file, and adds the findings of its upstream to the authority's.
func New(a *authority.Authority, authFile string) (*Server, error) {
	hub, err := newHub(a, heartbeat)
	if err != nil {
		return nil, err
	}
	s := &Server{authority: a, authFile: authFile, hub: hub, reloaded: make(chan struct{}, 1), started: time.Now()}
	s.handler = http.HandlerFunc(s.handle)
	s.sessionPool, s.anonymousPool = lowstate.NewPool(sessionMemory, sessionMemory), lowstate.NewPool(anonymousMemory, addressMemory)
	s.authorizing = semaphore.NewWeighted(maxAuthorizing)
	s.background.SetLimit(maxBackground)
	if err := s.load(); err != nil {
		return nil, err
	}
	a.AddFindings(s.findings)
	return s, nil
}

func (s *Server) findings() []*pb.HealthFinding {
	if up := s.settings.Load().upstream; up != nil {
		return up.Findings()
	}
	return nil
}

func (s *Server) load() error {
	loaded, err := loadSettings(s.authFile, s.authority)
	if err != nil {
		return err
	}
	if earlier := s.settings.Load(); earlier != nil {
		loaded.backends.KeepFailuresOf(earlier.backends)
	}
	s.settings.Store(loaded)
	ctx, cancel := context.WithTimeout(context.Background(), reviewTimeout)
	defer cancel()
	_ = s.reviewSessions(ctx) // If it fails, watchSessions says so and tries again.
	return nil
}

// Wrap puts middleware around every request. It must be called before Serve.
func (s *Server) Wrap(middleware func(http.Handler) http.Handler) { s.handler = middleware(s.handler) }

// Reload reads the auth file again, and applies it to open sessions and streams
// too. If it fails, what was read before stays in force.
func (s *Server) Reload() error {
	if err := s.load(); err != nil {
		return err
	}
	s.hub.recheck()
	flow.Wake(s.reloaded)
	return nil
}

// Serve answers on l, under TLS, until ctx ends and the calls under way are done.
func (s *Server) Serve(ctx context.Context, l net.Listener) error {
	ctx, stop := context.WithCancel(ctx)
	var loops sync.WaitGroup
	for _, loop := range []func(context.Context){s.hub.run, s.watchSessions, s.followUpstream} {
		loops.Go(func() { loop(ctx) })
	}
	err := listener.ServeHTTPS(ctx, l, withoutClientCertificates(s.authority.TLSConfig()), s.handler, s.authority.Logger())
	stop()
	loops.Wait()
	_ = s.background.Wait() // Their failures went into their events.
	return err
}

// followUpstream probes whichever upstream the auth file names at the time, and relays its events.
func (s *Server) followUpstream(ctx context.Context) {
	for ctx.Err() == nil {
		current, cancel := context.WithCancel(ctx)
		go func() {
			defer cancel()
			select {
			case <-s.reloaded:
			case <-current.Done():
			}
		}()
		if up := s.settings.Load().upstream; up != nil {
			var probes sync.WaitGroup
			probes.Go(func() { up.Watch(current, upstream.ProbeEvery) })
			up.Events(current, s.hub.relay)
			probes.Wait()
		}
		<-current.Done()
	}
}

// withoutClientCertificates keeps browsers from asking their user for a certificate that would mean nothing here.
func withoutClientCertificates(config *tls.Config) *tls.Config {
	current := config.GetConfigForClient
	config.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		shared, err := current(hello)
		if err != nil {
			return nil, err
		}
		own := shared.Clone()
		own.ClientAuth = tls.NoClientCert
		return own, nil
	}
	return config
}
