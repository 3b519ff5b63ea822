package login

import (
	"hash/maphash"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
	"golang.org/x/text/cases"
	"golang.org/x/text/unicode/norm"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/netaddr"
)

const (
	failureWindow = 15 * time.Minute
	pairLimit     = 10 // failures of one name from one source
	sourceLimit   = 50 // of all names from one source
	nameLimit     = 30 // of one name from all sources
	maxTallies    = 100_000
)

type tally struct {
	failures int
	ends     time.Time
	// lastUndecided is, for a name and source, a hash of the last password that got no verdict.
	lastUndecided uint64
}

// subject is what a tally is about. A part left empty stands for all.
type subject struct{ source, user string }

// throttle counts failed logins. It refuses only a source that has itself
// failed, so that guesses from elsewhere cannot lock a user out.
type throttle struct {
	mu      sync.Mutex
	seed    maphash.Seed
	tallies *simplelru.LRU[uint64, tally] // by hash, so that all have one size
}

func newThrottle() *throttle {
	tallies, _ := simplelru.NewLRU[uint64, tally](maxTallies, nil) // It fails only for a size below 1.
	return &throttle{seed: maphash.MakeSeed(), tallies: tallies}
}

func (t *throttle) keys(a attempt) (pair, source, name uint64) {
	// A directory ignores case, spaces and width, so they buy no further guesses.
	folded := strings.Join(strings.Fields(cases.Fold().String(norm.NFKC.String(clip(a.name)))), "")
	from, user := "from "+netaddr.Network(a.source), clip(a.eauth)+":"+folded
	key := func(s subject) uint64 { return maphash.Comparable(t.seed, s) }
	return key(subject{from, user}), key(subject{source: from}), key(subject{user: user})
}

func (t *throttle) current(key uint64) tally {
	if found, ok := t.tallies.Get(key); ok && time.Now().Before(found.ends) {
		return found
	}
	return tally{ends: time.Now().Add(failureWindow)}
}

func (t *throttle) allow(a attempt) error {
	pair, source, name := t.keys(a)
	t.mu.Lock()
	defer t.mu.Unlock()
	switch own := t.current(pair).failures; {
	case own >= pairLimit:
		return errkind.Exhausted.Errorf("throttled: this name failed %d times from this source", own)
	case t.current(source).failures >= sourceLimit:
		return errkind.Exhausted.Errorf("throttled: %d logins failed from this source", sourceLimit)
	case own > 0 && t.current(name).failures >= nameLimit:
		return errkind.Exhausted.Errorf("throttled: this name failed %d times, from this source among others", nameLimit)
	}
	return nil
}

func (t *throttle) failed(a attempt) {
	pair, source, name := t.keys(a)
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, key := range []uint64{pair, source, name} {
		t.count(key)
	}
}

func (t *throttle) count(key uint64) {
	count := t.current(key)
	count.failures++
	t.tallies.Add(key, count)
}

// undecided takes note of an attempt that met an outage. Repeating a password is free,
// but each change counts against the source: while its directory is down, PAM may
// still accept a local user's right password, and report the outage for every wrong one.
func (t *throttle) undecided(a attempt) {
	pair, source, _ := t.keys(a)
	password := maphash.String(t.seed, a.password)
	t.mu.Lock()
	defer t.mu.Unlock()
	own := t.current(pair)
	if own.lastUndecided != 0 && own.lastUndecided != password {
		t.count(source)
	}
	own.lastUndecided = password
	t.tallies.Add(pair, own)
}

// succeeded forgives the user's typing, but not the source: one good account
// must not pay for guesses at others.
func (t *throttle) succeeded(a attempt) {
	pair, _, _ := t.keys(a)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.tallies.Remove(pair)
}
