package authority

import (
	"context"
	"crypto/sha256"
	"crypto/x509"
	"encoding/hex"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/display"
	"github.com/fleetpki/fleetpki/internal/hexdigest"
	"github.com/fleetpki/fleetpki/internal/skim"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

const (
	// maxClones bounds a reply where a whole fleet came from one image.
	maxClones = 1000
	clonePage = 1000
)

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
		if key, ok := skim.PublicKey(v.Host(target.GetName()).GetCertificate()); ok {
			return []heldKey{{identity: identityOf(key)}}
		}
		return nil
	}
	var keys []heldKey
	for _, key := range v.Minion(target.GetName()).GetKeys() {
		fingerprint := keystore.Fingerprint(key.GetText())
		switch pin := hexdigest.Bare(target.GetFingerprint()); {
		case pin != "" && pin != key.GetIdentity() && pin != hexdigest.Bare(fingerprint):
		case key.GetState() == pb.State_STATE_ACCEPTED:
			keys = append(keys, heldKey{identity: key.GetIdentity()})
		case key.GetState() == pb.State_STATE_REJECTED:
			keys = append(keys, heldKey{identity: key.GetIdentity(), rejected: fingerprint})
		}
	}
	return keys
}

func identityOf(publicKeyInfo []byte) string {
	sum := sha256.Sum256(publicKeyInfo)
	return hex.EncodeToString(sum[:])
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
// from one image do. The store has no index of keys, so this reads every host
// and minion, once for the whole call and a short transaction at a time.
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
	return k.rejected == "" || slices.ContainsFunc(saltRevocations(v, name), func(item *pb.HistoryItem) bool {
		return item.GetEvent().GetFingerprint() == k.rejected
	})
}

func (a *Authority) reportClones(s *survey, o *pb.Outcome, c *clones) {
	for _, r := range c.found {
		// Only a dry run finds the name that the key was withdrawn from.
		if r.GetKind() == o.GetKind() && r.GetName() == o.GetName() {
			continue
		}
		if !s.caller.covers(r.GetName()) {
			// After a clean, nothing else leads an admin with fewer limits to this name.
			a.log.Warn("a name outside an admin's patterns holds the same key as one that it withdraws",
				"name", r.GetName(), "kind", display.Word(r.GetKind()), "same_key_as", o.GetName(), "by", s.caller.grant.GetName())
		}
		s.add(o, r)
	}
	o.MoreRemain = o.GetMoreRemain() || c.more
}

// scanKeys fills in the clones of each key: what is admitted with it, and what waits to be.
func (a *Authority) scanKeys(ctx context.Context, s *survey, byKey map[string]*clones) error {
	span, anyName := state.Range{Limit: clonePage}, func(string) bool { return true }
	if err := eachPage(ctx, a.db, span, (*state.View).Hosts, (*pb.Host).GetName, anyName, func(hosts []*pb.Host) error {
		for _, host := range hosts {
			if c := byKey[hostIdentity(host)]; c != nil && !c.more && !s.hasEnded(host) {
				c.add(&pb.Remainder{
					Name: host.GetName(), Kind: pb.Kind_KIND_PUPPET, State: state.HostState(host), Fingerprint: state.HostFingerprint(host),
					Relation: pb.Relation_RELATION_KEY, Forbidden: !s.mayWithdraw(host),
				})
			}
		}
		return ctx.Err()
	}); err != nil {
		return err
	}
	return eachPage(ctx, a.db, span, (*state.View).Minions, (*pb.Minion).GetId, anyName, func(minions []*pb.Minion) error {
		for _, minion := range minions {
			for _, key := range minion.GetKeys() {
				if c := byKey[key.GetIdentity()]; c != nil && key.GetState() != pb.State_STATE_REJECTED {
					c.add(minionRemainder(minion.GetId(), key, pb.Relation_RELATION_KEY))
				}
			}
		}
		return ctx.Err()
	})
}

// hostIdentity returns the identity of a host's key, or nothing if that cannot be read.
func hostIdentity(host *pb.Host) string {
	if key, ok := skim.PublicKey(host.GetCertificate()); ok {
		return identityOf(key)
	}
	request, err := x509.ParseCertificateRequest(host.GetRequest().GetDer())
	if err != nil {
		return ""
	}
	return identityOf(request.RawSubjectPublicKeyInfo)
}

func (s *survey) hasEnded(host *pb.Host) bool {
	end, ok := skim.NotAfter(host.GetCertificate())
	return host.GetRevoked() || ok && s.now.After(end)
}
