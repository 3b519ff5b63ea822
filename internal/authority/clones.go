package authority

import (
	"context"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/admission"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/skim"
	"github.com/fleetpki/fleetpki/keystore"
)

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
		fingerprint := keystore.Fingerprint(key.GetText())
		switch pin := textfile.BareDigest(target.GetFingerprint()); {
		case pin != "" && pin != key.GetIdentity() && pin != textfile.BareDigest(fingerprint):
		case key.GetState() == pb.State_STATE_ACCEPTED:
			keys = append(keys, heldKey{identity: key.GetIdentity()})
		case key.GetState() == pb.State_STATE_REJECTED:
			keys = append(keys, heldKey{identity: key.GetIdentity(), rejected: fingerprint})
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

// wasAdmitted keeps a stranger from framing a host, by offering its public key under another id.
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
