package authority

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/glob"
	"github.com/fleetpki/fleetpki/keystore"
)

// errLocalReserved keeps the log's "admin:local" true, and lets each admin be revoked alone.
var errLocalReserved = errors.New("the admin name " + localAdmin + " is reserved for whoever can read the data directory; make a token with another --name")

// mayHandleToken lets a limited admin make, see and revoke tokens for its own hosts only.
func mayHandleToken(c Caller, grant *pb.Grant) error {
	if grant.GetRole() != pb.Role_ROLE_AGENT {
		return c.RequireFullAdmin()
	}
	if err := c.Require(pb.Role_ROLE_ADMIN); err != nil {
		return err
	}
	return c.RequireNames(append(ca.SortAltNames(grant.GetAltNames()).Plain(), grant.GetName())...)
}

// vetGrant returns a grant in its stored form. Host names are not case-sensitive,
// so it folds them, but not an agent's, which may be a Salt id.
func vetGrant(asked *pb.Grant, uses uint32) (*pb.Grant, error) {
	grant := &pb.Grant{
		Role: asked.GetRole(), Name: strings.ToLower(asked.GetName()),
		AltNames: ca.SortAltNames(asked.GetAltNames()).Plain(), Patterns: asked.GetPatterns(), SaltMaster: asked.GetSaltMaster(),
	}
	if err := checkGrantOptions(grant); err != nil {
		return nil, err
	}
	switch name := grant.GetName(); grant.GetRole() {
	case pb.Role_ROLE_AGENT:
		grant.Name = asked.GetName()
		if uses > 1 && !glob.IsPattern(name) {
			return nil, errors.New("one use admits a name to both Puppet and Salt; for several hosts, give --name a glob")
		}
		return grant, keystore.CheckID(grant.GetName())
	case pb.Role_ROLE_FRONTEND:
		if uses > 1 {
			return nil, errors.New("a frontend's token names that one frontend; make a token for each")
		}
		return grant, ca.CheckName(name)
	case pb.Role_ROLE_ADMIN:
		if name == localAdmin {
			return nil, errLocalReserved
		}
		return grant, ca.CheckName(strings.Replace(name, "@", ".", 1)) // people go by their e-mail address
	default:
		return nil, errors.New("a token is for an agent, a frontend or an admin; set --role")
	}
}

func checkGrantOptions(grant *pb.Grant) error {
	switch role := grant.GetRole(); {
	case role == pb.Role_ROLE_ADMIN && len(grant.GetAltNames()) > 0:
		return errors.New("an admin serves no names; leave out --alt-name")
	case role != pb.Role_ROLE_FRONTEND && grant.GetSaltMaster():
		return errors.New("only a frontend has a Salt master; leave out --salt-master")
	case role != pb.Role_ROLE_ADMIN && len(grant.GetPatterns()) > 0:
		return errors.New("patterns limit an admin; leave out --pattern")
	case len(grant.GetAltNames())+len(grant.GetPatterns()) > ca.MaxAltNames:
		return fmt.Errorf("a token takes %d alt names or patterns at most", ca.MaxAltNames)
	case slices.ContainsFunc(grant.GetPatterns(), func(p string) bool { return p == "" || len(p) > 255 }):
		return errors.New("a pattern must have 1 to 255 bytes")
	}
	for _, name := range grant.GetAltNames() {
		if err := ca.CheckAltName(name); err != nil {
			return err
		}
	}
	return nil
}
