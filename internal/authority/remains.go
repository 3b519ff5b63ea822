package authority

import (
	"context"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/admission"
	"github.com/fleetpki/fleetpki/internal/authority/recovery"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/netaddr"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/skim"
	"github.com/fleetpki/fleetpki/keystore"
)

// survey adds to the outcomes of a withdrawal what it left standing. It only
// reads, outside the write lock.
type survey struct {
	*withdrawal
	now   time.Time
	named map[namedRemainder]bool
}

// namedRemainder tells remainders apart, so that each is reported once.
type namedRemainder struct {
	part
	fingerprint string
}

func (a *Authority) findRemains(ctx context.Context, w *withdrawal, outcomes []*pb.Outcome) error {
	s := &survey{withdrawal: w, now: a.clock.Earliest(), named: map[namedRemainder]bool{}}
	if err := a.db.View(ctx, func(v *state.View) error {
		frontends := frontendsByName(v, s.now)
		for _, o := range outcomes {
			if o.GetKind() == pb.Kind_KIND_ADMIN || o.GetResult() == pb.Result_RESULT_FORBIDDEN {
				continue
			}
			s.addSpellings(v, o)
			for _, name := range frontends[netaddr.FoldCase(o.GetName())] {
				s.add(o, &pb.Remainder{
					Name: name, Kind: pb.Kind_KIND_FRONTEND, State: pb.State_STATE_SIGNED,
					Relation: pb.Relation_RELATION_FRONTEND, Forbidden: w.caller.Limited(),
				})
			}
		}
		return nil
	}); err != nil {
		return err
	}
	return a.findClones(ctx, s, outcomes)
}

// frontendsByName returns the live frontends that may show a certificate for each name.
func frontendsByName(v *state.View, now time.Time) map[string][]string {
	frontends := map[string][]string{}
	for _, frontend := range v.Holders(pb.Role_ROLE_FRONTEND) {
		for _, issuance := range v.LiveCertificates(pb.Role_ROLE_FRONTEND, frontend, now) {
			for _, name := range append([]string{frontend}, issuance.GetGrant().GetAltNames()...) {
				if !slices.Contains(frontends[name], frontend) {
					frontends[name] = append(frontends[name], frontend)
				}
			}
		}
	}
	return frontends
}

// addSpellings reports what is still admitted under an outcome's name in another
// letter case. Beside a frontend, the same spelling counts too.
func (s *survey) addSpellings(v *state.View, o *pb.Outcome) {
	for _, p := range s.spellings[netaddr.FoldCase(o.GetName())] {
		switch {
		case p.name == o.GetName() && (o.GetKind() != pb.Kind_KIND_FRONTEND || !rpc.Succeeded(o.GetResult())):
		case p.kind == pb.Kind_KIND_SALT:
			if key := state.AcceptedKey(v.Minion(p.name)); key != nil {
				s.add(o, minionRemainder(p.name, key, pb.Relation_RELATION_NAME))
			}
		case len(v.LiveCertificates(pb.Role_ROLE_AGENT, p.name, s.now)) > 0:
			s.add(o, &pb.Remainder{
				Name: p.name, Kind: p.kind, State: pb.State_STATE_SIGNED,
				Relation: pb.Relation_RELATION_NAME, Forbidden: admission.CheckRevoking(s.caller, v.Host(p.name)) != nil,
			})
		}
	}
}

func minionRemainder(id string, key *pb.SaltKey, relation pb.Relation) *pb.Remainder {
	return &pb.Remainder{Name: id, Kind: pb.Kind_KIND_SALT, State: key.GetState(), Fingerprint: key.GetIdentity(), Relation: relation}
}

// add reports a remainder, unless an earlier outcome has. Of one outside the
// caller's patterns it says no more than that it exists.
func (s *survey) add(o *pb.Outcome, r *pb.Remainder) {
	key := namedRemainder{part: part{r.GetKind(), r.GetName()}}
	if r.GetKind() == pb.Kind_KIND_SALT {
		key.fingerprint = r.GetFingerprint()
	}
	if s.named[key] {
		return
	}
	s.named[key] = true
	if !s.caller.Covers(r.GetName()) {
		r = &pb.Remainder{Kind: r.GetKind(), State: r.GetState(), Relation: r.GetRelation(), Forbidden: true}
		if slices.ContainsFunc(o.GetRemains(), func(other *pb.Remainder) bool { return proto.Equal(other, r) }) {
			return
		}
	}
	o.Remains = append(o.Remains, r)
}

// maxClones bounds a reply where a whole fleet came from one image.
const maxClones = 1000

// heldKey is a public key that a name held when it was withdrawn.
type heldKey struct {
	// identity is the SHA-256 of the SubjectPublicKeyInfo in hex, for either kind.
	identity string
	// rejected is the fingerprint of a Salt key that was rejected already.
	rejected string
}

