package cli

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/urfave/cli/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/glob"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
)

// plan is a command line turned into the exact names that the authority takes.
type plan struct {
	targets []*pb.Target
	// globs are those that led to targets.
	globs []*pb.Target
	// globbed is what the decision would change although nobody named it.
	globbed []*pb.Entry
	// unmatched has the failures of the globs that led to no target.
	unmatched []*pb.Outcome
	seen      map[targetKey]bool
}

type targetKey struct {
	name        string
	kind        pb.Kind
	fingerprint string
}

// add reports whether the target is new. A repeated clean would fail for no reason.
func (p *plan) add(key targetKey, matched bool) bool {
	if p.seen[key] {
		return false
	}
	p.seen[key] = true
	p.targets = append(p.targets, &pb.Target{Name: key.name, Kind: key.kind, Fingerprint: key.fingerprint, Matched: matched})
	return true
}

// resolve only reads, so that nothing has changed if it fails or is not confirmed.
func (v verb) resolve(c *cli.Context, admin pb.AdminServiceClient) (*plan, error) {
	if selectsGone(c) {
		return v.resolveGone(c, admin)
	}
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
		exact, entries, err := v.expand(c, admin, name, kind)
		switch {
		case err != nil:
			return nil, err
		case exact != "":
			p.add(targetKey{exact, kind, cmdline.Value[string](c, "fingerprint")}, false)
		case c.IsSet("fingerprint"):
			return nil, cmdline.Usagef("--fingerprint belongs to one host, and %q is a glob; give the exact name", name)
		case len(entries) == 0:
			p.unmatched = append(p.unmatched, v.noMatch(c, name))
		case kind == pb.Kind_KIND_FRONTEND && v.withdraws:
			p.unmatched = append(p.unmatched, refuseFrontends(c, entries)...)
		default:
			matches, p.globs = append(matches, entries...), append(p.globs, &pb.Target{Name: name, Kind: kind})
		}
	}
	v.addMatches(p, slices.DeleteFunc(matches, func(entry *pb.Entry) bool { return p.seen[targetKey{name: entry.GetName(), kind: kind}] }))
	return p, nil
}

// addMatches adds what globs selected, and nobody named.
func (v verb) addMatches(p *plan, matches []*pb.Entry) {
	// A name's certificates are withdrawn together, so its first entry stands for all.
	certnames := map[string]bool{}
	for _, entry := range matches {
		covered := entry.GetSerialOnly() && certnames[entry.GetName()]
		if (covered || p.add(v.pin(entry), true)) && slices.Contains(v.changes, entry.GetState()) {
			p.globbed = append(p.globbed, entry)
		}
		if entry.GetKind() == pb.Kind_KIND_PUPPET {
			certnames[entry.GetName()] = true
		}
	}
}

// expand returns the one name that an argument means, or else the entries that it selects as a glob.
//
// Anyone can offer a Salt key under the id "web*", so such an id never takes the
// glob's place. It is meant only if the glob matches nothing else, or if
// --fingerprint shows that one key is. Written "web[*]", it is always meant.
func (v verb) expand(c *cli.Context, admin pb.AdminServiceClient, text string, kind pb.Kind) (exact string, entries []*pb.Entry, err error) {
	if !glob.IsPattern(text) {
		return text, nil, nil
	}
	var isID, matchesOthers bool
	err = eachEntry(c.Context, admin, &pb.ListRequest{Pattern: text, Kind: kind, WithLost: v.withdraws}, func(entry *pb.Entry) error {
		isID, matchesOthers = isID || entry.GetName() == text, matchesOthers || entry.GetName() != text
		if v.selects(entry) && glob.Match(text, entry.GetName()) {
			entries = append(entries, entry)
		}
		return nil
	})
	switch name, escaped := glob.Unescape(text); {
	case err != nil:
		return "", nil, err
	case escaped && (matchesOthers || !isID):
		return name, nil, nil
	case isID && (!matchesOthers || c.IsSet("fingerprint")):
		return text, nil, nil
	case isID:
		ui.Notef(c, "%s is taken as a glob. For the host of that very name, write %s.", display.Shell(text), display.Shell(glob.Escape(text)))
	}
	return "", entries, nil
}

// selects reports whether a glob takes an entry that it matches.
func (v verb) selects(entry *pb.Entry) bool {
	if entry.GetSerialOnly() && !v.withdraws {
		return false
	}
	return slices.Contains(v.changes, entry.GetState()) || slices.Contains(v.holds, entry.GetState())
}

// refuseFrontends keeps a slip in a glob from cutting off every master and its compiler.
func refuseFrontends(c *cli.Context, entries []*pb.Entry) []*pb.Outcome {
	var outcomes []*pb.Outcome
	for _, entry := range slices.CompactFunc(entries, func(x, y *pb.Entry) bool { return x.GetName() == y.GetName() }) {
		outcome := &pb.Outcome{Name: entry.GetName(), Kind: entry.GetKind(), Result: pb.Result_RESULT_REFUSED}
		outcome.Message = fmt.Sprintf("a glob never reaches a frontend; run `%s`", decisionLine(c, entry.GetName(), c.Command.Name, "--kind", "frontend"))
		outcomes = append(outcomes, outcome)
	}
	return outcomes
}

// pin ties a target to what was listed, in case the host enrols anew meanwhile.
func (v verb) pin(entry *pb.Entry) targetKey {
	key := targetKey{name: entry.GetName(), kind: entry.GetKind()}
	// Choosing between two keys that claim one id is for a person. Without a fingerprint the authority refuses.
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
	return &pb.Outcome{
		Name:    pattern,
		Result:  pb.Result_RESULT_NOT_FOUND,
		Message: fmt.Sprintf("nothing that can be %s matches; see `%s`", v.done, decisionLine(c, pattern, words...)),
	}
}

// confirm returns nil if the operator agrees to the command's acting on entries.
func confirm(c *cli.Context, entries []*pb.Entry) error {
	table, names := display.Table{Indent: "  "}, map[string]bool{}
	for _, entry := range entries {
		table.Row(display.Name(entry.GetName()), display.Word(entry.GetKind()), display.Word(entry.GetState()))
		names[entry.GetName()] = true
	}
	action := c.Command.Name + " " + ui.Plural(len(names), "name")
	if !ui.CanAsk() {
		chooser := "a glob"
		if selectsGone(c) {
			chooser = "a filter"
		}
		return cmdline.Usagef("%s would %s, so nothing was changed; review them with --dry-run, then add --yes", chooser, action)
	}
	return ui.Confirm(c, fmt.Sprintf("%sThis will %s, and cannot be undone. Go on?", &table, action))
}
