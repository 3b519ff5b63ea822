package puppetmirror

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/proxy/internal/retry"
)

const (
	queuePoll    = 100 * time.Millisecond
	queueTimeout = 5 * time.Second
	// turnRenewal is well within the half minute after which the authority drops a place.
	turnRenewal = 4 * time.Second
	// slot is the time that each compiler gets when the authority gives no turns.
	slot = 20 * time.Second
)

// turn is this compiler's leave to go down, which no other has meanwhile.
type turn struct {
	// end passes the turn on, and abandon lets it lapse. Only the first call of either counts.
	end, abandon func()
}

func (r *reloader) queue(ctx context.Context, leave bool) ([]string, error) {
	ctx, cancel := context.WithTimeout(ctx, queueTimeout)
	defer cancel()
	reply, err := r.opts.Upstream.QueueReload(ctx, &pb.QueueReloadRequest{Leave: leave})
	return reply.GetAhead(), err
}

// awaitTurn returns once this compiler may reload, or ctx has ended. An authority
// that is away, or too old to know of turns, holds a reload back only for this compiler's slot.
func (r *reloader) awaitTurn(ctx context.Context) turn {
	var deadline time.Time
	for ctx.Err() == nil {
		ahead, err := r.queue(ctx, false)
		pause := queuePoll
		if err == nil {
			if len(ahead) == 0 {
				break
			}
			deadline = time.Time{}
			r.explain(pendingCheck, fmt.Errorf("the compiler waits for its turn to reload, after %.200s", strings.Join(ahead, ", ")))
		} else {
			if deadline.IsZero() {
				deadline = time.Now().Add(r.slotDelay(ctx, err))
			}
			if !time.Now().Before(deadline) {
				break
			}
			pause = time.Second
			r.explain(pendingCheck, fmt.Errorf("the compiler waits for its turn to reload, which is at %s since the authority gives out none: %w", deadline.UTC().Format("15:04:05 UTC"), err))
		}
		retry.Sleep(ctx, pause)
	}
	return r.keepTurn(ctx)
}

// slotDelay orders the compilers by name, which each can do from its replica alone.
func (r *reloader) slotDelay(ctx context.Context, cause error) time.Duration {
	var others []string
	_ = r.opts.Replica.View(ctx, func(v *state.View) error { // Without a replica, it goes first.
		others = slices.DeleteFunc(v.Holders(pb.Role_ROLE_FRONTEND), func(name string) bool {
			live := slices.ContainsFunc(v.IssuedTo(pb.Role_ROLE_FRONTEND, name), func(i *pb.Issuance) bool { return state.IsLive(i, r.opts.Now()) })
			return name == r.opts.Name || !live || v.Host(name).GetCertificate() == nil
		})
		return nil
	})
	rank, _ := slices.BinarySearch(others, r.opts.Name)
	if len(others) > 0 && errkind.Of(cause) == errkind.Unavailable {
		rank++ // Another may have begun its turn just before the outage.
	}
	return time.Duration(rank) * slot
}

// keepTurn renews the turn in the background.
func (r *reloader) keepTurn(ctx context.Context) turn {
	keeping, cancel := context.WithCancel(ctx)
	var keeper sync.WaitGroup
	keeper.Go(func() {
		for retry.Sleep(keeping, turnRenewal) {
			// A reload that has begun cannot be taken back, whatever the answer. The call
			// is not cut short by the turn's end, or it could arrive after the farewell.
			_, _ = r.queue(ctx, false)
		}
	})
	var once sync.Once
	finish := func(leave bool) {
		once.Do(func() {
			cancel()
			keeper.Wait()
			if leave {
				_, _ = r.queue(context.WithoutCancel(ctx), true) // Otherwise it lapses.
			}
		})
	}
	return turn{end: func() { finish(true) }, abandon: func() { finish(false) }}
}