// heldKeys returns the keys of a target that are admitted, or may have been.
func heldKeys(v *state.View, target *pb.Target) []heldKey {
	if target.GetKind() == pb.Kind_KIND_PUPPET {
		host := v.Host(target.GetName())
		if identity := state.HostIdentity(host); identity != "" && host.GetRequest() == nil {
			return []heldKey{{identity: identity}}
		}
		return nil
	}
	var keys []heldKey
	for _, key := range v.Minion(target.GetName()).GetKeys() {
		switch {
		case !recovery.NamesKey(target.GetFingerprint(), key):
		case key.GetState() == pb.State_STATE_ACCEPTED:
			keys = append(keys, heldKey{identity: key.GetIdentity()})
		case key.GetState() == pb.State_STATE_REJECTED:
			keys = append(keys, heldKey{identity: key.GetIdentity(), rejected: keystore.Fingerprint(key.GetText())})
		}
	}
	return keys
}

// clones are the names that still hold a withdrawn key.
type clones struct {
	found []*pb.Remainder
	more  bool
}

func (c *clones) add(r *pb.Remainder) {
	if c.more = len(c.found) == maxClones; !c.more {
		c.found = append(c.found, r)
	}
}

// findClones reports the names that hold a key of the outcomes, as machines
// from one image do. That reads every host and minion, once for the whole call.
func (a *Authority) findClones(ctx context.Context, s *survey, outcomes []*pb.Outcome) error {
	byKey := map[string]*clones{}
	for _, keys := range s.keys {
		for _, key := range keys {
			byKey[key.identity] = &clones{}
		}
	}
	if len(byKey) == 0 {
		return nil
	}
	if err := a.scanKeys(ctx, s, byKey); err != nil {
		return err
	}
	return a.db.View(ctx, func(v *state.View) error {
		for _, o := range outcomes {
			for _, key := range s.keys[part{o.GetKind(), o.GetName()}] {
				if c := byKey[key.identity]; len(c.found) > 0 && key.wasAdmitted(v, o.GetName()) {
					a.reportClones(s, o, c)
					*c = clones{}
				}
			}
		}
		return nil
	})
}

// wasAdmitted keeps an unauthenticated client from framing a host, by offering its public key under another id.
func (k heldKey) wasAdmitted(v *state.View, name string) bool {
	return k.rejected == "" || slices.ContainsFunc(v.SaltRevocations(name), func(item *pb.HistoryItem) bool {
		return item.GetEvent().GetFingerprint() == k.rejected
	})
}

func (a *Authority) reportClones(s *survey, o *pb.Outcome, c *clones) {
	for _, r := range c.found {
		// Only a dry run finds the name that the key was withdrawn from.
		if r.GetKind() == o.GetKind() && r.GetName() == o.GetName() {
			continue
		}
		if !s.caller.Covers(r.GetName()) {
			// After a clean, nothing else leads an admin with fewer limits to this name.
			a.log.Warn("a name outside an admin's patterns holds the same key as one that it withdraws",
				"name", r.GetName(), "kind", display.Word(r.GetKind()), "same_key_as", o.GetName(), "by", s.caller.Grant.GetName())
		}
		s.add(o, r)
	}
	o.MoreRemain = o.GetMoreRemain() || c.more
}

// scanKeys fills in the clones of each key: what is admitted with it, and what waits to be.
func (a *Authority) scanKeys(ctx context.Context, s *survey, byKey map[string]*clones) error {
	identities := map[string]bool{}
	for identity := range byKey {
		identities[identity] = true
	}
	if err := a.db.HostsWithKeys(ctx, identities, func(host *pb.Host) {
		if c := byKey[state.HostIdentity(host)]; !c.more && !s.hasEnded(host) {
			c.add(&pb.Remainder{
				Name: host.GetName(), Kind: pb.Kind_KIND_PUPPET, State: state.HostState(host), Fingerprint: state.HostFingerprint(host),
				Relation: pb.Relation_RELATION_KEY, Forbidden: admission.CheckRevoking(s.caller, host) != nil,
			})
		}
	}); err != nil {
		return err
	}
	return a.db.MinionsWithKeys(ctx, identities, func(minion *pb.Minion) {
		for _, key := range minion.GetKeys() {
			if c := byKey[key.GetIdentity()]; c != nil && key.GetState() != pb.State_STATE_REJECTED {
				c.add(minionRemainder(minion.GetId(), key, pb.Relation_RELATION_KEY))
			}
		}
	})
}

func (s *survey) hasEnded(host *pb.Host) bool {
	end, ok := skim.NotAfter(host.GetCertificate())
	return host.GetRevoked() || ok && s.now.After(end)
}
