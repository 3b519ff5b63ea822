package recovery

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/admission"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

// Losses lists a page of what is yet to be settled.
func (rec *Recovery) Losses(ctx context.Context, c commit.Caller, r *pb.ListLossesRequest) (*pb.ListLossesResponse, error) {
	if err := c.RequireFullReader(); err != nil {
		return nil, err
	}
	return state.Read(ctx, rec.db, func(v *state.View) *pb.ListLossesResponse {
		reply := &pb.ListLossesResponse{}
		var page []*pb.OpenLoss
		page, reply.More = rec.Page(v, r)
		for _, l := range page {
			reply.Losses = append(reply.Losses, Describe(l))
		}
		reply.SettledBefore = r.GetName() != "" && len(historySinceRestore(v, r.GetName(), pb.Action_ACTION_SETTLED)) > 0
		return reply
	})
}

// Page returns the open losses that a request asks for, and 1 if there are more.
func (rec *Recovery) Page(v *state.View, r *pb.ListLossesRequest) (page []*pb.OpenLoss, more uint64) {
	for l := range v.OpenLosses(r.GetName(), r.GetAfter()) {
		if !v.StillOpen(l, rec.clock.Earliest()) {
			continue
		}
		if len(page) == rpc.MaxTargets {
			return page, 1
		}
		page = append(page, l)
	}
	return page, 0
}

// Describe returns a loss as an admin sees it.
func Describe(l *pb.OpenLoss) *pb.ReportedLoss {
	loss := l.GetLoss()
	view := &pb.ReportedLoss{Id: state.OpenLossID(loss), Name: state.LossName(loss), State: state.LossState(loss), Frontends: l.GetFrontends()}
	if i := loss.GetIssuance(); i != nil {
		view.Kind, view.Serial = state.KindOfRole[i.GetGrant().GetRole()], state.FormatSerial(i.GetSerial())
	} else {
		view.Kind, view.Fingerprint = pb.Kind_KIND_SALT, keystore.Fingerprint(loss.GetKey().GetText())
	}
	return view
}

