package main

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/cmdline"
	"github.com/fleetpki/fleetpki/internal/display"
	"github.com/fleetpki/fleetpki/internal/glob"
)

// plan is a command line turned into the exact names that the authority takes.
type plan struct {
	targets []*pb.Target
	// globbed is what the decision would change although nobody named it.
	globbed []*pb.Entry
	// unmatched has a failure for each glob that selected nothing.
	unmatched []*pb.Outcome
	seen      map[targetKey]bool
}

type targetKey struct {
	name        string
	kind        pb.Kind
	fingerprint string
}

// add reports whether the target is new. A repeated clean would fail for no reason.
func (p *plan) add(key targetKey) bool {
	if p.seen[key] {
		return false
	}
	p.seen[key] = true
	p.targets = append(p.targets, &pb.Target{Name: key.name, Kind: key.kind, Fingerprint: key.fingerprint})
	return true
}

// resolve only reads, so that nothing has changed if it fails or is not confirmed.
func (v verb) resolve(c *cli.Context, admin pb.AdminServiceClient) (*plan, error) {
	p := &plan{seen: map[targetKey]bool{}}
	kind := cmp.Or(v.kind, chosenKind(c))
	var matches []*pb.Entry
	if c.Bool("all") {
		var err error
		if matches, err = listEntries(c.Context, admin, &pb.ListRequest{Kind: kind, States: v.changes}); err != nil {
			return nil, err
		}
	}
	for _, name := range c.Args().Slice() {
		entries, exact, err := v.expand(c, admin, name, kind)
		switch {
		case err != nil:
			return nil, err
		case exact:
			p.add(targetKey{name, kind, cmdline.Value[string](c, "fingerprint")})
		case c.IsSet("fingerprint"):
			return nil, cmdline.Usagef("--fingerprint belongs to one host, and %q is a glob; give the exact name", name)
		case len(entries) == 0:
			p.unmatched = append(p.unmatched, v.noMatch(c, name))
		}
		matches = append(matches, entries...)
	}
	for _, entry := range matches {
		named := p.seen[targetKey{name: entry.GetName(), kind: kind}]
		if !named && p.add(v.pin(entry)) && slices.Contains(v.changes, entry.GetState()) {
			p.globbed = append(p.globbed, entry)
		}
	}
	return p, nil
}

// expand returns the entries that a glob selects. A name that a host has is
// exact, whatever its characters: a Salt id may well be "web*".
func (v verb) expand(c *cli.Context, admin pb.AdminServiceClient, name string, kind pb.Kind) (entries []*pb.Entry, exact bool, err error) {
	if !glob.IsPattern(name) {
		return nil, true, nil
	}
	err = eachEntry(c.Context, admin, &pb.ListRequest{Pattern: name, Kind: kind}, func(entry *pb.Entry) error {
		exact = exact || entry.GetName() == name
		if slices.Contains(v.changes, entry.GetState()) || slices.Contains(v.holds, entry.GetState()) {
			entries = append(entries, entry)
		}
		return nil
	})
	if exact {
		return nil, true, err
	}
	return entries, false, err
}

// pin ties a target to what was listed, in case the host enrols anew meanwhile.
func (v verb) pin(entry *pb.Entry) targetKey {
	key := targetKey{name: entry.GetName(), kind: entry.GetKind()}
	// Choosing between rivals is for a person. Without a fingerprint the authority refuses.
	if !v.picksWinner || !entry.GetConflict() {
		// A Salt key's identity serves as a fingerprint, and survives a respelling.
		key.fingerprint = cmp.Or(entry.GetIdentity(), entry.GetFingerprint())
	}
	return key
}

func (v verb) noMatch(c *cli.Context, pattern string) *pb.Outcome {
	words := []string{"list", "--all"}
	if c.IsSet("kind") {
		words = append(words, "--kind", display.Word(chosenKind(c)))
	}
	if strings.HasPrefix(pattern, "-") {
		words = append(words, "--")
	}
	return &pb.Outcome{
		Name:    pattern,
		Result:  pb.Result_RESULT_NOT_FOUND,
		Message: fmt.Sprintf("nothing that can be %s matches; see `%s`", v.done, commandLine(c, append(words, pattern)...)),
	}
}
