package keystore

import (
	"fmt"
	"slices"
	"strings"

	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

// State is where a key stands, in Salt's words.
type State string

// The states of a key.
const (
	Pending  State = "pending"  // the first key of its id, awaiting a decision
	Accepted State = "accepted" // let in by every master
	Rejected State = "rejected" // refused or revoked
	Denied   State = "denied"   // offered while its id was taken or rejected, awaiting a decision
)

// Claim is one key offered under a minion id.
type Claim struct {
	Identity, Text string
	State          State
}

// Claims are the keys under one minion id, oldest first. Identities are
// distinct, and at most one key is accepted.
//
// No method changes its receiver. Each decision returns a new slice, which
// equals the old one if the state already held.
//
// A fingerprint argument is a key's [Fingerprint] or its identity, in either
// letter case, with or without colons. If no key has it the error matches
// [ErrKeyChanged], and if several do, [ErrConflict]. Deciding on an id without
// keys gives [ErrNoKey].
type Claims []Claim

// Accepted returns the key that masters let in.
func (c Claims) Accepted() (Claim, bool) { return c.first(Accepted) }

// Conflict reports whether a key awaits a decision that [Claims.Accept] will
// not make without a fingerprint, because the id is or was another key's.
func (c Claims) Conflict() bool {
	return c.count(Denied) > 0 || c.count(Pending, Accepted) > 1
}

// Mirror returns the one key that a master should hold for the id, in the
// directory of its state. A rejected file shuts the id out whatever key it holds,
// so there is none while another key is accepted or pending.
func (c Claims) Mirror() (Claim, bool) {
	if c.count(Pending, Accepted) > 0 {
		return c.Accepted()
	}
	return c.first(Rejected)
}

func (c Claims) first(state State) (Claim, bool) {
	for _, claim := range c {
		if claim.State == state {
			return claim, true
		}
	}
	return Claim{}, false
}

func (c Claims) count(states ...State) int {
	n := 0
	for _, claim := range c {
		if slices.Contains(states, claim.State) {
			n++
		}
	}
	return n
}

// choose returns the key with this fingerprint, or all keys if it is empty.
func (c Claims) choose(fingerprint string) (Claims, error) {
	if len(c) == 0 {
		return nil, fmt.Errorf("%w: none has been offered under this id; start the minion so that it offers one", ErrNoKey)
	}
	if fingerprint == "" {
		return c, nil
	}
	want := textfile.BareDigest(fingerprint)
	var chosen Claims
	for _, claim := range c {
		if want == claim.Identity || want == textfile.BareDigest(claim.fingerprint()) {
			chosen = append(chosen, claim)
		}
	}
	switch len(chosen) {
	case 0:
		return nil, fmt.Errorf("%w: this id now has %s, not %q; compare with `salt-call --local key.finger` on the minion",
			ErrKeyChanged, c.describe(Claim.fingerprint), fingerprint)
	case 1:
		return chosen, nil
	default:
		return nil, fmt.Errorf("%w: %d keys share that fingerprint; give --fingerprint one of their identities: %s",
			ErrConflict, len(chosen), chosen.describe(Claim.identity))
	}
}

func (c Claims) index(identity string) int {
	return slices.IndexFunc(c, func(claim Claim) bool { return claim.Identity == identity })
}

func (c Claims) describe(name func(Claim) string) string {
	parts := make([]string, len(c))
	for i, claim := range c {
		parts[i] = fmt.Sprintf("%s (%s)", name(claim), claim.State)
	}
	return strings.Join(parts, ", ")
}

func (c Claim) fingerprint() string { return Fingerprint(c.Text) }

func (c Claim) identity() string { return c.Identity }
