package keystore

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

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

// maxClaims bounds what unauthenticated clients can store under one id. A full id
// refuses new keys rather than evicting old ones: eviction would let a flood push out
// the genuine key, and would make every offer a change to be recorded.
const maxClaims = 8

// Offer records that a minion presented key. As in Salt, the key is pending if
// the id is free, and denied if another key holds it or was rejected. A known key
// keeps its state, unless it was denied and the id has since become free. Its text is
// replaced only by a more usual spelling, and once it is accepted, only by the
// same text with LF for CRLF.
func (c Claims) Offer(key Key) (Claims, error) {
	if key.public == nil {
		return nil, fmt.Errorf("%w: it has not been parsed", ErrInvalidKey)
	}
	next := slices.Clone(c)
	i := c.index(key.Identity)
	switch {
	case i < 0 && len(c) >= maxClaims:
		return nil, fmt.Errorf("%w: this id already has %d; drop those that are not the minion's with `fleetpki clean --fingerprint`",
			ErrTooManyKeys, len(c))
	case i < 0:
		i, next = len(c), append(next, Claim{Identity: key.Identity, Text: key.Text, State: Denied})
	case c[i].Text != key.Text && c[i].respelledBy(key):
		next[i].Text = key.Text
	}
	if c.count(Pending, Accepted, Rejected) == 0 {
		next[i].State = Pending
	}
	return next, nil
}

// Accept makes the key with this fingerprint the accepted one, whatever its
// state, and rejects all others. Without a fingerprint it accepts an
// uncontested pending key, and never chooses between rivals.
func (c Claims) Accept(fingerprint string) (Claims, error) {
	chosen, err := c.choose(fingerprint)
	if err != nil {
		return nil, err
	}
	winner := chosen[0]
	if fingerprint == "" {
		if winner, err = c.uncontested(); err != nil {
			return nil, err
		}
	}
	next := slices.Clone(c)
	for i := range next {
		next[i].State = Rejected
	}
	next[c.index(winner.Identity)].State = Accepted
	return next, nil
}

func (c Claims) uncontested() (Claim, error) {
	if c.Conflict() {
		return Claim{}, fmt.Errorf("%w: this id has %s; run `salt-call --local key.finger` on the minion, then accept that key with --fingerprint",
			ErrConflict, c.describe(Claim.fingerprint))
	}
	for _, claim := range c {
		if claim.State != Rejected {
			return claim, nil
		}
	}
	return Claim{}, fmt.Errorf("%w: none is pending, and a rejected key is accepted again only with --fingerprint; this id has %s",
		ErrNoKey, c.describe(Claim.fingerprint))
}

// Reject refuses the pending and denied keys, or just the one with this
// fingerprint. It never touches the accepted key.
func (c Claims) Reject(fingerprint string) (Claims, error) {
	chosen, err := c.choose(fingerprint)
	if err != nil {
		return nil, err
	}
	if chosen.count(Pending, Denied) == 0 && chosen.count(Accepted) > 0 {
		return nil, fmt.Errorf("%w: the key is accepted, not waiting; withdraw it with `fleetpki revoke`", ErrNoKey)
	}
	return c.rejecting(chosen, Pending, Denied), nil
}

// Revoke rejects the accepted key, provided that it has this fingerprint if
// one is given. Keys that await a decision go on waiting.
func (c Claims) Revoke(fingerprint string) (Claims, error) {
	chosen, err := c.choose(fingerprint)
	if err != nil {
		return nil, err
	}
	if chosen.count(Accepted, Rejected) == 0 {
		return nil, fmt.Errorf("%w: the key is waiting, not accepted; refuse it with `fleetpki reject`", ErrNoKey)
	}
	return c.rejecting(chosen, Accepted), nil
}

// rejecting returns c with those chosen keys rejected that are in one of these states.
func (c Claims) rejecting(chosen Claims, states ...State) Claims {
	next := slices.Clone(c)
	for _, claim := range chosen {
		if slices.Contains(states, claim.State) {
			next[c.index(claim.Identity)].State = Rejected
		}
	}
	return next
}

// Remove forgets all keys, which frees the id, or just the one with this fingerprint.
func (c Claims) Remove(fingerprint string) (Claims, error) {
	chosen, err := c.choose(fingerprint)
	if err != nil {
		return nil, err
	}
	return slices.DeleteFunc(slices.Clone(c), func(claim Claim) bool { return chosen.index(claim.Identity) >= 0 }), nil
}

// The kinds of error in this package, for use with [errors.Is]. The error that
// wraps one gives the cause and the fix.
var (
	// ErrInvalidID means that a minion id cannot name a key file.
	ErrInvalidID = errors.New("invalid minion id")
	// ErrInvalidKey means that a text or file is not one usable RSA public key.
	ErrInvalidKey = errors.New("invalid minion key")
	// ErrKeyChanged means that none of an id's keys has the given fingerprint.
	ErrKeyChanged = errors.New("fingerprint does not match")
	// ErrConflict means that the caller has to say which key is meant.
	ErrConflict = errors.New("conflicting keys")
	// ErrNoKey means that an id has no key in a state that the decision applies to.
	ErrNoKey = errors.New("no such key")
	// ErrTooManyKeys means that an id holds as many keys as it may.
	ErrTooManyKeys = errors.New("too many keys")
)

const (
	maxIDLength = 255
	// keyCacheName is the list of ids that a master may keep among its accepted keys.
	keyCacheName = ".key_cache"
)

// CheckID returns an error matching [ErrInvalidID] unless a master can keep a
// key under id. Like Salt it allows spaces, newlines and glob characters, so a
// valid id is still untrusted text: quote it, and never use it as a pattern.
func CheckID(id string) error {
	var cause string
	switch {
	case id == "":
		cause = "is empty"
	case len(id) > maxIDLength:
		cause = fmt.Sprintf("is %d bytes long, and a file name holds %d", len(id), maxIDLength)
		id = id[:32] + "..."
	case !utf8.ValidString(id):
		cause = "is not valid UTF-8"
	case id == "." || id == "..":
		cause = "names a directory"
	case strings.ContainsAny(id, "/\\\x00"):
		cause = "contains a slash, a backslash or a NUL"
	case id == keyCacheName:
		cause = "is the name of Salt's key cache"
	default:
		return nil
	}
	return fmt.Errorf("%w: %q %s; set another id in the minion's configuration", ErrInvalidID, id, cause)
}
