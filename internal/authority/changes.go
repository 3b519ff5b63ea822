package authority

import (
	"context"
	"fmt"

	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/state"
)

// Revision returns how far the log has got.
func (a *Authority) Revision(ctx context.Context) (uint64, error) {
	return state.Read(ctx, a.db, func(v *state.View) uint64 { return v.Head().Revision })
}

// FollowChanges visits each change after a revision, and those yet to come, until ctx ends.
// No transaction is open during visit.
func (a *Authority) FollowChanges(ctx context.Context, after uint64, visit func(revision uint64, change *pb.Change) error) error {
	for {
		changed := a.db.Changed()
		entries, err := state.Read(ctx, a.db, func(v *state.View) []*pb.LogEntry { return v.Entries(after, pageBytes) })
		if err != nil {
			return err
		}
		for _, entry := range entries {
			change := &pb.Change{}
			if err := proto.Unmarshal(entry.GetChange(), change); err != nil {
				return fmt.Errorf("%w: log entry %d: %w", state.ErrDamaged, entry.GetRevision(), err)
			}
			if err := visit(entry.GetRevision(), change); err != nil {
				return err
			}
			after = entry.GetRevision()
		}
		if len(entries) > 0 {
			continue
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
