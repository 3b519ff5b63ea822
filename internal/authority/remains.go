package authority

import (
	"context"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/admission"
	"github.com/fleetpki/fleetpki/internal/state"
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
			for _, name := range frontends[state.FoldCase(o.GetName())] {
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
	for _, p := range s.spellings[state.FoldCase(o.GetName())] {
		switch {
		case p.name == o.GetName() && (o.GetKind() != pb.Kind_KIND_FRONTEND || !isSuccess(o.GetResult())):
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
