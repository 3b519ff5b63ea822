package feed

import (
	"context"
	"fmt"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/signer"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/store"
)

const (
	// PageBytes bounds how much one message of a stream holds in memory.
	PageBytes = 512 << 10
	// gatherTime is how long a change waits for others to share its message, since
	// each message costs each frontend a sync. A new CRL ends the wait, so a
	// revocation mostly travels with its CRL.
	gatherTime = 50 * time.Millisecond
	// signingTime is how much longer a revocation waits for its CRL, which spares each frontend a second sync.
	signingTime = 150 * time.Millisecond
)

// Feed is an authority's side of the link to its frontends. It is safe for concurrent use.
type Feed struct {
	db     *state.DB
	clock  *commit.Clock
	signer *signer.Signer
	board  board
	// redialed is when every frontend that runs has had time to call after a restore.
	redialed time.Time
}

// New returns a feed, which broadcasts on news whatever a frontend tells it. If nothing has
// happened in v since a restore, it says nothing about the fleet for redialTime.
func New(v *state.View, m *commit.Committer, s *signer.Signer, news *flow.Signal, redialTime time.Duration) *Feed {
	f := &Feed{db: m.DB, clock: m.Clock, signer: s, board: board{rows: map[string]*frontendRow{}, news: news}}
	if epoch := v.Epoch(); epoch != nil && v.HeadTime().Equal(epoch.GetBegan().AsTime()) {
		f.redialed = time.Now().Add(redialTime)
	}
	return f
}

// Snapshot sends a frontend every public record. No transaction is open during send.
func (f *Feed) Snapshot(ctx context.Context, c commit.Caller, send func(*pb.SnapshotResponse) error) error {
	if err := c.Require(pb.Role_ROLE_FRONTEND); err != nil {
		return err
	}
	for cursor := ""; ; {
		page := &pb.SnapshotResponse{}
		if err := f.db.View(ctx, func(v *state.View) error {
			head := v.Head()
			page.Position = &pb.Position{Revision: head.Revision, Hash: head.Hash}
			page.EpochId = v.Epoch().GetId()
			page.Records, cursor = v.Records(cursor, PageBytes)
			return nil
		}); err != nil {
			return err
		}
		if err := send(page); err != nil || len(page.GetRecords()) == 0 {
			return err
		}
	}
}

// Follow sends a frontend the log after the position that it asks for, and the CRLs as they change, until ctx ends.
func (f *Feed) Follow(ctx context.Context, c commit.Caller, r *pb.WatchRequest, send func(*pb.WatchResponse) error) error {
	if err := c.Require(pb.Role_ROLE_FRONTEND); err != nil {
		return err
	}
	revision, held := r.GetAfter().GetRevision(), r.GetHeldCrls()
	var generation uint64
	for {
		changed, trustChanged := f.db.Changed(), f.db.TrustChanged()
		page := &pb.WatchResponse{}
		if err := f.db.View(ctx, func(v *state.View) error {
			page.Entries, page.HeadRevision = v.Entries(revision, PageBytes), v.Head().Revision
			switch {
			case f.db.Trust().Generation <= generation:
			case held == nil: // An earlier release knows no pages.
				page.Crls = v.CRLs()
			default:
				page.Crls, page.CrlPages = v.CRLsFor(held)
				held = page.GetCrls()
			}
			return nil
		}); err != nil {
			return err
		}
		if len(page.GetEntries()) > 0 || page.GetCrls() != nil {
			if err := sendInParts(page, send); err != nil {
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
			f.awaitSigning(ctx, trustChanged)
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// awaitSigning waits a moment for a CRL, if one is being signed here.
func (f *Feed) awaitSigning(ctx context.Context, trustChanged <-chan struct{}) {
	if !f.signer.Refreshing() {
		return
	}
	select {
	case <-trustChanged:
	case <-time.After(signingTime):
	case <-ctx.Done():
	}
}

// sendInParts sends most pages of a whole CRL ahead of their message, so that the authority
// does not hold a copy of a long list for each frontend.
func sendInParts(message *pb.WatchResponse, send func(*pb.WatchResponse) error) error {
	const pagesAtOnce = 6
	for ; len(message.GetCrlPages()) > pagesAtOnce; message.CrlPages = message.GetCrlPages()[pagesAtOnce:] {
		if err := send(&pb.WatchResponse{CrlPages: message.GetCrlPages()[:pagesAtOnce]}); err != nil {
			return err
		}
	}
	return send(message)
}

// CheckPosition returns a Conflict if a replica at p has followed another history.
func (f *Feed) CheckPosition(ctx context.Context, p *pb.Position) error {
	return f.db.View(ctx, func(v *state.View) error {
		if v.Passed(store.Position{Revision: p.GetRevision(), Hash: p.GetHash()}) {
			return nil
		}
		return errkind.Conflict.Errorf("the replica is at change %d of a history that this authority, now at change %d, does not have; "+
			"if the authority's store was put back from a copy, put the newer one back, or use `fleetpki restore`, which frontends follow", p.GetRevision(), v.Head().Revision)
	})
}

// Revision returns how far the log has got.
func (f *Feed) Revision(ctx context.Context) (uint64, error) {
	return state.Read(ctx, f.db, func(v *state.View) uint64 { return v.Head().Revision })
}

// FollowChanges visits each change after a revision, and those yet to come, until ctx ends.
func (f *Feed) FollowChanges(ctx context.Context, after uint64, visit func(revision uint64, change *pb.Change) error) (err error) {
	for {
		changed := f.db.Changed()
		if after, err = f.EachChange(ctx, after, visit); err != nil {
			return err
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// EachChange visits each change after a revision, and returns the last one's. No transaction is open during visit.
func (f *Feed) EachChange(ctx context.Context, after uint64, visit func(revision uint64, change *pb.Change) error) (uint64, error) {
	for {
		entries, err := state.Read(ctx, f.db, func(v *state.View) []*pb.LogEntry { return v.Entries(after, PageBytes) })
		if err != nil || len(entries) == 0 {
			return after, err
		}
		for _, entry := range entries {
			change := &pb.Change{}
			if err := proto.Unmarshal(entry.GetChange(), change); err != nil {
				return after, fmt.Errorf("%w: log entry %d: %w", state.ErrDamaged, entry.GetRevision(), err)
			}
			if err := visit(entry.GetRevision(), change); err != nil {
				return after, err
			}
			after = entry.GetRevision()
		}
	}
}
