package authority

import (
	"context"
	"errors"
	"slices"
	"strings"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/admission"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

const maxImportedMinions = 500

// ImportMinions merges the keys of existing Salt masters, in one transaction.
func (a *Authority) ImportMinions(ctx context.Context, c Caller, r *pb.ImportMinionsRequest) (*pb.ImportMinionsResponse, error) {
	if err := c.RequireFullAdmin(); err != nil {
		return nil, err
	}
	if len(r.GetMinions()) > maxImportedMinions {
		return nil, errkind.Invalid.Errorf("one call imports %d ids at most; send them in batches", maxImportedMinions)
	}
	var ids []string
	seen := map[string][]keystore.Sighting{}
	for _, minion := range r.GetMinions() {
		id := minion.GetId()
		sightings, err := sightingsOf(minion)
		if err != nil {
			return nil, errkind.Invalid.Errorf("%.255q: %w", id, err)
		}
		if _, repeated := seen[id]; !repeated {
			ids = append(ids, id)
		}
		seen[id] = append(seen[id], sightings...)
	}
	reply := &pb.ImportMinionsResponse{}
	_, err := a.commit.Change(ctx, c, func(tx *state.Tx) error {
		for _, id := range ids {
			importMinion(tx, id, seen[id], reply)
		}
		if r.GetDryRun() {
			return errDryRun
		}
		return nil
	})
	if err != nil && !errors.Is(err, errDryRun) {
		return nil, err
	}
	return reply, nil
}

func sightingsOf(minion *pb.Minion) ([]keystore.Sighting, error) {
	if err := keystore.CheckID(minion.GetId()); err != nil {
		return nil, err
	}
	var seen []keystore.Sighting
	for i, claim := range state.Claims(minion) {
		if claim.State == "" {
			return nil, errors.New("each key needs a state: pending, accepted, rejected or denied")
		}
		key, err := keystore.ParseKey([]byte(claim.Text))
		if err != nil {
			return nil, err
		}
		seen = append(seen, keystore.Sighting{Key: key, State: claim.State, Master: commit.Clip(strings.Join(minion.GetKeys()[i].GetSeenBy(), ", "), 1024)})
	}
	return seen, nil
}

func importMinion(tx *state.Tx, id string, seen []keystore.Sighting, reply *pb.ImportMinionsResponse) {
	old := tx.Minion(id)
	here, earlier := reopenImport(&tx.View, old, seen)
	all := slices.Concat(earlier, seen)
	for i, s := range all {
		// A master that has not heard of the revocation must not bring a leaked key back, under any id.
		if s.State == keystore.Accepted && s.Key.Identity != state.AcceptedKey(old).GetIdentity() && tx.Compromised(s.Key.Identity) {
			all[i].State = keystore.Denied
			reply.Findings = append(reply.Findings, &pb.Finding{
				Code: string(admission.CompromisedKey), Subject: id,
				Cause: "a master accepts a key that was revoked here as compromised", Action: "it is not admitted; give that minion a new key",
			})
		}
	}
	claims, disputes := here.Merge(all, func(identity string) bool { return tx.WasCleaned(id, identity) })
	for _, d := range disputes {
		reply.Findings = append(reply.Findings, &pb.Finding{Code: d.Code, Subject: id, Cause: d.Cause, Action: d.Action})
	}
	next, changed := tx.WithClaims(id, old, claims), false
	for _, key := range next.GetKeys() {
		masters, was := mastersOf(seen, key.GetIdentity()), state.FindKey(old, key.GetIdentity())
		if key.GetState() == pb.State_STATE_DENIED && slices.ContainsFunc(all, func(s keystore.Sighting) bool {
			return s.State == keystore.Accepted && s.Key.Identity == key.GetIdentity()
		}) {
			key.Disputed = true
		}
		if was.GetState() == key.GetState() && was.GetText() == key.GetText() && was.GetDisputed() == key.GetDisputed() {
			if len(masters) > 0 {
				reply.Unchanged++
			}
			continue
		}
		changed = true
		for _, master := range masters {
			if master != "" && !slices.Contains(key.GetSeenBy(), master) {
				key.SeenBy = append(slices.Clip(key.GetSeenBy()), master)
			}
		}
		tx.Log(state.KeyEvent(pb.Action_ACTION_IMPORTED, id, key, "as "+display.Word(key.GetState())))
		countImported(reply, key.GetState())
	}
	if changed {
		tx.PutMinion(next)
	}
}

// reopenImport returns what the authority holds under an id. If only imports have put it there,
// it is no decision but other masters' word. That is then returned as sightings, to be weighed
// against the new ones as if all masters were imported at once.
func reopenImport(v *state.View, old *pb.Minion, seen []keystore.Sighting) (here keystore.Claims, earlier []keystore.Sighting) {
	here = state.Claims(old)
	agrees := len(here) == 1 && !slices.ContainsFunc(seen, func(s keystore.Sighting) bool { return s.Key.Identity != here[0].Identity || s.State != here[0].State })
	decisions := []pb.Action{pb.Action_ACTION_ACCEPTED, pb.Action_ACTION_REJECTED, pb.Action_ACTION_REVOKED, pb.Action_ACTION_CLEANED, pb.Action_ACTION_SETTLED}
	if old == nil || agrees || v.HasSaltEvent(old.GetId(), decisions...) {
		return here, nil
	}
	for i, key := range old.GetKeys() {
		parsed, err := keystore.ParseKey([]byte(key.GetText()))
		if err != nil || here[i].State != keystore.Accepted && !key.GetDisputed() {
			continue
		}
		earlier = append(earlier, keystore.Sighting{Key: parsed, State: keystore.Accepted, Master: strings.Join(key.GetSeenBy(), ", ")})
		here[i].State = keystore.Denied
	}
	return here, earlier
}

func mastersOf(seen []keystore.Sighting, identity string) (masters []string) {
	for _, s := range seen {
		if s.Key.Identity == identity {
			masters = append(masters, s.Master)
		}
	}
	return masters
}

func countImported(reply *pb.ImportMinionsResponse, s pb.State) {
	for _, count := range reply.GetImported() {
		if count.GetState() == s {
			count.Names++
			return
		}
	}
	reply.Imported = append(reply.Imported, &pb.Count{Kind: pb.Kind_KIND_SALT, State: s, Names: 1})
}
