package authority

import (
	"context"
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/admission"
	"github.com/fleetpki/fleetpki/internal/authority/recovery"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/netaddr"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

// Revoke revokes every unexpired certificate of each name, and rejects its accepted Salt key.
func (a *Authority) Revoke(ctx context.Context, c Caller, s *pb.Selection, reason int32) (*pb.Decision, error) {
	if _, known := state.RevocationReasons[reason]; !known {
		return nil, errkind.Invalid.Errorf("%d is not a reason to revoke a host; use 0, 1, 3, 4, 5 or 9", reason)
	}
	return a.withdraw(ctx, c, s, revoking, reason, rules{
		pb.Kind_KIND_PUPPET:   reachingRekeyed(reachingCleaned(revokeHost(c, reason), reason), reason),
		pb.Kind_KIND_SALT:     reachingCleaned(revokeMinion(reason), reason),
		pb.Kind_KIND_FRONTEND: reachingPool(revokeMember(pb.Role_ROLE_FRONTEND, reason), revoking, reason),
		pb.Kind_KIND_ADMIN:    revokeMember(pb.Role_ROLE_ADMIN, reason),
	})
}

// Clean revokes, and then frees each name.
func (a *Authority) Clean(ctx context.Context, c Caller, s *pb.Selection) (*pb.Decision, error) {
	return a.withdraw(ctx, c, s, cleaning, state.ReasonCessationOfOperation, cleanRules(c))
}

func cleanRules(c Caller) rules {
	return rules{
		pb.Kind_KIND_PUPPET:   cleanHost(c),
		pb.Kind_KIND_SALT:     saltRule(keystore.Claims.Remove, putKeys),
		pb.Kind_KIND_FRONTEND: reachingPool(revokeMember(pb.Role_ROLE_FRONTEND, state.ReasonCessationOfOperation), cleaning, state.ReasonCessationOfOperation),
		pb.Kind_KIND_ADMIN:    revokeMember(pb.Role_ROLE_ADMIN, state.ReasonCessationOfOperation),
	}
}

// reachHost finds the host that a revocation is about. An import can leave live
// certificates under a name that has no host, and those must stay revocable, whatever the clock says.
func reachHost(tx *state.Tx, c Caller, target *pb.Target) (host *pb.Host, obstacle *verdict) {
	host = tx.Host(target.GetName())
	if host == nil {
		if target.GetFingerprint() != "" || !tx.HoldsSerials(target.GetName(), time.Time{}) {
			return nil, &notFound
		}
		return nil, nil
	}
	if !fitsHost(target, host) {
		return nil, new(wrongFingerprint(target, host))
	}
	if err := admission.CheckRevoking(c, host); err != nil {
		return nil, new(refused(err))
	}
	return host, nil
}

func revokeHost(c Caller, reason int32) rule {
	return func(tx *state.Tx, target *pb.Target) verdict {
		host, obstacle := reachHost(tx, c, target)
		if obstacle != nil {
			return *obstacle
		}
		name := target.GetName()
		if host.GetRequest() != nil && len(tx.LiveCertificates(pb.Role_ROLE_AGENT, name, tx.Earliest()))+len(tx.LostCertificates(pb.Role_ROLE_AGENT, name)) == 0 {
			return misses("%s has no certificate, only a waiting request; use `fleetpki reject`", name)
		}
		revoked := tx.RevokeAll(pb.Role_ROLE_AGENT, name, reason)
		signed := state.HostState(host) == pb.State_STATE_SIGNED
		if signed {
			host.Revoked, host.Since = true, timestamppb.New(tx.Now())
			tx.PutHost(host)
		}
		if signed && revoked == 0 {
			tx.Log(state.HostEvent(pb.Action_ACTION_REVOKED, host, ""))
		}
		return hostDone(signed || revoked > 0, host)
	}
}

func cleanHost(c Caller) rule {
	return func(tx *state.Tx, target *pb.Target) verdict {
		host, obstacle := reachHost(tx, c, target)
		if obstacle != nil {
			return *obstacle
		}
		if err := admission.CheckFreeing(&tx.View, c, host, tx.Earliest()); err != nil {
			return refused(err)
		}
		tx.FreeHost(target.GetName(), state.ReasonCessationOfOperation)
		return hostDone(true, host)
	}
}

// reachingCleaned extends a revocation for a leak to the key that a name had last, if that has been cleaned away.
func reachingCleaned(revoke rule, reason int32) rule {
	return func(tx *state.Tx, target *pb.Target) verdict {
		v := revoke(tx, target)
		if reason != state.ReasonKeyCompromise || target.GetFingerprint() != "" || !v.beside && v.result != pb.Result_RESULT_NOT_FOUND {
			return v
		}
		identity := tx.LastAdmittedKey(target.GetKind(), target.GetName())
		if identity == "" {
			return v
		}
		v = done(!tx.Compromised(identity), "", "")
		if v.message = "the name was cleaned before, and the key that it had is never admitted again"; !tx.Compromised(identity) {
			tx.PutCompromised(identity)
			tx.Log(&pb.Event{Action: pb.Action_ACTION_REVOKED, Kind: target.GetKind(), Name: target.GetName(), Detail: "key compromise, of the key " + identity + " that it had until it was cleaned"})
		}
		return v
	}
}

// reachingRekeyed extends a revocation for a leak to the keys that a host has moved from since it enrolled.
// A thief may have made that move, and the real host would then enrol again with the stolen key.
func reachingRekeyed(revoke rule, reason int32) rule {
	return func(tx *state.Tx, target *pb.Target) verdict {
		v := revoke(tx, target)
		if reason != state.ReasonKeyCompromise || !rpc.Succeeded(v.result) || v.beside {
			return v
		}
		for _, issuance := range tx.RekeyedFrom(target.GetName()) {
			tx.Revoke(issuance, reason)
			v.result = pb.Result_RESULT_CHANGED
		}
		return v
	}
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

// withdrawalVerb tells Revoke from Clean, which reaches less far.
type withdrawalVerb int

const (
	revoking withdrawalVerb = iota
	cleaning
)

// withdrawal is one call of Revoke or Clean.
//
// One machine can be on record several times. Salt keeps the letter case of a
// host's name and Puppet lowers it, and a compiler shares its name with the
// frontend beside it. A withdrawal ends the parts that surely belong together,
// and leaves the rest for a [survey] to name.
type withdrawal struct {
	caller Caller
	verb   withdrawalVerb
	reason int32
	rules  rules
	// wholeMachine is the selection's, and the rest is unused without it.
	wholeMachine bool
	// spellings are the parts that each name has in any letter case, by the folded name.
	spellings map[string][]part
	// keys are the public keys that each part held until it was decided on.
	keys map[part][]heldKey
}

func (a *Authority) withdraw(ctx context.Context, c Caller, s *pb.Selection, verb withdrawalVerb, reason int32, r rules) (*pb.Decision, error) {
	if err := checkSelection(c, s); err != nil {
		return nil, err
	}
	w := &withdrawal{caller: c, verb: verb, reason: reason, rules: r, wholeMachine: s.GetWholeMachine(), spellings: map[string][]part{}, keys: map[part][]heldKey{}}
	for _, kind := range hostKinds(pb.Kind_KIND_UNSPECIFIED) {
		if w.wholeMachine {
			r[kind] = w.notingKeys(r[kind])
		}
		r[kind] = w.reachingLost(r[kind])
	}
	decide := func(tx *state.Tx, target *pb.Target) []*pb.Outcome {
		if target == s.GetTargets()[0] {
			for _, pattern := range s.GetGlobs() {
				w.note(tx, pattern, true)
			}
		}
		return w.decide(tx, target)
	}
	if !w.wholeMachine {
		return a.decideEach(ctx, c, s, decide)
	}
	// Only the names are looked up outside the write lock. What they hold is read inside.
	for _, target := range s.GetTargets() {
		if err := a.db.View(ctx, func(v *state.View) error {
			w.spellings[netaddr.FoldCase(target.GetName())] = spellingsOf(v, target.GetName())
			return nil
		}); err != nil {
			return nil, err
		}
	}
	decision, err := a.decideEach(ctx, c, s, decide)
	if err != nil {
		return nil, err
	}
	// The search comes second, so that no revocation waits for it.
	if err = a.findRemains(ctx, w, decision.GetOutcomes()); err != nil && !s.GetDryRun() {
		err = fmt.Errorf("the decision is stored, but the search for what it leaves standing failed: %w", err)
	}
	return decision, err
}

func spellingsOf(v *state.View, name string) []part {
	// A waiting request is in lower case, and has no certificate to be found by.
	parts := []part{{pb.Kind_KIND_PUPPET, netaddr.FoldCase(name)}}
	for _, certname := range v.CertnameSpellings(name) {
		if certname != parts[0].name {
			parts = append(parts, part{pb.Kind_KIND_PUPPET, certname})
		}
	}
	ids := v.MinionSpellings(name)
	for _, id := range v.LossSpellings(name) {
		if !slices.Contains(ids, id) && len(lostKeys(v, id)) > 0 {
			ids = append(ids, id)
		}
	}
	for _, id := range ids {
		parts = append(parts, part{pb.Kind_KIND_SALT, id})
	}
	return parts
}

func (w *withdrawal) decide(tx *state.Tx, target *pb.Target) []*pb.Outcome {
	name, kind := target.GetName(), target.GetKind()
	var further []part
	guess := false
	switch {
	case target.GetFingerprint() != "" || mayReach(w.caller, kind, name) != nil:
	case kind == pb.Kind_KIND_FRONTEND && hasJoined(tx, name):
		// The frontend can read its compiler's key, whoever had that certified.
		further = []part{{pb.Kind_KIND_PUPPET, name}}
	case kind == pb.Kind_KIND_UNSPECIFIED && w.wholeMachine:
		further, guess = w.otherSpellings(tx, name)
		if !w.caller.Limited() && (w.namesMachine(tx, name) || state.AcceptedKey(tx.Minion(name)) != nil) {
			w.note(tx, &pb.Target{Name: netaddr.FoldCase(name)}, false)
		}
		if w.verb == revoking && !w.caller.Limited() && hasJoined(tx, name) {
			further = append(further, part{pb.Kind_KIND_FRONTEND, name})
		}
	}
	outcomes := w.rules.apply(tx, w.caller, target, further)
	if guess {
		outcomes = slices.DeleteFunc(outcomes, func(o *pb.Outcome) bool { return o.GetResult() == pb.Result_RESULT_NOT_FOUND })
		outcomes = append(outcomes, part{pb.Kind_KIND_SALT, name}.outcome(verdict{
			result:  pb.Result_RESULT_REFUSED,
			message: "several Salt ids differ from this name only in letter case, so none was chosen; give the machine's id as it is spelled",
		}))
	}
	return outcomes
}

func hasJoined(tx *state.Tx, frontend string) bool {
	return len(tx.IssuedTo(pb.Role_ROLE_FRONTEND, frontend))+len(tx.LostCertificates(pb.Role_ROLE_FRONTEND, frontend)) > 0
}

// otherSpellings returns the parts that are surely the named machine's, though
// in another letter case. guess means that it has an accepted Salt key under one
// of several ids, and nothing says which.
func (w *withdrawal) otherSpellings(tx *state.Tx, name string) (parts []part, guess bool) {
	all := w.spellings[netaddr.FoldCase(name)]
	others := slices.DeleteFunc(slices.Clone(all), func(p part) bool { return p.name == name })
	if len(others) == 0 {
		return nil, false
	}
	ids, anyAccepted := admittedIDs(&tx.View, all)
	if !slices.Contains(ids, name) && !w.namesMachine(tx, name) {
		return nil, false
	}
	if len(ids) > 1 {
		// Two machines share the spelling, so neither a Salt id nor a certname can be told to be this one's.
		return nil, anyAccepted && !slices.Contains(ids, name)
	}
	return slices.DeleteFunc(others, func(p part) bool {
		return !w.caller.Covers(p.name) || p.kind == pb.Kind_KIND_SALT && !slices.Contains(ids, p.name)
	}), false
}

// namesMachine reports whether a name that is no admitted Salt id may stand for
// its other spellings. Anyone can leave a request or a key under "WEB1", and
// cleaning that away, once or twice, must not cost web1 its certificate.
func (w *withdrawal) namesMachine(tx *state.Tx, name string) bool {
	n := tx.Certname(name, tx.Earliest())
	if n.Host.GetCertificate() != nil || len(n.SerialOnly)+len(tx.LostCertificates(pb.Role_ROLE_AGENT, name)) > 0 {
		return true
	}
	return w.verb == revoking && n.Host == nil && tx.Minion(name) == nil
}

// admittedIDs returns the Salt ids among parts that are machines: those with an
// accepted key, and those that were revoked while such a key was accepted, or
// with none accepted, at any time. So a key that anyone offers shadows nothing, a host
// may be rebuilt under another spelling, and a repeated command does not move
// on to the next machine.
func admittedIDs(v *state.View, parts []part) (ids []string, anyAccepted bool) {
	var since time.Time
	var withdrawn []string
	for _, p := range parts {
		if p.kind != pb.Kind_KIND_SALT {
			continue
		}
		key := state.AcceptedKey(v.Minion(p.name))
		if lost := lostKeys(v, p.name); key == nil && len(lost) > 0 {
			key = lost[0].GetKey()
		}
		if key == nil {
			withdrawn = append(withdrawn, p.name)
			continue
		}
		if accepted := key.GetSince().AsTime(); !anyAccepted || accepted.Before(since) {
			since = accepted
		}
		ids, anyAccepted = append(ids, p.name), true
	}
	for _, id := range withdrawn {
		if slices.ContainsFunc(v.SaltRevocations(id), func(item *pb.HistoryItem) bool { return !item.GetTime().AsTime().Before(since) }) {
			ids = append(ids, id)
		}
	}
	return ids, anyAccepted
}

// notingKeys makes a rule remember the keys that it withdraws, which a clean forgets.
func (w *withdrawal) notingKeys(decide rule) rule {
	return func(tx *state.Tx, target *pb.Target) verdict {
		p := part{target.GetKind(), target.GetName()}
		held := heldKeys(&tx.View, target)
		v := decide(tx, target)
		if rpc.Succeeded(v.result) {
			w.keys[p] = append(w.keys[p], held...)
		}
		return v
	}
}

// A withdrawal also ends what a restore lost of a machine. What a frontend has told
// of ends at once. For the rest the withdrawal is noted, and applied when one does.

// lostKeys returns the Salt keys of an id that `settle --redo` would accept.
func lostKeys(v *state.View, id string) []*pb.Loss {
	var lost []*pb.Loss
	for l := range v.OpenLosses(id, "") {
		if loss := l.GetLoss(); loss.GetMinionId() == id && state.LossState(loss) == pb.State_STATE_ACCEPTED && v.StillOpen(l, time.Time{}) {
			lost = append(lost, loss)
		}
	}
	return lost
}

// reachingLost extends a host's rule to its lost Salt keys, and notes the withdrawal.
func (w *withdrawal) reachingLost(decide rule) rule {
	return func(tx *state.Tx, target *pb.Target) verdict {
		if w.verb == cleaning && target.GetKind() == pb.Kind_KIND_SALT {
			if err := admission.CheckReinstating(&tx.View, w.caller, tx.Minion(target.GetName())); err != nil {
				return refused(err)
			}
		}
		for _, loss := range lostKeys(&tx.View, target.GetName()) {
			// Once the key is on record, the rule deals with it like any other, and closes its loss.
			if target.GetKind() == pb.Kind_KIND_SALT && recovery.NamesKey(target.GetFingerprint(), loss.GetKey()) {
				recovery.RejectLostKey(tx, loss, w.reason == state.ReasonKeyCompromise, "a restore had lost its acceptance")
			}
		}
		v := decide(tx, target)
		if rpc.Succeeded(v.result) || target.GetFingerprint() == "" && (v.beside || v.result == pb.Result_RESULT_NOT_FOUND) {
			w.note(tx, target, false)
		}
		return v
	}
}

func (w *withdrawal) note(tx *state.Tx, target *pb.Target, glob bool) {
	tx.PutWithdrawal(&pb.Withdrawal{
		Kind: target.GetKind(), Name: target.GetName(), Glob: glob, AdminPatterns: w.caller.Grant.GetPatterns(), Clean: w.verb == cleaning, Reason: w.reason,
	})
}

// listLost lists what a withdrawal would reach among the losses of a kind.
func (a *Authority) listLost(ctx context.Context, kind pb.Kind, l *listing) error {
	read := func(v *state.View, r state.Range) []*pb.OpenLoss {
		page, _ := a.recovery.Page(v, &pb.ListLossesRequest{After: r.After})
		return page
	}
	id := func(open *pb.OpenLoss) string { return state.OpenLossID(open.GetLoss()) }
	return state.EachPage(ctx, a.db, state.Range{Limit: rpc.MaxTargets}, read, id, func(page []*pb.OpenLoss) error {
		var entries []*pb.Entry
		for _, open := range page {
			loss, view := open.GetLoss(), recovery.Describe(open)
			e := &pb.Entry{
				Name: view.GetName(), Kind: kind, State: view.GetState(), Serial: view.GetSerial(), SerialOnly: kind == pb.Kind_KIND_PUPPET,
				Fingerprint: view.GetFingerprint(), Identity: loss.GetKey().GetIdentity(), Note: "a restore lost it",
			}
			// Until its revocation is settled, a certificate works.
			if kind == pb.Kind_KIND_PUPPET && !loss.GetOnRecord() {
				e.State = pb.State_STATE_SIGNED
			}
			if view.GetKind() == kind && e.GetState() != pb.State_STATE_REVOKED && l.wants(e.GetName()) {
				entries = append(entries, e)
			}
		}
		return l.emit(entries)
	})
}
