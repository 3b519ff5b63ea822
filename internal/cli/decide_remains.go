package cli

import (
	"fmt"
	"slices"

	"github.com/urfave/cli/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/glob"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
)

// remainderJSON is something that revoke or clean left standing. One outside the
// admin's patterns has no name.
type remainderJSON struct {
	Name     string `json:"name,omitempty"`
	Kind     string `json:"kind"`
	State    string `json:"state"`
	Relation string `json:"relation"`
	Message  string `json:"message"`
	// Command ends it. With Forbidden, that takes an admin with fewer limits.
	Command   string `json:"command,omitempty"`
	Forbidden bool   `json:"forbidden,omitempty"`
}

// pruneRemains leaves in the outcomes what remains after the whole command, each
// thing once. The authority sees one batch at a time, and in a dry run it sees
// what the command would end.
func pruneRemains(c *cli.Context, onlyKind pb.Kind, outcomes []*pb.Outcome) {
	decided, named := map[targetKey]bool{}, map[targetKey]bool{}
	for _, o := range outcomes {
		if rpc.Succeeded(o.GetResult()) {
			decided[targetKey{name: o.GetName(), kind: o.GetKind()}] = true
		}
	}
	for _, o := range outcomes {
		o.Remains = slices.DeleteFunc(o.Remains, func(r *pb.Remainder) bool {
			if decided[targetKey{name: r.GetName(), kind: r.GetKind()}] && (!waits(r) || c.Command.Name != "revoke") {
				// The batch that ended it has looked for its clones anew.
				o.MoreRemain = o.GetMoreRemain() && c.Bool("dry-run")
				return true
			}
			key := targetKey{r.GetName(), r.GetKind(), r.GetFingerprint()}
			repeat := named[key] && r.GetName() != ""
			named[key] = true
			// Whoever asks for one kind of host knows that the other stays.
			oneKind := onlyKind == pb.Kind_KIND_PUPPET || onlyKind == pb.Kind_KIND_SALT
			return repeat || oneKind && r.GetRelation() == pb.Relation_RELATION_NAME && r.GetKind() != onlyKind
		})
	}
}

func waits(r *pb.Remainder) bool { return slices.Contains(rpc.WaitingStates(), r.GetState()) }

func printRemains(c *cli.Context, outcomes []*pb.Outcome) {
	for _, o := range outcomes {
		for _, r := range remaindersJSON(c, o) {
			ui.Notef(c, "warning: %s", r.Message)
			if r.Command != "" {
				ui.Notef(c, "  %s", r.Command)
			}
		}
		if o.GetMoreRemain() {
			ui.Notef(c, "warning: still more names have the key of %s; revoking one of those above names the next", display.Name(o.GetName()))
		}
	}
}

func remaindersJSON(c *cli.Context, o *pb.Outcome) []remainderJSON {
	return ui.Map(o.GetRemains(), func(r *pb.Remainder) remainderJSON {
		advice, command := remedy(c, o, r)
		return remainderJSON{
			Name: r.GetName(), Kind: display.Word(r.GetKind()), State: display.Word(r.GetState()), Relation: display.Word(r.GetRelation()),
			Message: describeRemainder(o, r) + "; " + advice, Command: command, Forbidden: r.GetForbidden(),
		}
	})
}

func describeRemainder(o *pb.Outcome, r *pb.Remainder) string {
	noun, standing := "Puppet certificate", "is still valid"
	switch {
	case r.GetKind() == pb.Kind_KIND_FRONTEND:
		noun = "frontend"
	case r.GetKind() == pb.Kind_KIND_SALT:
		noun, standing = "Salt key", "is still accepted"
	case waits(r):
		noun = "Puppet request"
	}
	if waits(r) {
		standing = "waits for a decision"
	}
	subject := "the " + noun + " " + display.Name(r.GetName())
	if r.GetName() == "" {
		subject = "a " + noun + " outside your patterns"
	}
	tie := "differs only in letter case from"
	switch {
	case r.GetRelation() == pb.Relation_RELATION_KEY:
		tie = "has the same public key as"
	case r.GetRelation() == pb.Relation_RELATION_FRONTEND:
		tie = "can pose as"
	case r.GetName() == o.GetName():
		tie = "has the name of the frontend"
	}
	return fmt.Sprintf("%s %s, and %s %s", subject, standing, tie, display.Name(o.GetName()))
}

// remedy returns the command that ends a remainder, and the words that lead up to it.
func remedy(c *cli.Context, o *pb.Outcome, r *pb.Remainder) (advice, command string) {
	advice = "to end it"
	if r.GetRelation() != pb.Relation_RELATION_KEY {
		advice = "if that machine is to be cut off"
	}
	name, words := glob.Escape(r.GetName()), []string{"revoke", "--kind", display.Word(r.GetKind())}
	switch {
	case r.GetName() == "" && r.GetRelation() == pb.Relation_RELATION_KEY && c.Command.Name != "revoke":
		return "tell an admin without limits, who finds its name in the authority's log", ""
	case r.GetName() == "":
		advice, name, words = "to learn its name", glob.Escape(o.GetName()), []string{"revoke", "--dry-run"}
	case waits(r):
		words = []string{"reject", "--kind", display.Word(r.GetKind()), "--fingerprint", r.GetFingerprint()}
	case c.IsSet("reason") && r.GetKind() != pb.Kind_KIND_SALT:
		words = append(words, "--reason", cmdline.Value[string](c, "reason"))
	}
	if !r.GetForbidden() {
		return advice + ", run:", decisionLine(c, name, words...)
	}
	// Another admin has a --dir of its own.
	return advice + ", ask an admin without limits to run:", display.Shell(slices.Concat([]string{"fleetpki"}, words, []string{"--", name})...)
}

// warnOfSaltOutcomes is for salt-key, whose result has no place for a block or for what remains.
func warnOfSaltOutcomes(c *cli.Context, outcomes []*pb.Outcome) {
	for _, o := range outcomes {
		if rpc.Succeeded(o.GetResult()) && o.GetMessage() != "" {
			ui.Notef(c, "warning: %s", o.GetMessage())
		}
	}
	pruneRemains(c, pb.Kind_KIND_SALT, outcomes)
	printRemains(c, outcomes)
}
