package commit

import (
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/glob"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/state"
)

// Caller is whoever calls a use case. The zero Caller is anyone.
type Caller struct {
	// Peer holds the certificate that the caller showed, and Grant what that allows.
	Peer  state.Peer
	Grant *pb.Grant
	// Source is the caller's address, and Frontend names the frontend that passed the call on.
	Source   string
	Frontend string
	// user marks a salt-api login, which has an admin's grant once its ACL has allowed the call.
	user bool
	// noReinstating is set by WithoutReinstating.
	noReinstating bool
}

// Itself is the caller of what the authority does of its own accord.
var Itself = Caller{Grant: &pb.Grant{Role: pb.Role_ROLE_AUTHORITY}}

// Anyone returns a caller that has proved nothing.
func Anyone(source string) Caller { return Caller{Source: source} }

// User returns the caller for a call that a salt-api user's ACL has allowed.
func User(login *pb.Login, source string) Caller {
	return Caller{Grant: &pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: Clip(login.GetName(), 255)}, Source: source, user: true}
}

// CallerOf returns the caller that a peer is by the record of its certificate.
func CallerOf(peer state.Peer, source string) Caller {
	c := Caller{Peer: peer, Source: source}
	if !peer.Issuance.GetListener() {
		c.Grant = peer.Issuance.GetGrant()
	}
	return c
}

// Role returns what the caller is.
func (c Caller) Role() pb.Role { return c.Grant.GetRole() }

// Forwarding returns the anonymous caller at source that this frontend speaks for.
func (c Caller) Forwarding(source string) Caller {
	return Caller{Source: Clip(source, 64), Frontend: c.Grant.GetName()}
}

// Actor is the caller as the audit trail names it.
func (c Caller) Actor() *pb.Actor {
	actor := &pb.Actor{Role: c.Role(), Name: c.Grant.GetName(), Source: c.Source, Frontend: c.Frontend}
	if c.user {
		actor.Role = pb.Role_ROLE_USER
	}
	return actor
}

// Require fails unless the caller has one of the roles.
func (c Caller) Require(roles ...pb.Role) error {
	if slices.Contains(roles, c.Role()) {
		return nil
	}
	return errkind.Forbidden.Errorf("this needs the %s role; get a token for it with `fleetpki token create`", datadir.RoleName(roles[0]))
}

// Limited reports whether the caller may act only on names that match its patterns.
func (c Caller) Limited() bool { return len(c.Grant.GetPatterns()) > 0 }

// RequireFullAdmin fails unless the caller is an admin without limits.
func (c Caller) RequireFullAdmin() error {
	if c.Limited() {
		return errkind.Forbidden.Errorf("the admin %s is limited to some hosts; ask an admin without limits to do this", c.Grant.GetName())
	}
	return c.Require(pb.Role_ROLE_ADMIN)
}

// Covers reports whether a name is within the caller's limits.
func (c Caller) Covers(name string) bool {
	return !c.Limited() || glob.MatchAny(c.Grant.GetPatterns(), name)
}

// RequireNames fails unless the caller covers all the names.
func (c Caller) RequireNames(names ...string) error {
	for _, name := range names {
		if !c.Covers(name) {
			return errkind.Forbidden.Errorf("%q is outside the patterns %q of the admin %s; ask an admin who covers it", name, c.Grant.GetPatterns(), c.Grant.GetName())
		}
	}
	return nil
}

// WithoutReinstating returns a caller that may not undo the revocation of a Salt key: it can
// neither accept that key again, nor replace or delete it. That is for a salt-api user
// who could not have made the revocation.
func (c Caller) WithoutReinstating() Caller {
	c.noReinstating = true
	return c
}

// MayReinstate is false for a caller from WithoutReinstating.
func (c Caller) MayReinstate() bool { return !c.noReinstating }
