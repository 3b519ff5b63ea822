package authority

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/display"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

// Settle decides again what a restore lost, or lets it stay lost. An id that is
// no longer reported has been settled already.
func (a *Authority) Settle(ctx context.Context, c Caller, r *pb.SettleRequest) (*pb.SettleResponse, error) {
	if err := c.requireFullAdmin(); err != nil {
		return nil, err
	}
	losses, err := state.Read(ctx, a.db, func(v *state.View) []loss {
		losses, _ := a.losses(v, a.frontendStatuses(v))
		return slices.DeleteFunc(losses, func(l loss) bool { return !slices.Contains(r.GetIds(), l.view.GetId()) })
	})
	if err != nil {
		return nil, err
	}
	reply := &pb.SettleResponse{}
	if _, err := a.change(ctx, c, func(tx *state.Tx) error {
		for _, l := range losses {
			if err := l.settle(tx, c, r.GetLetStand()); err != nil {
				reply.Refusals = append(reply.Refusals, fmt.Sprintf("%q: %v", l.view.GetName(), err))
			} else {
				reply.Settled = append(reply.Settled, l.view)
			}
		}
		return nil
	}); err != nil {
		return nil, err
	}
	return reply, a.refreshCRLs(ctx)
}

func (l loss) settle(tx *state.Tx, c Caller, letStand bool) (err error) {
	detail := "decided again"
	switch {
	case tx.Settled(l.Loss, tx.Now()):
		return nil
	case letStand && c.peer.Issuance != nil && slices.Equal(c.peer.Issuance.GetSerial(), l.GetIssuance().GetSerial()):
		return errors.New("an admin cannot lift its own revocation; ask another")
	case letStand:
		detail = "let stand"
		l.waive(tx)
	case l.GetIssuance() == nil:
		err = l.redoKey(tx)
	case state.IsRevocation(l.Loss):
		l.revokeAgain(tx, c)
	default:
		l.putOnRecord(tx)
	}
	if err == nil {
		tx.Log(&pb.Event{
			Action: pb.Action_ACTION_SETTLED, Kind: l.view.GetKind(), Name: l.view.GetName(), Serial: l.view.GetSerial(), Fingerprint: l.view.GetFingerprint(),
			Detail: fmt.Sprintf("a restore lost that it was %s; %s", display.Word(l.view.GetState()), detail),
		})
	}
	return err
}

func (l loss) waive(tx *state.Tx) {
	tx.PutWaiver(l.Loss)
	// A host's certificate that is to work again must be open to a later revocation.
	if i := l.GetIssuance(); i.GetRevocation() != nil && i.GetGrant().GetRole() == pb.Role_ROLE_AGENT && !tx.Knows(l.Loss) {
		tx.PutIssuance(&pb.Issuance{IssuerId: i.GetIssuerId(), Serial: i.GetSerial(), Grant: i.GetGrant(), NotAfter: i.GetNotAfter()})
	}
}

// revokeAgain goes by the name if the certificate is on record, since it may have been renewed meanwhile.
func (l loss) revokeAgain(tx *state.Tx, c Caller) {
	issuance, target := l.GetIssuance(), &pb.Target{Name: l.view.GetName()}
	role, reason := issuance.GetGrant().GetRole(), issuance.GetRevocation().GetReason()
	switch {
	case !tx.Knows(l.Loss) || role == pb.Role_ROLE_AUTHORITY:
	case role == pb.Role_ROLE_AGENT:
		revokeHostAgain(tx, c, target, reason)
	case role == pb.Role_ROLE_FRONTEND:
		revokeMember(role, reason)(tx, target)
		freeCompiler(tx, target.GetName(), reason)
	case role != pb.Role_ROLE_ADMIN || target.GetName() != localAdmin: // The restored directory has a new one of that name.
		revokeMember(role, reason)(tx, target)
	}
	if !tx.Settled(l.Loss, tx.Now()) {
		l.putRevoked(tx, reason)
		tx.PutWaiver(l.Loss)
	}
}

