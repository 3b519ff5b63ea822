package authority

import (
	"context"
	"crypto/x509"
	"errors"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

// EnrolMinion takes a Salt key from anyone, as a master would, and returns where
// it stands. With the proof of a token, the key is accepted or the call fails.
func (a *Authority) EnrolMinion(ctx context.Context, c Caller, r *pb.EnrolMinionRequest) (*pb.EnrolMinionResponse, error) {
	done, err := a.settings().limiter.admit(ctx, c, a.now())
	if err != nil {
		return nil, err
	}
	defer done()
	o := newOffer(r.GetId(), []byte(r.GetPublicKey()), a.loadSaltLists())
	if o.refusal != nil {
		return nil, a.commit.Refuse(ctx, c, pb.Kind_KIND_SALT, o.id, errkind.Invalid.Wrap(o.refusal))
	}
	reply := &pb.EnrolMinionResponse{}
	_, err = a.commit.Change(ctx, c, func(tx *state.Tx) (err error) {
		if r.GetProof() != nil {
			err = acceptByToken(tx, o, r.GetProof())
		} else if err = a.takeOffer(tx, o, c.Frontend); err != nil && errkind.Of(err) != errkind.Exhausted {
			err = errkind.Conflict.Wrap(err)
		}
		reply.State = state.FindKey(tx.Minion(o.id), o.key.Identity).GetState()
		return err
	})
	if errkind.Of(err) == errkind.Conflict {
		return nil, a.commit.Refuse(ctx, c, pb.Kind_KIND_SALT, o.id, err)
	}
	return reply, err
}

func acceptByToken(tx *state.Tx, o offer, proof *pb.TokenProof) error {
	publicKey, err := x509.MarshalPKIXPublicKey(o.key.Public())
	if err != nil {
		return err
	}
	use, err := findHostUse(&tx.View, pb.Kind_KIND_SALT, token.SaltClaim(o.id, publicKey), proof)
	if err != nil {
		return err
	}
	old := tx.Minion(o.id)
	if state.FindKey(old, o.key.Identity).GetState() == pb.State_STATE_ACCEPTED {
		return nil
	}
	if err := use.checkOpen(&tx.View, pb.Kind_KIND_SALT, tx.Now()); err != nil {
		return err
	}
	// Strangers' waiting keys must not keep the token's holder out.
	if !use.token.GetReplace() && slices.ContainsFunc(state.Claims(old), func(c keystore.Claim) bool {
		return c.State == keystore.Accepted || c.State == keystore.Rejected
	}) {
		return use.needsReplace(o.id)
	}
	tx.PutRedemption(use.id, use.holder, &pb.Redemption{Certificate: use.redemption.GetCertificate(), SaltIdentity: o.key.Identity})
	return installKey(tx, o, use.detail())
}

// AcceptNewKey accepts a key that an admin brings. It reports false, and changes
// nothing, if the id has an accepted key that it was not told to replace.
func (a *Authority) AcceptNewKey(ctx context.Context, c Caller, id, text string, replace bool) (stored bool, err error) {
	if err := errors.Join(c.Require(pb.Role_ROLE_ADMIN), c.RequireNames(id)); err != nil {
		return false, err
	}
	o := newOffer(id, []byte(text), saltLists{})
	if o.refusal != nil {
		return false, errkind.Invalid.Wrap(o.refusal)
	}
	_, err = a.commit.Change(ctx, c, func(tx *state.Tx) error {
		if _, taken := state.Claims(tx.Minion(id)).Accepted(); taken && !replace {
			return nil
		}
		stored = true
		return installKey(tx, o, "a new key")
	})
	return stored && err == nil, err
}

// installKey makes a key the accepted one. Of the id's other keys it keeps only
// the one that this revokes, so that neither strangers nor rebuilds fill the id.
func installKey(tx *state.Tx, o offer, detail string) error {
	old := tx.Minion(o.id)
	claims, err := slices.DeleteFunc(state.Claims(old), func(c keystore.Claim) bool { return c.State != keystore.Accepted }).Offer(o.key)
	if err == nil {
		claims, err = claims.Accept(o.key.Identity)
	}
	if err != nil {
		return err
	}
	next := tx.WithClaims(o.id, old, claims)
	tx.PutMinion(next)
	for _, event := range state.KeyEvents(old, next) {
		if event.GetAction() != pb.Action_ACTION_CLEANED {
			event.Detail = detail
		}
		tx.Log(event)
	}
	return nil
}
