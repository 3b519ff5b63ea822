package admission

import (
	"cmp"
	"context"
	"fmt"
	"sync/atomic"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/netaddr"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

const (
	// sourcesPerFrontend is how many sources' worth of requests one frontend may pass on, whatever sources it names.
	sourcesPerFrontend = 10
	// maxSources bounds the limiter's memory.
	maxSources = 65_536

	// Unauthenticated clients share a few slots, so that the processors and the store's queue stay open to others.
	maxSlots, maxQueued = 32, 1024
	maxQueueTime        = 5 * time.Second
)

var errBusy = errkind.Exhausted.Errorf("the authority is busy with other requests from hosts that are not enrolled; try again shortly")

// Limiter bounds what unauthenticated clients cost: the rate of each source, the
// work on all at once, and what they store. A nil Limiter allows everything.
type Limiter struct {
	perMinute int
	rates     *lru.Cache[string, *rate.Limiter]
	slots     *semaphore.Weighted
	queued    atomic.Int32
}

// NewLimiter returns a limiter that allows each source so many requests a minute, or nil for zero.
func NewLimiter(perMinute int) *Limiter {
	if perMinute <= 0 {
		return nil
	}
	rates, _ := lru.New[string, *rate.Limiter](maxSources) // It fails only for a size of zero.
	return &Limiter{perMinute: perMinute, rates: rates, slots: semaphore.NewWeighted(maxSlots)}
}

// Enter charges a request to its source, and waits for a slot, which the caller must release.
func (l *Limiter) Enter(ctx context.Context, c commit.Caller, now time.Time) (*Slot, error) {
	slot := &Slot{limiter: l}
	if l == nil {
		return slot, nil
	}
	// The source comes first, so that one over its limit costs its frontend nothing.
	if err := l.charge("source "+netaddr.Network(c.Source), c.Source, l.perMinute, now); err != nil {
		return nil, err
	}
	if c.Frontend != "" {
		if err := l.chargeFrontend("requests ", c.Frontend, now); err != nil {
			return nil, err
		}
	}
	return slot, slot.acquire(ctx)
}

// AllowOffers charges a batch of Salt keys, whose sources a master does not tell, to its frontend.
func (l *Limiter) AllowOffers(frontend string, now time.Time) error {
	if l == nil {
		return nil
	}
	return l.chargeFrontend("offers ", frontend, now)
}

func (l *Limiter) chargeFrontend(what, frontend string, now time.Time) error {
	return l.charge(what+frontend, "the frontend "+frontend, max(l.perMinute, l.perMinute*sourcesPerFrontend), now)
}

func (l *Limiter) charge(key, who string, perMinute int, now time.Time) error {
	bucket, found := l.rates.Get(key)
	if !found {
		bucket = rate.NewLimiter(rate.Limit(perMinute)/60, perMinute)
		if earlier, found, _ := l.rates.PeekOrAdd(key, bucket); found {
			bucket = earlier
		}
	}
	if bucket.AllowN(now, 1) {
		return nil
	}
	return errkind.Exhausted.Errorf("%s sent more than %d requests in a minute; wait, or raise the authority's --request-rate", who, perMinute)
}

// Slot is one request's right to be worked on.
type Slot struct {
	limiter *Limiter
	held    bool
}

func (s *Slot) acquire(ctx context.Context) error {
	l := s.limiter
	if l == nil {
		return nil
	}
	defer l.queued.Add(-1)
	if l.queued.Add(1) > maxQueued {
		return errBusy
	}
	waiting, cancel := context.WithTimeout(ctx, maxQueueTime)
	defer cancel()
	if s.held = l.slots.Acquire(waiting, 1) == nil; !s.held {
		return cmp.Or(ctx.Err(), errBusy)
	}
	return nil
}

// Release gives the slot to the next request. It may be called more than once.
func (s *Slot) Release() {
	if s.held {
		s.held = false
		s.limiter.slots.Release(1)
	}
}

// MaxDailyIssues stops a holder that renews in a loop from filling the store and the CRL.
const MaxDailyIssues = 24

// CheckPace refuses one more certificate to a holder that has had many in a day.
func CheckPace(v *state.View, holder *pb.Grant, now, earliest time.Time) error {
	today := 0
	for _, issuance := range v.LiveCertificates(holder.GetRole(), holder.GetName(), now) {
		if earliest.Sub(ca.SignedAt(issuance.GetNotBefore().AsTime())) < 24*time.Hour {
			today++
		}
	}
	if today >= MaxDailyIssues {
		return errkind.Exhausted.Errorf("%s has had %d certificates in a day; see that it can save the one it gets", holder.GetName(), today)
	}
	return nil
}

// These bound what unauthenticated clients can store. The log keeps each version of a record,
// so bulky ones have a far smaller quota. docs/limits.md works out the total.
const (
	// maxWaiting is how many names may be in one state, and maxWaitingBulky how many may be for a bulky one to join them.
	maxWaiting, maxWaitingBulky = 20_000, 100

	bulkyRequestSize = 8 << 10
	// An id is bulky with more keys or text than a host that was rebuilt once.
	bulkyKeyCount, bulkyKeyText = 2, 2 << 10
	maxKeyTextPerID             = 32 << 10
)

// Census counts the names in a state.
type Census interface{ Count(pb.State) uint64 }

// CheckQuota refuses one more waiting name when too many are in that state.
func (l *Limiter) CheckQuota(v Census, s pb.State, bulky bool) error {
	switch {
	case l == nil:
		return nil
	case v.Count(s) >= maxWaiting:
		return errkind.Exhausted.Errorf("%d names are already %s; an admin must decide or clean some (`fleetpki list`)", maxWaiting, display.Word(s))
	case bulky && v.Count(s) >= maxWaitingBulky:
		return errkind.Exhausted.Errorf("an unusually large request or key, or a third key of one id, waits only while fewer than %d names are %s; "+
			"an admin must decide or clean some (`fleetpki list`), or enrol it with a token", maxWaitingBulky, display.Word(s))
	default:
		return nil
	}
}

// CheckKeyQuota is CheckQuota for an offer that takes an id from old to next, with its key in state s.
func (l *Limiter) CheckKeyQuota(v Census, s pb.State, old, next *pb.Minion) error {
	if l == nil || len(next.GetKeys()) <= len(old.GetKeys()) && (keyText(next) <= keyText(old) || !IsBulky(next)) {
		return nil
	}
	if keyText(next) > maxKeyTextPerID {
		return fmt.Errorf("%w: those of this id would pass %d KiB; drop those that are not the minion's with `fleetpki clean --fingerprint`", keystore.ErrTooManyKeys, maxKeyTextPerID>>10)
	}
	return l.CheckQuota(v, s, IsBulky(next))
}

// IsBulky reports whether an id counts against the smaller quota.
func IsBulky(minion *pb.Minion) bool {
	return len(minion.GetKeys()) > bulkyKeyCount || keyText(minion) > bulkyKeyText
}

func keyText(minion *pb.Minion) (size int) {
	for _, key := range minion.GetKeys() {
		size += len(key.GetText())
	}
	return size
}