// revokeHostAgain waives what it revokes, so that revokedAnew can tell it from a new decision.
func revokeHostAgain(tx *state.Tx, c Caller, target *pb.Target, reason int32) {
	before := tx.IssuedTo(pb.Role_ROLE_AGENT, target.GetName())
	revokeHost(c, reason)(tx, target)
	for _, i := range before {
		if after := tx.Issuance(i.GetIssuerId(), i.GetSerial()); i.GetRevocation() == nil && after.GetRevocation() != nil {
			tx.PutWaiver(&pb.Loss{Issuance: after})
		}
	}
}

// revokedAnew returns a revocation of a host that was decided since the restore, or nil.
func revokedAnew(tx *state.Tx, name string) *pb.Revocation {
	began := tx.Epoch().GetBegan().AsTime()
	for _, i := range tx.IssuedTo(pb.Role_ROLE_AGENT, name) {
		if r := i.GetRevocation(); r != nil && !r.GetTime().AsTime().Before(began) && !tx.Waived(&pb.Loss{Issuance: i}) {
			return r
		}
	}
	return nil
}

func (l loss) putRevoked(tx *state.Tx, reason int32) {
	l.Issuance.Revocation = &pb.Revocation{Time: timestamppb.New(tx.Now()), Reason: reason}
	tx.PutIssuance(l.GetIssuance())
	tx.Log(&pb.Event{Action: pb.Action_ACTION_REVOKED, Kind: l.view.GetKind(), Name: l.view.GetName(), Serial: l.view.GetSerial(), Detail: revocationReasons[reason]})
}

// putOnRecord also serves the certificate for its name, unless a newer one is.
func (l loss) putOnRecord(tx *state.Tx) {
	issuance, host := l.GetIssuance(), tx.Host(l.view.GetName())
	cert, certErr := x509.ParseCertificate(l.GetCertificate())
	held, heldErr := x509.ParseCertificate(host.GetCertificate())
	switch anew := revokedAnew(tx, l.view.GetName()); {
	case anew != nil:
		// That revocation missed this certificate only because the restore had lost it.
		l.putRevoked(tx, anew.GetReason())
		return
	case certErr != nil:
	case heldErr == nil && host.GetRevoked() && ca.SameKey(held.PublicKey, cert.PublicKey):
		// It is a renewal of what has been revoked since.
		l.putRevoked(tx, 0)
		return
	case heldErr != nil || !held.NotBefore.After(cert.NotBefore):
		tx.PutHost(&pb.Host{Name: l.view.GetName(), Certificate: cert.Raw, Since: timestamppb.New(tx.Now())})
	}
	tx.PutIssuance(issuance)
}

// redoKey puts a Salt key back as it was before the restore, but displaces no accepted one.
func (l loss) redoKey(tx *state.Tx) error {
	minion, key := tx.Minion(l.GetMinionId()), l.GetKey()
	claims := slices.DeleteFunc(state.Claims(minion), func(claim keystore.Claim) bool { return claim.Identity == key.GetIdentity() })
	claim := keystore.Claim{Identity: key.GetIdentity(), Text: cmp.Or(state.FindKey(minion, key.GetIdentity()).GetText(), key.GetText()), State: keystore.Rejected}
	switch _, taken := claims.Accepted(); {
	case !state.IsRevocation(l.Loss) && taken:
		return errors.New("another key is accepted under this id; revoke that one first, or use --let-stand")
	case !state.IsRevocation(l.Loss):
		for i := range claims {
			claims[i].State = keystore.Rejected
		}
		claim.State = keystore.Accepted
		claims = append(claims, claim)
	case key.GetState() != pb.State_STATE_UNSPECIFIED || !l.GetOnRecord():
		claims = append(claims, claim)
	}
	next := withClaims(tx, l.GetMinionId(), minion, claims)
	tx.PutMinion(next)
	for _, event := range keyEvents(minion, next) {
		tx.Log(event)
	}
	return nil
}
