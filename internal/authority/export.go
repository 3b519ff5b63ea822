package authority

import (
	"context"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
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
	if kind == pb.Kind_KIND_SALT {
		return a.exportPages(ctx, minionPage, send)
	}
	if err := a.exportPages(ctx, puppetPage, send); err != nil {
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

// exportPages sends what read finds after each cursor, until that is nothing.
func (a *Authority) exportPages(ctx context.Context, read func(*state.View, string) ([]*pb.Record, string), send func(*pb.ExportResponse) error) error {
	for cursor := ""; ; {
		page, err := state.Read(ctx, a.db, func(v *state.View) *pb.ExportResponse {
			page := &pb.ExportResponse{Revision: v.Head().Revision}
			page.Records, cursor = read(v, cursor)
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

// puppetPage relies on Salt's being the last of the records.
func puppetPage(v *state.View, cursor string) ([]*pb.Record, string) {
	records, next := v.Records(cursor, pageBytes)
	return slices.DeleteFunc(records, func(r *pb.Record) bool {
		return r.GetChain() == nil && r.GetHost() == nil && r.GetIssuance() == nil
	}), next
}

func minionPage(v *state.View, after string) (records []*pb.Record, next string) {
	for _, minion := range v.Minions(state.Range{After: after, Limit: listPage}) {
		records, next = append(records, &pb.Record{Value: &pb.Record_Minion{Minion: minion}}), minion.GetId()
	}
	return records, next
}