// Warnings words the first losses that are visible to a caller.
func (rec *Recovery) Warnings(v *state.View, visible func(pb.Kind, string) bool) (warnings []*pb.Warning) {
	page, more := rec.Page(v, nil)
	for _, l := range page {
		if view := Describe(l); visible(view.GetKind(), view.GetName()) {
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

// Settle decides again what a restore lost, or lets it stay lost. An id that is
// no longer listed has been settled already.
func (rec *Recovery) Settle(ctx context.Context, c commit.Caller, r *pb.SettleRequest) (*pb.SettleResponse, error) {
	if err := c.RequireFullAdmin(); err != nil {
		return nil, err
	}
	if len(r.GetIds()) > rpc.MaxTargets {
		return nil, errkind.Invalid.Errorf("settle at most %d losses at a time", rpc.MaxTargets)
	}
	var reply *pb.SettleResponse
	if _, err := rec.commit.Change(ctx, c, func(tx *state.Tx) error {
		reply = &pb.SettleResponse{}
		for _, id := range slices.Sorted(slices.Values(r.GetIds())) {
			l := tx.OpenLossByID(id)
			if l == nil || !tx.StillOpen(l, tx.Earliest()) {
				continue
			}
			view := Describe(l)
			if err := rec.settle(tx, c, l, view, r.GetLetStand()); err != nil {
				reply.Refusals = append(reply.Refusals, fmt.Sprintf("%q: %v", view.GetName(), err))
				continue
			}
			tx.CloseLoss(l.GetLoss())
			reply.Settled = append(reply.Settled, view)
		}
		return nil
	}); err != nil {
		return nil, err
	}
	return reply, rec.signer.RefreshCRLs(ctx)
}

func (rec *Recovery) settle(tx *state.Tx, c commit.Caller, l *pb.OpenLoss, view *pb.ReportedLoss, letStand bool) error {
	loss, i := l.GetLoss(), l.GetLoss().GetIssuance()
	detail := fmt.Sprintf("a restore lost that it was %s; decided again", display.Word(view.GetState()))
	_, taken := state.Claims(tx.Minion(view.GetName())).Accepted()
	switch withdrawn := withdrawnSince(&tx.View, loss); {
	case i != nil && withdrawn != nil:
		withdrawLate(tx, loss, withdrawn)
		return nil
	case letStand && c.Peer.Issuance != nil && slices.Equal(c.Peer.Issuance.GetSerial(), i.GetSerial()):
		return errors.New("an admin cannot lift its own revocation; ask another")
	case letStand:
		detail = fmt.Sprintf("a restore lost that it was %s; let stand", display.Word(view.GetState()))
		if l.GetHeldSince() != nil && (!taken || l.GetHeldFrom() != pb.State_STATE_ACCEPTED) {
			putLostKey(tx, loss, l.GetHeldFrom(), "no longer held back")
		}
		// A host's certificate that is to work again must be open to a later revocation.
		if i.GetRevocation() != nil && view.GetKind() == pb.Kind_KIND_PUPPET && !tx.Knows(loss) {
			tx.PutIssuance(&pb.Issuance{IssuerId: i.GetIssuerId(), Serial: i.GetSerial(), Grant: i.GetGrant(), NotAfter: i.GetNotAfter()})
		}
	case i.GetRevocation() != nil:
		rec.revokeAgain(tx, i, detail)
		return nil
	case i != nil:
		putOnRecord(tx, loss)
	case !state.IsRevocation(loss) && (taken || withdrawn != nil):
		return errors.New("another key is accepted under this id, or was revoked or cleaned since the restore; use --let-stand, " +
			"and if this key is the right one, give it to `fleetpki accept --fingerprint` once the minion has offered it")
	case !state.IsRevocation(loss) && tx.Compromised(loss.GetKey().GetIdentity()):
		return errors.New("this key was revoked as compromised; use --let-stand, and give the minion a new key")
	case !state.IsRevocation(loss):
		how := "by a decision that a restore lost"
		if rule := loss.GetKey().GetTerms().GetPolicyRule(); rule != "" {
			how = "by the rule " + rule + ", before a restore"
		}
		putLostKey(tx, loss, pb.State_STATE_ACCEPTED, how)
	case loss.GetKey().GetState() == pb.State_STATE_UNSPECIFIED && loss.GetOnRecord():
		putLostKey(tx, loss, pb.State_STATE_UNSPECIFIED, "")
	default:
		// A frontend's word that the key had leaked counts only now that an admin has confirmed it.
		RejectLostKey(tx, loss, loss.GetKey().GetCompromised(), "")
	}
	tx.Log(&pb.Event{Action: pb.Action_ACTION_SETTLED, Kind: view.GetKind(), Name: view.GetName(), Serial: view.GetSerial(), Fingerprint: view.GetFingerprint(), Detail: detail})
	return nil
}

// putOnRecord also serves the certificate for its name, unless a newer one is.
func putOnRecord(tx *state.Tx, loss *pb.Loss) {
	name, began := state.LossName(loss), tx.Epoch().GetBegan().AsTime()
	for _, i := range tx.IssuedTo(pb.Role_ROLE_AGENT, name) {
		// A replacement missed this certificate only because no frontend had told of it yet.
		// An earlier release marked a revocation that it had only repeated with a waiver.
		if r := i.GetRevocation(); r != nil && !r.GetTime().AsTime().Before(began) && !tx.Waived(&pb.Loss{Issuance: i}) {
			tx.Revoke(loss.GetIssuance(), r.GetReason())
			return
		}
	}
	tx.PutIssuance(loss.GetIssuance())
	host := tx.Host(name)
	held, heldErr := x509.ParseCertificate(host.GetCertificate())
	if cert, err := x509.ParseCertificate(loss.GetCertificate()); err == nil && (heldErr != nil || host.GetRevoked() || !held.NotBefore.After(cert.NotBefore)) {
		tx.PutHost(&pb.Host{Name: name, Certificate: cert.Raw, Since: timestamppb.New(tx.Now())})
	}
}

// RejectLostKey puts the Salt key of a loss on record as rejected, and perhaps as compromised.
func RejectLostKey(tx *state.Tx, loss *pb.Loss, compromised bool, detail string) {
	putLostKey(tx, loss, pb.State_STATE_REJECTED, detail)
	if minion := tx.Minion(loss.GetMinionId()); compromised {
		state.FindKey(minion, loss.GetKey().GetIdentity()).Compromised = true
		tx.PutMinion(minion)
	}
}

// putLostKey gives the Salt key of a loss a state, or with none removes it. To accept a key rejects the others.
func putLostKey(tx *state.Tx, loss *pb.Loss, to pb.State, detail string) {
	minion, key := tx.Minion(loss.GetMinionId()), loss.GetKey()
	claims := slices.DeleteFunc(state.Claims(minion), func(claim keystore.Claim) bool { return claim.Identity == key.GetIdentity() })
	for i := range claims {
		if to == pb.State_STATE_ACCEPTED {
			claims[i].State = keystore.Rejected
		}
	}
	if to != pb.State_STATE_UNSPECIFIED {
		text := cmp.Or(state.FindKey(minion, key.GetIdentity()).GetText(), key.GetText())
		claims = append(claims, state.Claims(&pb.Minion{Keys: []*pb.SaltKey{{Identity: key.GetIdentity(), Text: text, State: to}}})...)
	}
	next := tx.WithClaims(loss.GetMinionId(), minion, claims)
	if accepted := state.AcceptedKey(next); to == pb.State_STATE_ACCEPTED && key.GetRule() != "" {
		accepted.Rule, accepted.Terms = key.GetRule(), key.GetTerms()
		// A rule or a token took the id from the key that is named as replaced, and from all that the backup has
		// as rejected. Without the new key's date those would pass for keys that an admin turned away, and bar the id.
		for _, other := range next.GetKeys() {
			inBackup := !other.GetSince().AsTime().After(tx.Epoch().GetBackupTime().AsTime())
			if admission.Automatic(accepted) && (inBackup || other.GetIdentity() == loss.GetReplacedIdentity() && !other.GetCompromised()) {
				other.Since = accepted.GetSince()
			}
		}
	}
	events := state.KeyEvents(minion, next)
	if len(events) > 0 {
		tx.PutMinion(next)
	}
	for _, event := range events {
		if to == pb.State_STATE_REJECTED && !state.IsRevocation(loss) {
			// The key had been admitted, which tells it from one that was only offered.
			event.Action = pb.Action_ACTION_REVOKED
		}
		event.Detail = cmp.Or(detail, event.GetDetail())
		tx.Log(event)
	}
}

// CloseDecided settles the losses of the Salt keys that an admin decides on in the usual way, so that
// no later `settle` undoes that decision. minion is as it was before, and claims are its new ones.
func CloseDecided(tx *state.Tx, minion *pb.Minion, claims keystore.Claims, fingerprint string) (settled bool) {
	for _, l := range slices.Collect(tx.OpenLosses(minion.GetId(), "")) {
		loss := l.GetLoss()
		key := state.FindKey(minion, loss.GetKey().GetIdentity())
		// To accept what is accepted is no answer to a revocation that the admin may not have seen.
		accepted, _ := claims.Accepted()
		overlooked := state.IsRevocation(loss) && l.GetHeldSince() == nil && accepted.Identity == key.GetIdentity()
		if key != nil && NamesKey(fingerprint, key) && !overlooked {
			tx.CloseLoss(loss)
			tx.Log(state.KeyEvent(pb.Action_ACTION_SETTLED, minion.GetId(), key, "decided anew after a restore"))
			settled = true
		}
	}
	return settled
}

// Prune drops a page of the losses that other decisions have settled, such as autosign's.
func (rec *Recovery) Prune(ctx context.Context) {
	settled, err := state.Read(ctx, rec.db, func(v *state.View) (settled []*pb.Loss) {
		for l := range v.OpenLosses("", "") {
			// Nothing is dropped by the clock, which may be wrong.
			if len(settled) < rpc.MaxTargets && !v.StillOpen(l, time.Time{}) {
				settled = append(settled, l.GetLoss())
			}
		}
		return settled
	})
	if len(settled) > 0 {
		_, err = rec.commit.Change(ctx, commit.Itself, func(tx *state.Tx) error {
			for _, loss := range settled {
				if l := tx.OpenLoss(loss); l != nil && !tx.StillOpen(l, time.Time{}) {
					tx.CloseLoss(loss)
				}
			}
			return nil
		})
	}
	if err != nil && ctx.Err() == nil {
		rec.commit.Log.Warn("cannot drop the losses that are settled, and will try again in a minute", "error", err)
	}
}

// NamesKey reports whether a decision with this fingerprint, or with none, is about a key.
func NamesKey(fingerprint string, key *pb.SaltKey) bool {
	return slices.Contains([]string{"", key.GetIdentity(), textfile.BareDigest(keystore.Fingerprint(key.GetText()))}, textfile.BareDigest(fingerprint))
}

// withdrawnSince returns the withdrawal that has reached the host of a lost key or certificate, or nil.
func withdrawnSince(v *state.View, loss *pb.Loss) *pb.Withdrawal {
	switch {
	case state.LossState(loss) == pb.State_STATE_ACCEPTED:
		return v.Withdrawal(pb.Kind_KIND_SALT, loss.GetMinionId())
	case loss.GetIssuance().GetGrant().GetRole() == pb.Role_ROLE_AGENT && !v.Knows(loss):
		return v.Withdrawal(pb.Kind_KIND_PUPPET, state.LossName(loss))
	}
	return nil
}

// withdrawLate applies a withdrawal to a loss that was reported after it.
func withdrawLate(tx *state.Tx, loss *pb.Loss, w *pb.Withdrawal) {
	const detail = "a restore lost it, and an admin has revoked or cleaned its name since"
	if i := loss.GetIssuance(); i != nil {
		tx.Revoke(i, w.GetReason())
		logReapplied(tx, i, detail)
	} else {
		// A rejected key would keep the id taken, which a clean has freed.
		if !w.GetClean() {
			RejectLostKey(tx, loss, w.GetReason() == state.ReasonKeyCompromise, "")
		}
		tx.Log(state.KeyEvent(pb.Action_ACTION_SETTLED, loss.GetMinionId(), loss.GetKey(), detail))
	}
	tx.CloseLoss(loss)
}
