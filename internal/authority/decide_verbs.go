package authority

import (
	"context"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

// Accept admits Salt keys.
func (a *Authority) Accept(ctx context.Context, c Caller, s *pb.Selection) (*pb.Decision, error) {
	return a.decide(ctx, c, s, rules{pb.Kind_KIND_SALT: saltRule(keystore.Claims.Accept)})
}

// Reject refuses what waits. Puppet has no state for that, so its request is dropped.
func (a *Authority) Reject(ctx context.Context, c Caller, s *pb.Selection) (*pb.Decision, error) {
	return a.decide(ctx, c, s, rules{pb.Kind_KIND_PUPPET: rejectHost, pb.Kind_KIND_SALT: saltRule(keystore.Claims.Reject)})
}

// Revoke revokes every unexpired certificate of each name, and rejects its accepted Salt key.
func (a *Authority) Revoke(ctx context.Context, c Caller, s *pb.Selection, reason int32) (*pb.Decision, error) {
	if _, known := state.RevocationReasons[reason]; !known {
		return nil, errkind.Invalid.Errorf("%d is not a reason to revoke a host; use 0, 1, 3, 4, 5 or 9", reason)
	}
	return a.withdraw(ctx, c, s, revoking, reason, rules{
		pb.Kind_KIND_PUPPET:   revokeHost(c, reason),
		pb.Kind_KIND_SALT:     saltRule(keystore.Claims.Revoke),
		pb.Kind_KIND_FRONTEND: revokeMember(pb.Role_ROLE_FRONTEND, reason),
		pb.Kind_KIND_ADMIN:    revokeMember(pb.Role_ROLE_ADMIN, reason),
	})
}

// Clean revokes, and then frees each name.
func (a *Authority) Clean(ctx context.Context, c Caller, s *pb.Selection) (*pb.Decision, error) {
	return a.withdraw(ctx, c, s, cleaning, state.ReasonCessationOfOperation, rules{
		pb.Kind_KIND_PUPPET:   cleanHost(c),
		pb.Kind_KIND_SALT:     saltRule(keystore.Claims.Remove),
		pb.Kind_KIND_FRONTEND: revokeMember(pb.Role_ROLE_FRONTEND, state.ReasonCessationOfOperation),
		pb.Kind_KIND_ADMIN:    revokeMember(pb.Role_ROLE_ADMIN, state.ReasonCessationOfOperation),
	})
}
