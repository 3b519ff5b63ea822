package authority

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
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

// Settle decides again what a restore lost, or lets it stay lost. An id that is
// no longer listed has been settled already.
func (a *Authority) Settle(ctx context.Context, c Caller, r *pb.SettleRequest) (*pb.SettleResponse, error) {
	if err := c.RequireFullAdmin(); err != nil {
		return nil, err
	}
	if len(r.GetIds()) > rpc.MaxTargets {
		return nil, errkind.Invalid.Errorf("settle at most %d losses at a time", rpc.MaxTargets)
	}
	var reply *pb.SettleResponse
	if _, err := a.commit.Change(ctx, c, func(tx *state.Tx) error {
		reply = &pb.SettleResponse{}
		for _, id := range slices.Sorted(slices.Values(r.GetIds())) {
			l := tx.OpenLossByID(id)
			if l == nil || !tx.StillOpen(l, tx.Earliest()) {
				continue
			}
			view := describeLoss(l)
			if err := a.settle(tx, c, l, view, r.GetLetStand()); err != nil {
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
	return reply, a.signer.RefreshCRLs(ctx)
}

func (a *Authority) settle(tx *state.Tx, c Caller, l *pb.OpenLoss, view *pb.ReportedLoss, letStand bool) error {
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
		a.revokeAgain(tx, i, detail)
		return nil
	case i != nil:
		putOnRecord(tx, loss)
	case !state.IsRevocation(loss) && (taken || withdrawn != nil):
		return errors.New("another key is accepted under this id, or was revoked or cleaned since the restore; use --let-stand, " +
			"and if this key is the right one, give it to `fleetpki accept --fingerprint` once the minion has offered it")
	case !state.IsRevocation(loss):
		putLostKey(tx, loss, pb.State_STATE_ACCEPTED, "")
	case loss.GetKey().GetState() == pb.State_STATE_UNSPECIFIED && loss.GetOnRecord():
		putLostKey(tx, loss, pb.State_STATE_UNSPECIFIED, "")
	default:
		putLostKey(tx, loss, pb.State_STATE_REJECTED, "")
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
	events := state.KeyEvents(minion, next)
	if len(events) > 0 {
		tx.PutMinion(next)
	}
	for _, event := range events {
		if to == pb.State_STATE_REJECTED && !state.IsRevocation(loss) {
			// The key had been admitted, which tells it from a stranger's.
			event.Action = pb.Action_ACTION_REVOKED
		}
		event.Detail = cmp.Or(detail, event.GetDetail())
		tx.Log(event)
	}
}

// closeDecided settles the losses of the Salt keys that an admin decides on in the usual way, so that
// no later `settle` undoes that decision. It comes before the minion is given its new claims.
func closeDecided(tx *state.Tx, minion *pb.Minion, claims keystore.Claims, fingerprint string) (settled bool) {
	for _, l := range slices.Collect(tx.OpenLosses(minion.GetId(), "")) {
		loss := l.GetLoss()
		key := state.FindKey(minion, loss.GetKey().GetIdentity())
		// To accept what is accepted is no answer to a revocation that the admin may not have seen.
		accepted, _ := claims.Accepted()
		overlooked := state.IsRevocation(loss) && l.GetHeldSince() == nil && accepted.Identity == key.GetIdentity()
		if key != nil && namesKey(fingerprint, key) && !overlooked {
			tx.CloseLoss(loss)
			tx.Log(state.KeyEvent(pb.Action_ACTION_SETTLED, minion.GetId(), key, "decided anew after a restore"))
			settled = true
		}
	}
	return settled
}

// pruneLosses drops a page of the losses that other decisions have settled, such as autosign's.
func (a *Authority) pruneLosses(ctx context.Context) {
	settled, err := state.Read(ctx, a.db, func(v *state.View) (settled []*pb.Loss) {
		for l := range v.OpenLosses("", "") {
			// Nothing is dropped by the clock, which may be wrong.
			if len(settled) < rpc.MaxTargets && !v.StillOpen(l, time.Time{}) {
				settled = append(settled, l.GetLoss())
			}
		}
		return settled
	})
	if len(settled) > 0 {
		_, err = a.commit.Change(ctx, commit.Itself, func(tx *state.Tx) error {
			for _, loss := range settled {
				if l := tx.OpenLoss(loss); l != nil && !tx.StillOpen(l, time.Time{}) {
					tx.CloseLoss(loss)
				}
			}
			return nil
		})
	}
	if err != nil && ctx.Err() == nil {
		a.log.Warn("cannot drop the losses that are settled, and will try again in a minute", "error", err)
	}
}
