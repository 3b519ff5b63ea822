package authority

import (
	"context"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/store"
)

const (
	// pageBytes bounds how much one message of a stream holds in memory.
	pageBytes = 512 << 10
	// gatherTime is how long a change waits for others to share its message, since
	// each message costs each frontend a sync. A new CRL ends the wait, so a
	// revocation mostly travels with its CRL.
	gatherTime = 50 * time.Millisecond
)

// Snapshot sends a frontend every public record. No transaction is open during send.
func (a *Authority) Snapshot(ctx context.Context, c Caller, send func(*pb.SnapshotResponse) error) error {
	if err := c.Require(pb.Role_ROLE_FRONTEND); err != nil {
		return err
	}
	for cursor := ""; ; {
		page := &pb.SnapshotResponse{}
		if err := a.db.View(ctx, func(v *state.View) error {
			head := v.Head()
			page.Position = &pb.Position{Revision: head.Revision, Hash: head.Hash}
			page.EpochId = v.Epoch().GetId()
			page.Records, cursor = v.Records(cursor, pageBytes)
			return nil
		}); err != nil {
			return err
		}
		if err := send(page); err != nil || len(page.GetRecords()) == 0 {
			return err
		}
	}
}

// Follow sends a frontend the log after a revision, and the CRLs as they change, until ctx ends.
func (a *Authority) Follow(ctx context.Context, c Caller, revision uint64, send func(*pb.WatchResponse) error) error {
	if err := c.Require(pb.Role_ROLE_FRONTEND); err != nil {
		return err
	}
	var generation uint64
	for {
		changed, trustChanged := a.db.Changed(), a.db.TrustChanged()
		page := &pb.WatchResponse{}
		if err := a.db.View(ctx, func(v *state.View) error {
			page.Entries, page.HeadRevision = v.Entries(revision, pageBytes), v.Head().Revision
			if a.Trust().Generation > generation {
				page.Crls = v.CRLs()
			}
			return nil
		}); err != nil {
			return err
		}
		if len(page.GetEntries()) > 0 || page.GetCrls() != nil {
			if err := send(page); err != nil {
				return err
			}
			revision, generation = revision+uint64(len(page.GetEntries())), max(generation, page.GetCrls().GetGeneration())
		}
		if revision < page.GetHeadRevision() {
			continue
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
		select {
		case <-trustChanged:
		case <-time.After(gatherTime):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// CheckPosition returns a Conflict if a replica at p has followed another history.
func (a *Authority) CheckPosition(ctx context.Context, p *pb.Position) error {
	return a.db.View(ctx, func(v *state.View) error {
		if v.Passed(store.Position{Revision: p.GetRevision(), Hash: p.GetHash()}) {
			return nil
		}
		return errkind.Conflict.Errorf("the replica is at change %d of a history that this authority, now at change %d, does not have; "+
			"if the authority's store was put back from a copy, put the newer one back, or use `fleetpki restore`, which frontends follow", p.GetRevision(), v.Head().Revision)
	})
}
