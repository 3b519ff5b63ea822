package authority

import (
	"context"
	"fmt"
	"slices"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

// Losses lists a page of what is yet to be settled.
func (a *Authority) Losses(ctx context.Context, c Caller, r *pb.ListLossesRequest) (*pb.ListLossesResponse, error) {
	if err := c.RequireFullAdmin(); err != nil {
		return nil, err
	}
	return state.Read(ctx, a.db, func(v *state.View) *pb.ListLossesResponse {
		reply := &pb.ListLossesResponse{}
		var page []*pb.OpenLoss
		page, reply.More = a.lossPage(v, r)
		for _, l := range page {
			reply.Losses = append(reply.Losses, describeLoss(l))
		}
		reply.SettledBefore = r.GetName() != "" && len(historySinceRestore(v, r.GetName(), pb.Action_ACTION_SETTLED)) > 0
		return reply
	})
}

func (a *Authority) lossPage(v *state.View, r *pb.ListLossesRequest) (page []*pb.OpenLoss, more uint64) {
	for l := range v.OpenLosses(r.GetName(), r.GetAfter()) {
		if !v.StillOpen(l, a.clock.Earliest()) {
			continue
		}
		if len(page) == rpc.MaxTargets {
			return page, 1
		}
		page = append(page, l)
	}
	return page, 0
}

func describeLoss(l *pb.OpenLoss) *pb.ReportedLoss {
	loss := l.GetLoss()
	view := &pb.ReportedLoss{Id: state.OpenLossID(loss), Name: state.LossName(loss), State: state.LossState(loss), Frontends: l.GetFrontends()}
	if i := loss.GetIssuance(); i != nil {
		view.Kind, view.Serial = state.KindOfRole[i.GetGrant().GetRole()], state.FormatSerial(i.GetSerial())
	} else {
		view.Kind, view.Fingerprint = pb.Kind_KIND_SALT, keystore.Fingerprint(loss.GetKey().GetText())
	}
	return view
}

// lossWarnings words the first losses that the caller may see.
func (a *Authority) lossWarnings(v *state.View, c Caller) (warnings []*pb.Warning) {
	page, more := a.lossPage(v, nil)
	for _, l := range page {
		if view := describeLoss(l); mayReach(c, view.GetKind(), view.GetName()) == nil {
			warnings = append(warnings, lossWarning(view, l.GetHeldSince() != nil, v.Epoch().GetBegan().AsTime()))
		}
	}
	if more > 0 {
		warnings = append(warnings, &pb.Warning{
			Kind:  pb.WarningKind_WARNING_KIND_LOSS,
			Cause: "the restore lost more decisions than are shown here",
			Fix:   "`fleetpki settle` lists them all, and `fleetpki settle --redo --all` decides them again",
		})
	}
	return warnings
}

func lossWarning(l *pb.ReportedLoss, held bool, restored time.Time) *pb.Warning {
	subject := fmt.Sprintf("the %s certificate %s of %s", display.Word(l.GetKind()), l.GetSerial(), display.Name(l.GetName()))
	if l.GetKind() == pb.Kind_KIND_SALT {
		subject = fmt.Sprintf("the Salt key %s of %s", l.GetFingerprint(), display.Name(l.GetName()))
	}
	what, effect, redo := "revocation", "only a frontend that remembers this refuses it", "revoke it again"
	switch {
	case held:
		effect = "it is held back on every master"
	case l.GetState() == pb.State_STATE_SIGNED:
		what, effect, redo = "record", "it works but cannot be renewed", "put it on record"
	case l.GetState() == pb.State_STATE_ACCEPTED:
		what, effect, redo = "acceptance", "that minion is shut out", "accept it again"
	}
	return &pb.Warning{
		Kind:  pb.WarningKind_WARNING_KIND_LOSS,
		Cause: fmt.Sprintf("the restore of %s lost the %s of %s (says %s), so %s", restored.Format(time.DateOnly), what, subject, display.Names(l.GetFrontends()), effect),
		Fix:   fmt.Sprintf("%s with `%s`, or settle it with --let-stand", redo, display.Shell("fleetpki", "settle", "--redo", "--", l.GetName())),
	}
}

// historySinceRestore returns a name's events of one action in this epoch.
func historySinceRestore(v *state.View, name string, action pb.Action) []*pb.HistoryItem {
	began := v.Epoch().GetBegan().AsTime()
	return slices.DeleteFunc(v.History(name, rpc.MaxTargets), func(item *pb.HistoryItem) bool {
		return item.GetEvent().GetAction() != action || item.GetTime().AsTime().Before(began)
	})
}
