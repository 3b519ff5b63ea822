package admission

import (
	"crypto/x509"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/netaddr"
	"github.com/fleetpki/fleetpki/internal/state"
)

// CheckUnrevoked fails if a machine stands revoked: in Puppet or in Salt, in any letter case.
func (g *Gate) CheckUnrevoked(v *state.View, name string) error {
	if revokedSince(v, name, time.Time{}, g.commit.Clock.Earliest()) {
		return errForAdmin(name, "is revoked")
	}
	return nil
}

// CheckDeparture fails unless a name may be freed without an admin, as when its host leaves or is retired.
func (g *Gate) CheckDeparture(v *state.View, name string) error {
	x, err := g.context(v)
	if err != nil {
		return err
	}
	names := []string{netaddr.FoldCase(name)}
	if cert, err := x509.ParseCertificate(v.Host(name).GetCertificate()); err == nil {
		names = append(names, Names(ca.SubjectOf(cert))...)
	}
	for _, held := range names {
		if holder := x.reservedFor(v, held); holder != "" {
			return errForAdmin(name, "has a name of "+holder)
		}
	}
	if hasLoss(v, name, func(*pb.Loss) bool { return true }) {
		return errForAdmin(name, "has a decision that a restore lost")
	}
	if err := g.CheckUnrevoked(v, name); err != nil || !turnedAway(v.Minion(name)) {
		return err
	}
	return errForAdmin(name, "has a Salt key that an admin revoked or rejected")
}

// CheckUnclaimed fails unless a name is nobody's, so that a pool's token may give it to a frontend, whose
// compiler then has it too. A request or a key that only waits claims nothing, since anyone can leave one.
func (g *Gate) CheckUnclaimed(v *state.View, name string) error {
	x, err := g.context(v)
	if err != nil {
		return err
	}
	holder := x.reservedFor(v, name)
	certified := func(certname string) bool {
		return v.Host(certname).GetCertificate() != nil || v.HoldsSerials(certname, x.Earliest)
	}
	switch {
	case holder != "":
	case v.HasIssued(pb.Role_ROLE_ADMIN, name):
		holder = "a former admin"
	case hasLoss(v, name, func(*pb.Loss) bool { return true }):
		holder = "a host whose record a restore lost"
	case slices.ContainsFunc(v.CertnameSpellings(name), certified), slices.ContainsFunc(v.MinionSpellings(name), func(id string) bool { return holdsID(v.Minion(id)) }):
		holder = "a host that is enrolled or revoked"
	default:
		return nil
	}
	return errkind.Conflict.Errorf("%s is a name of %s, which a pool's token never takes; give this frontend another with --name", name, holder)
}

// hasLoss reports whether a restore has lost such a decision about a name, in any letter case, which is yet to be settled.
func hasLoss(v *state.View, name string, wanted func(*pb.Loss) bool) bool {
	for _, spelling := range v.LossSpellings(name) {
		for open := range v.OpenLosses(spelling, "") {
			if wanted(open.GetLoss()) {
				return true
			}
		}
	}
	return false
}

// standsRevoked reports whether a name has a revocation, on record or lost by a restore, which no rule undoes.
func standsRevoked(v *state.View, x Context, name string) bool {
	return revokedSince(v, name, time.Time{}, x.Earliest) || hasLoss(v, name, state.IsRevocation)
}

// wayBack tells a candidate whose name stands revoked, or whose key is barred, what an admin can do.
func wayBack(v *state.View, c Candidate) string {
	name := c.subject.Name
	if hasLoss(v, name, state.IsRevocation) {
		return "a restore has lost that decision, so have an admin run `fleetpki settle`, and do as it says"
	}
	fix := "if the host may come back, have an admin run `" + display.Shell("fleetpki", "clean", name) + "`"
	if held := state.AcceptedKey(v.Minion(name)); c.kind == pb.Kind_KIND_SALT && held != nil && held.GetIdentity() != c.identity {
		fix += ", which also cuts off the other machine that has this id now"
	}
	return fix
}

// barred reports whether no rule may accept a key under an id. A new key drops the id's rejected ones, and would so clear the way for them.
func barred(minion *pb.Minion, identity string) bool {
	return turnedAway(minion) || state.FindKey(minion, identity).GetState() == pb.State_STATE_REJECTED
}

// Automatic reports whether a rule or a token admitted a Salt key.
func Automatic(key *pb.SaltKey) bool {
	return key.GetRule() == rulePolicy || key.GetRule() == ruleToken
}

// turnedAway reports whether an id has a rejected key, other than the one that its accepted key replaced by a rule or a token.
func turnedAway(minion *pb.Minion) bool {
	accepted := state.AcceptedKey(minion)
	return slices.ContainsFunc(minion.GetKeys(), func(key *pb.SaltKey) bool {
		return key.GetState() == pb.State_STATE_REJECTED && (!Automatic(accepted) || !proto.Equal(key.GetSince(), accepted.GetSince()))
	})
}

func errForAdmin(name, why string) error {
	return errkind.Conflict.Errorf("%s %s, so only an admin can free the name, with `%s`", display.Name(name), why, display.Shell("fleetpki", "clean", name))
}
