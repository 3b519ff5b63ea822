package proxy

import (
	"context"
	"maps"
	"slices"
	"sync"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

// pinger returns those of some minions that answer a Salt master now.
type pinger func(ctx context.Context, ids []string) (alive []string, err error)

func noMaster(context.Context, []string) ([]string, error) {
	return nil, errkind.WithFix("give it its master again, or revoke it if that is gone for good", "it once had a Salt master, and is now started without")
}

// rollCalls answers the authority's questions whether minions are alive here, which another master wants to delete.
// They come with the replies to the lookout's reports, and the answers go with the next.
type rollCalls struct {
	ping  pinger
	pings sync.WaitGroup

	mu sync.Mutex
	// answers is nil for a call that is being worked on.
	answers map[string]*pb.RollAnswer
}

// take begins the calls that are new, and forgets those that are no longer open.
func (r *rollCalls) take(ctx context.Context, open []*pb.RollCall) {
	r.mu.Lock()
	defer r.mu.Unlock()
	known := r.answers
	r.answers = map[string]*pb.RollAnswer{}
	for _, call := range open {
		answer, begun := known[call.GetId()]
		if r.answers[call.GetId()] = answer; !begun {
			r.pings.Go(func() { r.answer(ctx, call) })
		}
	}
}

func (r *rollCalls) answer(ctx context.Context, call *pb.RollCall) {
	alive, err := r.ping(ctx, call.GetMinions())
	answer := &pb.RollAnswer{RollCallId: call.GetId(), Alive: alive}
	if err != nil {
		answer.Failure = err.Error()
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.answers[call.GetId()] = answer
}

// ready returns the answers that the authority is not yet known to have.
func (r *rollCalls) ready() []*pb.RollAnswer {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.DeleteFunc(slices.Collect(maps.Values(r.answers)), func(a *pb.RollAnswer) bool { return a == nil })
}
