package keystore

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// disputed is the state of a key that some master accepts and a merge will not.
// It lists as a conflict until an admin decides it.
const disputed = Denied

// Sighting is a key as one master holds it.
type Sighting struct {
	Key    Key
	State  State
	Master string
}

// Dispute is why a merge left an id otherwise than some master has it.
type Dispute struct {
	// Code is "conflict", "barred", "withdrawn", "rival" or "full".
	Code string
	// Cause names each key and where it was seen. Action says what is left to do.
	Cause, Action string
}

const fixChoose = "compare with `salt-call --local key.finger` on the minion, then use `fleetpki accept --fingerprint`"

// Merge adds what masters hold under one id. The accepted key stays accepted,
// and a rejected one rejected. Another is accepted only if nothing speaks against
// it: no second accepted key, no rejection of the id anywhere, and no earlier
// removal, which wasRemoved tells by identity. Merging again changes nothing.
func (c Claims) Merge(seen []Sighting, wasRemoved func(identity string) bool) (Claims, []Dispute) {
	m := merge{here: c, next: slices.Clone(c), seen: seen, wasRemoved: wasRemoved}
	m.mergeAccepted()
	for _, s := range m.sightings(Rejected) {
		if i, ok := m.place(s); ok && m.next[i].State != Accepted {
			m.next[i].State = Rejected
		}
	}
	m.mergeWaiting()
	for _, s := range seen {
		if i := m.next.index(s.Key.Identity); i >= 0 && m.next[i].Text != s.Key.Text && m.next[i].respelledBy(s.Key) {
			m.next[i].Text = s.Key.Text
		}
	}
	if len(m.disputes) == 0 && len(m.next) > 1 && m.next.Conflict() {
		m.dispute("rival", "another key waits under this id", "it is not admitted; "+fixChoose+", or `fleetpki reject`")
	}
	return m.next, m.disputes
}

type merge struct {
	here, next Claims
	seen       []Sighting
	wasRemoved func(identity string) bool
	disputes   []Dispute
}

func (m *merge) sightings(states ...State) []Sighting {
	return slices.DeleteFunc(slices.Clone(m.seen), func(s Sighting) bool { return !slices.Contains(states, s.State) })
}

// place returns the index of a sighting's key, which it adds as denied unless it was removed here.
func (m *merge) place(s Sighting) (int, bool) {
	if i := m.next.index(s.Key.Identity); i >= 0 {
		return i, true
	}
	if s.State != Accepted && m.wasRemoved(s.Key.Identity) {
		return 0, false
	}
	m.next = append(m.next, Claim{Identity: s.Key.Identity, Text: s.Key.Text, State: Denied})
	return len(m.next) - 1, true
}

func (m *merge) mergeAccepted() {
	accepted := m.sightings(Accepted)
	outcome := m.judge(accepted, m.sightings(Rejected))
	for _, s := range accepted {
		if i, _ := m.place(s); m.next[i].State == Pending || m.next[i].State == Denied {
			// The text that a master accepts is the one that the minion sends.
			m.next[i].State, m.next[i].Text = outcome, s.Key.Text
		}
	}
}

// judge returns the state for the keys that masters accept and that are undecided here.
func (m *merge) judge(accepted, rejected []Sighting) State {
	const noneAccepted = "no key is accepted, so a frontend locks this minion out; " + fixChoose
	anyBut := func(identity string) bool {
		return slices.ContainsFunc(accepted, func(s Sighting) bool { return s.Key.Identity != identity })
	}
	if held, ok := m.here.Accepted(); ok {
		if anyBut(held.Identity) {
			m.dispute("conflict", "a master accepts another key than the authority", "the authority's key stays accepted; to change that, "+fixChoose)
		} else if len(rejected) > 0 {
			m.dispute("conflict", "a master rejects an id that is accepted here", "it stays accepted, on that master too once it has a frontend; if that is wrong, use `fleetpki revoke`")
		}
		return disputed
	}
	switch {
	case len(accepted) == 0:
	case !slices.ContainsFunc(accepted, func(s Sighting) bool { return !anyFrom(rejected, s.Master) }):
		m.dispute("barred", "the id is both accepted and rejected on one master, where rejected wins", "it is rejected; to admit it, "+fixChoose)
		return Rejected
	case anyBut(accepted[0].Key.Identity):
		m.dispute("conflict", "masters accept different keys", noneAccepted)
	case len(rejected) > 0:
		m.dispute("conflict", "one master accepts this id and another rejects it", noneAccepted)
	case m.here.count(Rejected) > 0:
		m.dispute("conflict", "a master accepts an id that is rejected or revoked here", noneAccepted)
	case m.wasRemoved(accepted[0].Key.Identity):
		m.dispute("withdrawn", "a master accepts a key that was cleaned here", "it is rejected; once that master has a frontend, `fleetpki clean --fingerprint` forgets it again")
		return Rejected
	default:
		return Accepted
	}
	return disputed
}

func anyFrom(seen []Sighting, master string) bool {
	return slices.ContainsFunc(seen, func(s Sighting) bool { return s.Master == master })
}

// mergeWaiting keeps Salt's rule that a key is pending only while its id is free.
func (m *merge) mergeWaiting() {
	// A cleaned key that turns up again takes nothing from its successor.
	stale := slices.ContainsFunc(m.disputes, func(d Dispute) bool { return d.Code == "withdrawn" })
	taken := !stale && m.next.count(Accepted, Rejected) > m.here.count(Accepted, Rejected)
	if i := slices.IndexFunc(m.next, func(c Claim) bool { return c.State == Pending }); i >= 0 && taken {
		m.next[i].State = Denied
	}
	for _, s := range slices.Concat(m.sightings(Pending), m.sightings(Denied)) {
		if len(m.next) >= maxClaims && m.next.index(s.Key.Identity) < 0 {
			m.dispute("full", fmt.Sprintf("the id has too many keys to take %s", Fingerprint(s.Key.Text)), "that key is skipped; drop others with `fleetpki clean --fingerprint`")
			continue
		}
		if i, ok := m.place(s); ok && s.State == Pending && m.next.count(Pending, Accepted, Rejected) == 0 {
			m.next[i].State = Pending
		}
	}
}

func (m *merge) dispute(code, cause, action string) {
	var keys []string
	for _, claim := range m.here {
		keys = append(keys, fmt.Sprintf("%s %s here", claim.fingerprint(), claim.State))
	}
	for _, s := range m.seen {
		keys = append(keys, fmt.Sprintf("%s %s in %s", Fingerprint(s.Key.Text), s.State, cmp.Or(s.Master, "the import")))
	}
	m.disputes = append(m.disputes, Dispute{Code: code, Cause: cause + ": " + strings.Join(keys, ", "), Action: action})
}
