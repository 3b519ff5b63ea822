package keystore

import (
	"fmt"
	"slices"
)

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
