package authority

import (
	"net/netip"
	"sync"
	"time"

	"golang.org/x/time/rate"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
)

const (
	// DefaultRequestRate is per address and minute. It leaves room for a site behind one NAT.
	DefaultRequestRate = 1200
	// maxWaiting is how many names may wait in one state.
	maxWaiting = 20_000
	// maxSources bounds the limiter's memory.
	maxSources = 32_768
)

// limiter gives each source an allowance of anonymous requests. A nil limiter allows all.
type limiter struct {
	perMinute int

	mu sync.Mutex
	// When recent fills up it replaces older, which forgets the idle sources.
	recent, older map[string]*rate.Limiter
}

func newLimiter(perMinute int) *limiter {
	if perMinute <= 0 {
		return nil
	}
	return &limiter{perMinute: perMinute, recent: map[string]*rate.Limiter{}}
}

func (l *limiter) allow(source string, now time.Time) error {
	if l == nil || l.allowance(network(source)).AllowN(now, 1) {
		return nil
	}
	return errkind.Exhausted.Errorf("%s sent more than %d requests in a minute; wait, or raise the authority's --request-rate", source, l.perMinute)
}

func (l *limiter) allowance(source string) *rate.Limiter {
	l.mu.Lock()
	defer l.mu.Unlock()
	allowance := l.recent[source]
	if allowance != nil {
		return allowance
	}
	if allowance = l.older[source]; allowance == nil {
		allowance = rate.NewLimiter(rate.Limit(l.perMinute)/60, l.perMinute)
	}
	if len(l.recent) >= maxSources {
		l.older, l.recent = l.recent, map[string]*rate.Limiter{}
	}
	l.recent[source] = allowance
	return allowance
}

// network counts an IPv6 /64 as one source, since one machine can use all of it.
func network(source string) string {
	if addr, err := netip.ParseAddr(source); err == nil && addr.Unmap().Is6() {
		return netip.PrefixFrom(addr, 64).Masked().String()
	}
	return source
}

// checkRoom refuses one more waiting name when too many are in that state.
func (l *limiter) checkRoom(v *state.View, s pb.State) error {
	if l == nil || v.Count(s) < maxWaiting {
		return nil
	}
	return errkind.Exhausted.Errorf("%d names are already %s; an admin must decide or clean some (`fleetpki list`)", maxWaiting, word(s.String()))
}
