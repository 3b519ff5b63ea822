package policy

import (
	"slices"
	"strings"

	"github.com/fleetpki/fleetpki/internal/authority/identity"
)

// nameIndex finds the rules whose names begin and end as a host's does, so that a long policy costs
// little more than a short one. It only passes over rules that cannot fit: Rule.fit alone decides.
type nameIndex struct {
	// places has the rules' positions by the ends of their names.
	places map[ends][]int
	// shapes are the lengths that those ends come in, which in a fleet's names are few.
	shapes []shape
}

type shape struct{ prefix, suffix int }

func (x *nameIndex) add(place int, rule *Rule) {
	if x.places == nil {
		x.places = map[ends][]int{}
	}
	for _, name := range rule.names {
		x.places[name.ends] = append(x.places[name.ends], place)
		if s := (shape{len(name.ends.prefix), len(name.ends.suffix)}); !slices.Contains(x.shapes, s) {
			x.shapes = append(x.shapes, s)
		}
	}
}

// candidates returns positions in the policy's order, for a name in lower case.
func (x *nameIndex) candidates(name string) (places []int) {
	for _, s := range x.shapes {
		if max(s.prefix, s.suffix) <= len(name) {
			places = append(places, x.places[ends{name[:s.prefix], name[len(name)-s.suffix:]}]...)
		}
	}
	slices.Sort(places)
	return slices.Compact(places)
}

// sieve passes over the rules whose claims want plain text that a JWT lacks. Many rules may
// share their names and differ only in an account or a role, and expressions are slow to run.
type sieve struct {
	who *identity.Verified
	// values are those of the claims that were looked at, by claim.key.
	values map[string][]string
}

func (s sieve) mayHold(claims []claim) bool {
	for i := range claims {
		if s.who == nil {
			return true // Rule.fit says at once what a rule makes of no identity.
		}
		values, seen := s.values[claims[i].key]
		if !seen {
			values = s.who.Values(claims[i].path...)
			s.values[claims[i].key] = values
		}
		if !slices.ContainsFunc(values, claims[i].mayMatch) {
			return false
		}
	}
	return true
}

func (c *claim) mayMatch(value string) bool {
	for i := range c.patterns {
		if !slices.ContainsFunc(c.patterns[i].plain, func(part string) bool { return !strings.Contains(value, part) }) {
			return true
		}
	}
	return false
}

// plainParts returns text that every match of a pattern holds. It stops at a set, which is for package glob to read.
func plainParts(pattern string) []string {
	before, _, _ := strings.Cut(captureName.ReplaceAllString(pattern, "*"), "[")
	return strings.FieldsFunc(before, func(r rune) bool { return r == '*' || r == '?' })
}
