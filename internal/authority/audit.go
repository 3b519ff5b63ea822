package authority

import (
	"context"
	"errors"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/feed"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/glob"
	"github.com/fleetpki/fleetpki/internal/state"
)

var errEndOfTrail = errors.New("the end of the trail")

// Trail sends the events that match, oldest first.
func (a *Authority) Trail(ctx context.Context, c Caller, r *pb.TrailRequest, send func([]*pb.HistoryItem) error) error {
	if err := c.RequireReader(); err != nil {
		return err
	}
	head, err := a.feed.Revision(ctx)
	if err != nil || head <= r.GetAfterRevision() && !r.GetFollow() {
		return err
	}
	var page []*pb.HistoryItem
	err = a.feed.FollowChanges(ctx, r.GetAfterRevision(), func(revision uint64, change *pb.Change) error {
		page = append(page, state.HistoryItems(revision, change, func(event *pb.Event) bool { return onTrail(r, change, event) && maySee(c, event) })...)
		if len(page) >= listPage || revision >= head && len(page) > 0 {
			if err := send(page); err != nil {
				return err
			}
			page = nil
		}
		if revision >= head && !r.GetFollow() {
			return errEndOfTrail
		}
		return nil
	})
	if errors.Is(err, errEndOfTrail) {
		return nil
	}
	return err
}

func maySee(c Caller, event *pb.Event) bool {
	return !c.Limited() || event.GetName() != "" && event.GetKind() != pb.Kind_KIND_UNSPECIFIED && mayReach(c, event.GetKind(), event.GetName()) == nil
}

func onTrail(r *pb.TrailRequest, change *pb.Change, event *pb.Event) bool {
	name, at := event.GetName(), change.GetTime().AsTime()
	return (r.GetPattern() == "" || name == r.GetPattern() || name != "" && glob.Match(r.GetPattern(), name)) &&
		(r.GetKind() == pb.Kind_KIND_UNSPECIFIED || r.GetKind() == event.GetKind()) &&
		(r.GetActor() == "" || r.GetActor() == change.GetActor().GetName()) &&
		(r.GetSince() == nil || !at.Before(r.GetSince().AsTime())) &&
		(r.GetUntil() == nil || at.Before(r.GetUntil().AsTime()))
}

// Verify checks the hash chain and the store's invariants, while changes go on.
func (a *Authority) Verify(ctx context.Context, c Caller, anchor *pb.Position) (*pb.VerifyResponse, error) {
	if err := c.RequireFullReader(); err != nil {
		return nil, err
	}
	if !a.verifying.TryLock() {
		return nil, errkind.Exhausted.Errorf("the store is already being verified; try again when that has ended")
	}
	defer a.verifying.Unlock()
	return a.db.Verify(ctx, string(a.dir), anchor)
}

// Export sends the public records of one kind a page at a time, once it has
// logged that it will. No transaction is open during send.
func (a *Authority) Export(ctx context.Context, c Caller, kind pb.Kind, send func(*pb.ExportResponse) error) error {
	if err := c.RequireFullAdmin(); err != nil {
		return err
	}
	if kind != pb.Kind_KIND_PUPPET && kind != pb.Kind_KIND_SALT {
		return errkind.Invalid.Errorf("an export is of one kind; ask for puppet or salt")
	}
	if _, err := a.commit.Change(ctx, c, func(tx *state.Tx) error {
		tx.Log(&pb.Event{Action: pb.Action_ACTION_EXPORTED, Kind: kind})
		return nil
	}); err != nil {
		return err
	}
	if err := a.exportPages(ctx, kind, send); err != nil || kind == pb.Kind_KIND_SALT {
		return err
	}
	// The CRLs come last, so that they hold every revocation that the records showed.
	if err := a.signer.RefreshCRLs(ctx); err != nil {
		return err
	}
	last, err := state.Read(ctx, a.db, func(v *state.View) *pb.ExportResponse {
		return &pb.ExportResponse{Crls: v.CRLs(), Revision: v.Head().Revision}
	})
	if err != nil {
		return err
	}
	return send(last)
}

func (a *Authority) exportPages(ctx context.Context, kind pb.Kind, send func(*pb.ExportResponse) error) error {
	for cursor := ""; ; {
		page, err := state.Read(ctx, a.db, func(v *state.View) *pb.ExportResponse {
			page := &pb.ExportResponse{Revision: v.Head().Revision}
			page.Records, cursor = v.RecordsOf(kind, cursor, feed.PageBytes)
			return page
		})
		if err != nil || len(page.GetRecords()) == 0 {
			return err
		}
		if err := send(page); err != nil {
			return err
		}
	}
}
