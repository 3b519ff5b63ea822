package extension

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/proxy/internal/worker"
)

// orderTimeout leaves a ping ten seconds to be published, and ten to be answered.
const orderTimeout = 25 * time.Second

type order struct {
	Number    uint64     `json:"number"`
	Do        string     `json:"do"`
	IDs       []string   `json:"ids,omitempty"`
	Decisions []decision `json:"decisions,omitempty"`
}

// answer without a number is a heartbeat.
type answer struct {
	Number uint64   `json:"number"`
	Error  string   `json:"error"`
	Alive  []string `json:"alive"`
}

// engine is one connection of a master's engine.
type engine struct {
	peer     *lines
	greeting call
	gone     chan struct{}

	mu      sync.Mutex
	last    uint64
	waiting map[uint64]chan answer
}

// attend passes on an engine's answers until it hangs up or falls silent.
func (e *Extension) attend(peer *lines, greeting call) {
	g := &engine{peer: peer, greeting: greeting, gone: make(chan struct{}), waiting: map[uint64]chan answer{}}
	e.update(func(s *status) { s.engines, s.failures = append(slices.Clip(s.engines), g), [2]error{} })
	e.inUse.Store(true)
	defer close(g.gone)
	defer e.update(func(s *status) {
		s.engines = slices.DeleteFunc(slices.Clone(s.engines), func(other *engine) bool { return other == g })
	})
	for {
		var next answer
		if receive(peer, &next) != nil {
			return
		}
		g.mu.Lock()
		if waiter := g.waiting[next.Number]; waiter != nil {
			waiter <- next
			delete(g.waiting, next.Number)
		}
		g.mu.Unlock()
	}
}

var errEngineGone = errors.New("it has stopped")

func (g *engine) carryOut(ctx context.Context, o order) (answer, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, orderTimeout, fmt.Errorf("it has not answered in %s", orderTimeout))
	defer cancel()
	answered := make(chan answer, 1)
	g.mu.Lock()
	g.last++
	o.Number, g.waiting[g.last] = g.last, answered
	g.mu.Unlock()
	defer func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		delete(g.waiting, o.Number)
	}()
	if err := send(g.peer, o); err != nil {
		_ = g.peer.conn.Close() // A part of the line may have been sent.
		return answer{}, errEngineGone
	}
	select {
	case result := <-answered:
		if result.Error != "" {
			return result, errors.New(result.Error)
		}
		return result, nil
	case <-g.gone:
		return answer{}, errEngineGone
	case <-ctx.Done():
		return answer{}, context.Cause(ctx)
	}
}

// Ping publishes test.ping to these minions, and returns those that answered. It waits ten seconds
// for the rest. After an error, nothing is known of any.
func (e *Extension) Ping(ctx context.Context, ids []string) (alive []string, err error) {
	if len(ids) == 0 {
		return nil, nil
	}
	g := e.current().engine()
	if g == nil {
		if !e.opts.Master().Alive {
			return nil, errkind.WithFix("start salt-master", "the Salt master is not running, so it cannot ping minions")
		}
		return nil, errkind.WithFix(e.fixSetup(), "the Salt master cannot be asked to ping minions, since fleetpki's engine is not running in it")
	}
	result, err := g.carryOut(ctx, order{Do: "ping", IDs: ids})
	if err != nil {
		return nil, errkind.WithFix(fixEngine, "the engine in the Salt master could not ping minions: %w", err)
	}
	return result.Alive, nil
}

// Hurry has the engine act on the dropfile that waits, if there is an engine. It does not block.
// The revision is the last one that is in force without that, and blocked says that a block waits for it.
//
// Each new session key has every minion sign in again. So only a person's decision always gets one
// at once. Automation, which may remove keys one by one for hours, gets one in each loop_interval,
// and leaves the others to the master's own round.
func (e *Extension) Hurry(enforced uint64, blocked bool) {
	if e.current().engine() != nil && (blocked || e.byPerson.Load() > enforced || e.unattended.Allow()) {
		flow.Wake(e.hurry)
	}
}

func (e *Extension) rotateWhenHurried(ctx context.Context) {
	for worker.Await(ctx, e.hurry) {
		g := e.current().engine()
		if g == nil {
			continue
		}
		_, err := g.carryOut(ctx, order{Do: "rotate"})
		if e.noteFailure(ctx, rotating, "change the session key", err); err != nil && !errors.Is(err, errEngineGone) {
			flow.Sleep(ctx, retryFailed)
		}
	}
}
