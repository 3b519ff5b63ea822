package presence

import (
	"context"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/state"
)

// CheckIn stores a statement that the caller has verified, as a sighting and as what the host holds.
func (p *Presence) CheckIn(ctx context.Context, frontend string, said *pb.CheckIn) error {
	now := p.now()
	_, err := p.db.Change(ctx, commit.Itself.Actor(), func(tx *state.Tx) error {
		part := admitted(&tx.View, pb.Kind_KIND_PUPPET, said.GetName())
		if part == nil {
			return nil
		}
		seen := part.sighted(&pb.Sighting{}, frontend, now, now)
		// A replayed statement is older than the one on record, unless that came from a clock that was ahead.
		before := seen.GetHolding().GetTime().AsTime()
		if said.GetHolding() != nil && (said.GetTime().AsTime().After(before) || before.After(now.Add(time.Minute))) {
			seen.Holding = proto.CloneOf(said.GetHolding())
			seen.Holding.Time = said.GetTime()
		}
		tx.PutLastSeen(part.kind, part.name, seen)
		return nil
	})
	return err
}
