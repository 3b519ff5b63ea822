package authority

import (
	"context"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/admission"
	"github.com/fleetpki/fleetpki/internal/authority/recovery"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

// Reject refuses what waits. Puppet has no state for that, so its request is dropped.
func (a *Authority) Reject(ctx context.Context, c Caller, s *pb.Selection) (*pb.Decision, error) {
	return a.decide(ctx, c, s, rules{pb.Kind_KIND_PUPPET: rejectHost, pb.Kind_KIND_SALT: saltRule(keystore.Claims.Reject, putKeys)})
}

// Revoke revokes every unexpired certificate of each name, and rejects its accepted Salt key.
func (a *Authority) Revoke(ctx context.Context, c Caller, s *pb.Selection, reason int32) (*pb.Decision, error) {
	if _, known := state.RevocationReasons[reason]; !known {
		return nil, errkind.Invalid.Errorf("%d is not a reason to revoke a host; use 0, 1, 3, 4, 5 or 9", reason)
	}
	return a.withdraw(ctx, c, s, revoking, reason, rules{
		pb.Kind_KIND_PUPPET:   revokeHost(c, reason),
		pb.Kind_KIND_SALT:     revokeMinion(reason),
		pb.Kind_KIND_FRONTEND: revokeMember(pb.Role_ROLE_FRONTEND, reason),
		pb.Kind_KIND_ADMIN:    revokeMember(pb.Role_ROLE_ADMIN, reason),
	})
}

// Clean revokes, and then frees each name.
func (a *Authority) Clean(ctx context.Context, c Caller, s *pb.Selection) (*pb.Decision, error) {
	return a.withdraw(ctx, c, s, cleaning, state.ReasonCessationOfOperation, rules{
		pb.Kind_KIND_PUPPET:   cleanHost(c),
		pb.Kind_KIND_SALT:     cleanMinion(c),
		pb.Kind_KIND_FRONTEND: revokeMember(pb.Role_ROLE_FRONTEND, state.ReasonCessationOfOperation),
		pb.Kind_KIND_ADMIN:    revokeMember(pb.Role_ROLE_ADMIN, state.ReasonCessationOfOperation),
	})
}

func revokeMinion(reason int32) rule {
	return saltRule(keystore.Claims.Revoke, func(tx *state.Tx, old, next *pb.Minion, fingerprint string) error {
		accepted := state.AcceptedKey(old)
		for _, key := range next.GetKeys() {
			if reason != state.ReasonKeyCompromise || key.GetState() != pb.State_STATE_REJECTED || !recovery.NamesKey(fingerprint, key) {
				continue
			}
			// A leak may be found only after the revocation. But anyone can offer another host's
			// public key, so a key that was never accepted here says nothing about its owner.
			revokedBefore := (accepted == nil || fingerprint != "") && tx.ReachedStateBy(old.GetId(), key) == pb.Action_ACTION_REVOKED
			key.Compromised = key.GetCompromised() || revokedBefore || key.GetIdentity() == accepted.GetIdentity()
		}
		return admission.PutKeys(tx, next, "")
	})
}

func cleanMinion(c Caller) rule {
	return saltRule(keystore.Claims.Remove, func(tx *state.Tx, old, next *pb.Minion, _ string) error {
		if err := admission.CheckReinstating(&tx.View, c, old, ""); err != nil {
			return err
		}
		return admission.PutKeys(tx, next, "")
	})
}
