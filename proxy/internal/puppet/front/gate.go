package front

import (
	"context"
	"math"
	"net/http"
	"strings"
	"time"

	"golang.org/x/sync/semaphore"
)

const (
	// drainPatience is how long requests that are under way may put a reload off.
	drainPatience = 30 * time.Second
	everyone      = math.MaxInt64
)

// Gate keeps agents' requests from meeting a reload of the compiler. Puppet Server
// fails them meanwhile, and an agent gives up its run at the first failure.
type Gate struct {
	// A request passes through entry, and keeps its share of inside until it is answered.
	entry, inside *semaphore.Weighted
}

// NewGate returns a gate that is open.
func NewGate() *Gate { return &Gate{semaphore.NewWeighted(1), semaphore.NewWeighted(everyone)} }

// Shut has new requests wait, and returns once those under way are answered, or have had their time.
// The caller must open the gate again, once.
func (g *Gate) Shut(ctx context.Context) (open func()) {
	if g.entry.Acquire(ctx, 1) != nil {
		return func() {}
	}
	draining, cancel := context.WithTimeout(ctx, drainPatience)
	defer cancel()
	if g.inside.Acquire(draining, everyone) == nil {
		g.inside.Release(everyone)
	}
	return func() { g.entry.Release(1) }
}

// enter fails only if the client has gone. A balancer's health check is never kept waiting.
func (g *Gate) enter(r *http.Request) (leave func(), waited bool, err error) {
	if strings.HasPrefix(r.URL.Path, "/status/") {
		return func() {}, false, nil
	}
	if waited = !g.entry.TryAcquire(1); waited {
		if err := g.entry.Acquire(r.Context(), 1); err != nil {
			return nil, true, err
		}
	}
	defer g.entry.Release(1)
	return func() { g.inside.Release(1) }, waited, g.inside.Acquire(r.Context(), 1)
}
