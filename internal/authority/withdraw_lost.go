package authority

import (
	"context"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/recovery"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/internal/state"
)

// A withdrawal also ends what a restore lost of a machine. What a frontend has told
// of ends at once. For the rest the withdrawal is noted, and applied when one does.

// lostKeys returns the Salt keys of an id that `settle --redo` would accept.
func lostKeys(v *state.View, id string) []*pb.Loss {
	var lost []*pb.Loss
	for l := range v.OpenLosses(id, "") {
		if loss := l.GetLoss(); loss.GetMinionId() == id && state.LossState(loss) == pb.State_STATE_ACCEPTED && v.StillOpen(l, time.Time{}) {
			lost = append(lost, loss)
		}
	}
	return lost
}

// reachingLost extends a host's rule to its lost Salt keys, and notes the withdrawal.
func (w *withdrawal) reachingLost(decide rule) rule {
	return func(tx *state.Tx, target *pb.Target) verdict {
		for _, loss := range lostKeys(&tx.View, target.GetName()) {
			// Once the key is on record, the rule deals with it like any other, and settles its loss.
			if target.GetKind() == pb.Kind_KIND_SALT && recovery.NamesKey(target.GetFingerprint(), loss.GetKey()) {
				recovery.PutLostKey(tx, loss, pb.State_STATE_REJECTED, "a restore had lost its acceptance")
			}
		}
		v := decide(tx, target)
		if isSuccess(v.result) || target.GetFingerprint() == "" && (v.beside || v.result == pb.Result_RESULT_NOT_FOUND) {
			w.note(tx, target, false)
		}
		return v
	}
}

func (w *withdrawal) note(tx *state.Tx, target *pb.Target, glob bool) {
	tx.PutWithdrawal(&pb.Withdrawal{
		Kind: target.GetKind(), Name: target.GetName(), Glob: glob, AdminPatterns: w.caller.Grant.GetPatterns(), Clean: w.verb == cleaning, Reason: w.reason,
	})
}

// listLost lists what a withdrawal would reach among the losses of a kind.
func (a *Authority) listLost(ctx context.Context, kind pb.Kind, l *listing) error {
	read := func(v *state.View, r state.Range) []*pb.OpenLoss {
		page, _ := a.recovery.Page(v, &pb.ListLossesRequest{After: r.After})
		return page
	}
	id := func(open *pb.OpenLoss) string { return state.OpenLossID(open.GetLoss()) }
	return eachPage(ctx, a.db, state.Range{Limit: rpc.MaxTargets}, read, id, func(string) bool { return true }, func(page []*pb.OpenLoss) error {
		var entries []*pb.Entry
		for _, open := range page {
			loss, view := open.GetLoss(), recovery.Describe(open)
			e := &pb.Entry{
				Name: view.GetName(), Kind: kind, State: view.GetState(), Serial: view.GetSerial(), SerialOnly: kind == pb.Kind_KIND_PUPPET,
				Fingerprint: view.GetFingerprint(), Identity: loss.GetKey().GetIdentity(), Note: "a restore lost it",
			}
			// Until its revocation is settled, a certificate works.
			if kind == pb.Kind_KIND_PUPPET && !loss.GetOnRecord() {
				e.State = pb.State_STATE_SIGNED
			}
			if view.GetKind() == kind && e.GetState() != pb.State_STATE_REVOKED && l.wants(e.GetName()) {
				entries = append(entries, e)
			}
		}
		return l.emit(entries)
	})
}
