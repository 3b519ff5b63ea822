package authority

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/netaddr"
)

const (
	// DefaultRequestRate is per address and minute. It leaves room for a site behind one NAT.
	DefaultRequestRate = 1200
	// sourcesPerFrontend is how many full allowances one frontend may pass on, whatever sources it names.
	sourcesPerFrontend = 10
	// maxSources bounds the limiter's memory.
	maxSources = 32_768

	// Strangers take turns, so that the processors and the store's queue stay open to others.
	maxAtWork, maxQueued = 32, 1024
	maxQueueTime         = 5 * time.Second
)

var errBusy = errkind.Exhausted.Errorf("the authority is busy with other requests from hosts that are not enrolled; try again shortly")

// limiter bounds the anonymous requests of each source, and the work on all. A nil limiter allows all.
type limiter struct {
	sources, frontends allowances
	atWork             chan struct{}
	queued             atomic.Int32
}

func newLimiter(perMinute int) *limiter {
	if perMinute <= 0 {
		return nil
	}
	return &limiter{
		sources:   allowances{perMinute: perMinute},
		frontends: allowances{perMinute: max(perMinute, perMinute*sourcesPerFrontend)},
		atWork:    make(chan struct{}, maxAtWork),
	}
}

// admit charges a request to its source and waits for its turn, which lasts until done is called.
func (l *limiter) admit(ctx context.Context, c Caller, now time.Time) (done func(), err error) {
	if l == nil {
		return func() {}, nil
	}
	// The source comes first, so that one over its limit costs its frontend nothing.
	if err := l.sources.spend(netaddr.Network(c.Source), c.Source, now); err != nil {
		return nil, err
	}
	if c.Frontend != "" {
		if err := l.frontends.spend("requests "+c.Frontend, "the frontend "+c.Frontend, now); err != nil {
			return nil, err
		}
	}
	defer l.queued.Add(-1)
	if l.queued.Add(1) > maxQueued {
		return nil, errBusy
	}
	select {
	case l.atWork <- struct{}{}:
		return func() { <-l.atWork }, nil
	case <-time.After(maxQueueTime):
		return nil, errBusy
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// allowOffers charges a batch of Salt keys, whose sources a master does not tell, to its frontend.
func (l *limiter) allowOffers(frontend string, now time.Time) error {
	if l == nil {
		return nil
	}
	return l.frontends.spend("offers "+frontend, "the frontend "+frontend, now)
}

// allowances are so many requests a minute for each key.
type allowances struct {
	perMinute int

	mu sync.Mutex
	// When recent fills up it replaces older, which forgets the idle keys.
	recent, older map[string]*rate.Limiter
}

func (a *allowances) spend(key, who string, now time.Time) error {
	if a.of(key).AllowN(now, 1) {
		return nil
	}
	return errkind.Exhausted.Errorf("%s sent more than %d requests in a minute; wait, or raise the authority's --request-rate", who, a.perMinute)
}

func (a *allowances) of(key string) *rate.Limiter {
	a.mu.Lock()
	defer a.mu.Unlock()
	allowance := a.recent[key]
	if allowance != nil {
		return allowance
	}
	if allowance = a.older[key]; allowance == nil {
		allowance = rate.NewLimiter(rate.Limit(a.perMinute)/60, a.perMinute)
	}
	if a.recent == nil || len(a.recent) >= maxSources {
		a.older, a.recent = a.recent, map[string]*rate.Limiter{}
	}
	a.recent[key] = allowance
	return allowance
}
