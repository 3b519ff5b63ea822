package worker

import (
	"context"
	"math/rand/v2"
	"time"
)

const firstDelay = 100 * time.Millisecond

// Backoff doubles its delay up to Max.
type Backoff struct {
	Max   time.Duration
	delay time.Duration
}

// Next returns how long to wait after one more failure.
func (b *Backoff) Next() time.Duration {
	b.delay = min(max(2*b.delay, firstDelay), b.Max)
	return Jitter(b.delay)
}

// Reset returns to the shortest delay.
func (b *Backoff) Reset() { b.delay = 0 }

// Jitter shortens d by up to half, so that frontends which lost the authority
// together do not come back together.
func Jitter(d time.Duration) time.Duration {
	return d - rand.N(d/2+1) //nolint:gosec // Timing needs no secrecy.
}

// Sleep waits for d, and reports false if ctx ended first.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
