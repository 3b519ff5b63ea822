package identity

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-jose/go-jose/v4"
)

const (
	// Keys are fetched again in the background after refreshAfter. After maxAge, a JWT waits
	// for that, so that a key which the issuer has withdrawn is not taken by an idle authority.
	refreshAfter, maxAge = time.Minute, 5 * time.Minute
	// minInterval is the least time between two fetches, whatever JWTs come.
	minInterval = 5 * time.Second
	// Any number of callers may wait for a fetch until it is slow, and then only maxWaiting.
	// Each holds one of a frontend's slots, which the hosts of other issuers need too.
	slowAfter  = 500 * time.Millisecond
	maxWaiting = 8
)

var (
	errSlow    = errors.New("its issuer is slow to answer")
	errTooSoon = errors.New("the JWT's signature is by no key that its issuer had a moment ago, and it is too soon to ask again")
)

// keyCache follows the keys that an issuer publishes. While that cannot be reached, the last keys stay in use.
type keyCache struct {
	fetch func(context.Context) (keySet, error)
	now   func() time.Time

	mu      sync.Mutex
	last    fetched
	running *keyFetch
}

// fetched is what was known when a fetch ended.
type fetched struct {
	at time.Time
	// keys are from an earlier fetch if err is set.
	keys keySet
	err  error
}

// within reports whether the fetch ended less than d ago. After the clock was set back, nobody knows.
func (f fetched) within(d time.Duration, now time.Time) bool {
	return !f.at.IsZero() && !now.Before(f.at) && now.Sub(f.at) < d
}

func (c *keyCache) verify(ctx context.Context, signed *jose.JSONWebSignature) ([]byte, error) {
	known, _ := c.refresh(refreshAfter)
	if known.within(maxAge, c.now()) {
		if payload, err := known.keys.verify(ctx, signed); err == nil {
			return payload, nil
		}
	}
	known, running := c.refresh(minInterval)
	if running != nil {
		if err := running.wait(ctx); err != nil {
			return nil, err
		}
		known = running.result
	}
	payload, err := known.keys.verify(ctx, signed)
	switch {
	case err == nil || known.keys.hasKeyNamedIn(signed):
		return payload, err
	case known.err != nil:
		return nil, known.err
	case running == nil:
		// The issuer may have just begun to use a new key, and a refusal would be final.
		return nil, errTooSoon
	default:
		return nil, err
	}
}

// refresh starts a fetch unless one runs or ended within age. It returns what is known, and the fetch that runs, if any.
func (c *keyCache) refresh(age time.Duration) (fetched, *keyFetch) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.running == nil && !c.last.within(age, c.now()) {
		c.running = &keyFetch{done: make(chan struct{}), slow: make(chan struct{})}
		go c.run(c.running)
	}
	return c.last, c.running
}

// run belongs to no caller, since one that gives up must not end the fetch for the others.
func (c *keyCache) run(f *keyFetch) {
	defer time.AfterFunc(slowAfter, func() { close(f.slow) }).Stop()
	keys, err := c.fetch(context.Background())
	c.mu.Lock()
	defer c.mu.Unlock()
	if err != nil {
		keys = c.last.keys
	}
	f.result = fetched{c.now(), keys, err}
	c.last, c.running = f.result, nil
	close(f.done)
}

// keyFetch is one fetch. Its result is set once done is closed.
type keyFetch struct {
	done, slow chan struct{}
	waiting    atomic.Int32
	result     fetched
}

func (f *keyFetch) wait(ctx context.Context) error {
	for slow := f.slow; ; slow = nil {
		select {
		case <-f.done:
			return nil
		case <-ctx.Done():
			return errSlow
		case <-slow:
			if f.waiting.Add(1) > maxWaiting {
				return errSlow
			}
		}
	}
}
