package authority

import (
	"context"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/feed"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
)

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
