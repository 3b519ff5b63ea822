package feed

import (
	"context"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/state"
)

const (
	// placeLease is how long a place outlasts a frontend that died. Its compiler
	// may be in mid-reload, and Puppet Server needs about that long to come back.
	placeLease = 30 * time.Second
	// placeRenewal spares the store a write for each of a waiting frontend's calls.
	placeRenewal = 3 * time.Second
	// longestReload is more than a frontend allows itself, and bounds one that misbehaves.
	longestReload = 6 * time.Minute
)

// QueueReload has compilers reload one at a time, in the order in which they
// asked, so that a pool never goes down at once. It gives the caller a place, or
// renews or removes the one it has, and returns the frontends that are ahead.
//
// The queue is in the store, so that it outlives a restart and all authorities
// of a database share it. It is no decision, and so stays out of the log.
func (f *Feed) QueueReload(ctx context.Context, c commit.Caller, leave bool) (ahead []string, err error) {
	if err := c.Require(pb.Role_ROLE_FRONTEND); err != nil {
		return nil, err
	}
	name := c.Grant.GetName()
	stored, err := state.Read(ctx, f.db, (*state.View).ReloadQueue)
	if err != nil {
		return nil, err
	}
	queue := advanceQueue(stored, name, leave, f.clock.Now())
	if !slices.EqualFunc(queue.GetPlaces(), stored.GetPlaces(), func(x, y *pb.ReloadQueue_Place) bool { return proto.Equal(x, y) }) {
		if _, err := f.db.Change(ctx, c.Actor(), func(tx *state.Tx) error {
			queue = advanceQueue(tx.ReloadQueue(), name, leave, tx.Now())
			tx.PutReloadQueue(queue)
			return nil
		}); err != nil {
			return nil, err
		}
	}
	for _, place := range queue.GetPlaces() {
		if leave || place.GetFrontend() == name {
			break
		}
		ahead = append(ahead, place.GetFrontend())
	}
	return ahead, nil
}

// advanceQueue returns the queue as it is after a frontend's call.
func advanceQueue(stored *pb.ReloadQueue, name string, leave bool, now time.Time) *pb.ReloadQueue {
	// A time far in the future, left by a clock that was wrong, must not hold the queue up either.
	age := func(t *timestamppb.Timestamp) time.Duration { return now.Sub(t.AsTime()).Abs() }
	places := slices.DeleteFunc(proto.CloneOf(stored).GetPlaces(), func(p *pb.ReloadQueue_Place) bool {
		return age(p.GetRenewed()) > placeLease ||
			p.GetTurnBegan() != nil && age(p.GetTurnBegan()) > longestReload ||
			leave && p.GetFrontend() == name
	})
	switch i := slices.IndexFunc(places, func(p *pb.ReloadQueue_Place) bool { return p.GetFrontend() == name }); {
	case i < 0 && !leave:
		places = append(places, &pb.ReloadQueue_Place{Frontend: name, Renewed: timestamppb.New(now)})
	case i >= 0 && age(places[i].GetRenewed()) > placeRenewal:
		places[i].Renewed = timestamppb.New(now)
	}
	if len(places) > 0 && places[0].GetTurnBegan() == nil {
		places[0].TurnBegan = timestamppb.New(now)
	}
	return &pb.ReloadQueue{Places: places}
}
