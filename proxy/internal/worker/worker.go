package worker

import (
	"context"
	"log/slog"
	"math/rand/v2"
	"sync/atomic"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

// Env is what a frontend gives to each of its parts.
type Env struct {
	// Dir is the frontend's own directory, which it has locked, and Name its name.
	Dir, Name string
	Authority pb.FrontendServiceClient
	Logger    *slog.Logger
	// OnChange is to be called whenever the part's readiness, or its share of the frontend's report, may have changed.
	OnChange func()
}

// SetReady sets a part's flag, and tells of that the first time.
func (e Env) SetReady(ready *atomic.Bool) {
	if !ready.Swap(true) {
		e.OnChange()
	}
}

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

// Await waits until c is sent to or closed, and reports false if ctx ended first.
func Await[T any](ctx context.Context, c <-chan T) bool {
	select {
	case <-ctx.Done():
		return false
	case <-c:
		return true
	}
}
