package policy

import (
	"fmt"
	"slices"
	"strings"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

// index finds the few rules that may fit a host, so that a long policy costs little more
// than a short one. It only passes over rules that cannot fit: Rule.fit alone decides.
type index struct {
	// byEnds has the rules by the ends of their names, and shapes the lengths that those come in.
	byEnds map[ends][]entry
	shapes []shape
	// paths are those of the claims that clues are about.
	paths [][]string
}

type shape struct{ prefix, suffix int }

// entry is a rule's position, and the clue that the fewest other rules have. Many rules may
// share their names and differ only in an account or a role, and expressions are slow to run.
type entry struct {
	place int
	clue
}

// clue is plain text that the claim at one of the paths must hold. The zero clue asks nothing.
type clue struct {
	path int
	text string
}

func newIndex(rules []*Rule) index {
	x := index{byEnds: map[ends][]entry{}}
	clues, uses, paths := make([][]clue, len(rules)), map[clue]int{}, map[string]int{}
	for place, rule := range rules {
		for _, claim := range rule.claims {
			// Of several alternatives, none is needed.
			if len(claim.patterns) != 1 {
				continue
			}
			key := fmt.Sprintf("%q", claim.path)
			if _, known := paths[key]; !known {
				paths[key], x.paths = len(x.paths), append(x.paths, claim.path)
			}
			for _, text := range plainParts(claim.patterns[0].text) {
				clues[place] = append(clues[place], clue{paths[key], text})
				uses[clue{paths[key], text}]++
			}
		}
	}
	for place, rule := range rules {
		e := entry{place: place}
		if len(clues[place]) > 0 {
			e.clue = slices.MinFunc(clues[place], func(a, b clue) int { return uses[a] - uses[b] })
		}
		for _, name := range rule.names {
			x.byEnds[name.ends] = append(x.byEnds[name.ends], e)
			if s := (shape{len(name.ends.prefix), len(name.ends.suffix)}); !slices.Contains(x.shapes, s) {
				x.shapes = append(x.shapes, s)
			}
		}
	}
	return x
}

// plainParts returns text that every match of a pattern holds. It stops at a set, which is for package glob to read.
func plainParts(pattern string) []string {
	before, _, _ := strings.Cut(captureName.ReplaceAllString(pattern, "*"), "[")
	return strings.FieldsFunc(before, func(r rune) bool { return r == '*' || r == '?' })
}

// candidates returns positions in the policy, in its order.
func (x *index) candidates(h Host) (places []int) {
	name, values := foldFor(pb.Kind_KIND_PUPPET, h.Name), map[int]string{}
	holds := func(c clue) bool {
		if c.text == "" || h.Identity == nil {
			return true
		}
		if _, read := values[c.path]; !read {
			values[c.path] = strings.Join(h.Identity.Values(x.paths[c.path]...), "\n")
		}
		return strings.Contains(values[c.path], c.text)
	}
	for _, s := range x.shapes {
		if max(s.prefix, s.suffix) > len(name) {
			continue
		}
		for _, e := range x.byEnds[ends{name[:s.prefix], name[len(name)-s.suffix:]}] {
			if holds(e.clue) {
				places = append(places, e.place)
			}
		}
	}
	slices.Sort(places)
	return slices.Compact(places)
}
