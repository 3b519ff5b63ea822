package saltkey

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/base/version"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
	keylist "github.com/fleetpki/fleetpki/internal/salt/saltkey"
	"github.com/fleetpki/fleetpki/keystore"
)

const (
	// Name is that of the command, and of a link that runs it.
	Name  = "salt-key"
	usage = "Usage: salt-key [options]\n\n"
	// pipeTimeout ends the wait on a pipe that was merely inherited, and will never answer.
	pipeTimeout = 5 * time.Second
)

var (
	verbs     = map[string]keylist.Verb{"accept": keylist.Accept, "reject": keylist.Reject, "delete": keylist.Delete}
	pastTense = map[keylist.Verb]string{keylist.Accept: "accepted", keylist.Reject: "rejected", keylist.Delete: "deleted"}
)

// Admin is what salt-key shares with the other commands that decide.
type Admin struct {
	// Connect calls use with a connection to the authority that --dir leads to.
	Connect func(c *cli.Context, use func(pb.AdminServiceClient) error) error
	// AwaitFiles returns once every master's key files have a revision.
	AwaitFiles func(ctx context.Context, admin pb.AdminServiceClient, revision uint64) error
	// Warn names what may still let in the machines whose keys were removed, or keep out those that were accepted.
	Warn func(*cli.Context, []*pb.Outcome)
}

// Command returns the command. It needs the flag --dir, which it sets from its own options.
func Command(a Admin) *cli.Command {
	return &cli.Command{
		Name:            Name,
		Usage:           "manage Salt keys with the options and output of Salt's salt-key",
		ArgsUsage:       "[options]",
		SkipFlagParsing: true,
		Description: `A link named salt-key to this program runs this command. As in Salt, a GLOB may
be several with commas between, no match is a success, and wrong usage exits 64.
A change returns once every master's key files and dropfile have it.

Examples:
  fleetpki salt-key -L
  fleetpki salt-key -ya 'web*'
  fleetpki salt-key --finger-all --output=json

Options:
` + optionTable(),
		Action: a.run,
	}
}

// IsProgram reports whether the program was started under salt-key's name.
func IsProgram(program string) bool {
	return strings.TrimSuffix(strings.ToLower(filepath.Base(program)), ".exe") == Name
}

func (a Admin) run(c *cli.Context) error {
	call, err := parse(c.Args().Slice())
	if err != nil {
		return UsageError{err}
	}
	for _, warning := range call.warnings {
		ui.Notef(c, "warning: %s", warning)
	}
	switch call.action {
	case "help":
		ui.Printf(c, "%s%s", usage, c.Command.Description)
		return nil
	case "version":
		ui.Printf(c, "salt-key (fleetpki %s)\n", version.String())
		return nil
	case "gen-keys":
		return call.generate(c)
	}
	if err := c.Set("dir", call.given["dir"]); err != nil {
		return err
	}
	return a.Connect(c, func(admin pb.AdminServiceClient) error {
		if verb, changes := verbs[call.action]; changes {
			return a.change(c, call, admin, verb)
		}
		return call.query(c, keylist.Remote(admin))
	})
}

func (s *call) query(c *cli.Context, authority keylist.Authority) (err error) {
	var listing keylist.Listing
	switch s.action {
	case "print":
		listing, err = keylist.Print(c.Context, authority, keylist.Match(s.subject))
	case "finger":
		listing, err = keylist.Finger(c.Context, authority, keylist.Match(s.subject), s.hash)
	default:
		listing, err = keylist.List(c.Context, authority, keylist.DirsNamed(s.subject))
	}
	if err != nil {
		return err
	}
	return s.show(c, listingResult(listing, s.action != "list"))
}

func (a Admin) change(c *cli.Context, s *call, admin pb.AdminServiceClient, verb keylist.Verb) error {
	authority := &outcomeCollector{Authority: keylist.Remote(admin)}
	defer func() { a.Warn(c, authority.outcomes) }()
	include := keylist.Include{
		Accepted: s.has("include-accepted") || s.has("include-all") && verb == keylist.Reject,
		Rejected: s.has("include-rejected") || s.has("include-all") && verb == keylist.Accept,
		Denied:   s.has("include-denied"),
	}
	change, err := keylist.Plan(c.Context, authority, verb, keylist.Match(s.subject), include)
	if err != nil {
		return err
	}
	if len(change.Keys) == 0 {
		ui.Printf(c, "The key glob '%s' does not match any %s keys.\n", display.Text(s.subject), searchedStates(verb, include))
		if verb == keylist.Accept {
			return nil
		}
		return a.awaitEarlierRemovals(c, admin)
	}
	ui.Printf(c, "The following keys are going to be %s:\n", pastTense[verb])
	if err := s.show(c, listingResult(change.Keys, false)); err != nil {
		return err
	}
	if !s.has("yes") {
		if agreed, err := askToProceed(c, verb); !agreed {
			return err
		}
	}
	done, err := change.Apply(c.Context)
	for _, group := range done {
		for _, key := range group.Keys {
			ui.Printf(c, "Key for minion %s %s.\n", display.Text(key.Name), pastTense[verb])
		}
	}
	if len(done) == 0 {
		return err
	}
	waitErr := a.AwaitFiles(c.Context, admin, change.Revision)
	// A master that has yet to let a minion in is no danger, so provisioning goes on.
	if waitErr != nil && verb == keylist.Accept && !include.Denied {
		ui.Notef(c, "warning: %v", waitErr)
		return err
	}
	return errors.Join(err, waitErr)
}

// awaitEarlierRemovals keeps a command that failed from succeeding on a second try, when
// the authority no longer has the key but a master still does.
func (a Admin) awaitEarlierRemovals(c *cli.Context, admin pb.AdminServiceClient) error {
	status, err := admin.Status(c.Context, &pb.StatusRequest{})
	if err == nil {
		err = a.AwaitFiles(c.Context, admin, status.GetRevision())
	}
	if err != nil {
		return fmt.Errorf("a master may still have such a key from before an earlier decision: %w", err)
	}
	return nil
}

// searchedStates follows Salt, which says "unaccepted" of a deletion too.
func searchedStates(verb keylist.Verb, include keylist.Include) string {
	words := []string{"unaccepted"}
	if verb != keylist.Delete {
		words = ui.Map(verb.Dirs(include), func(dir keylist.Dir) string { return strings.ToLower(headings[dir].word) })
	}
	last := len(words) - 1
	if last == 0 {
		return words[0]
	}
	return strings.Join(words[:last], ", ") + " or " + words[last]
}

func askToProceed(c *cli.Context, verb keylist.Verb) (bool, error) {
	unanswered := errors.New("not confirmed, so nothing was changed; add --yes")
	answers := make(chan string, 1)
	go func() { answers <- ui.Answer() }()
	if ui.CanAsk() {
		choices := "n/Y"
		if verb == keylist.Delete {
			choices = "N/y"
		}
		ui.Printf(c, "Proceed? [%s] ", choices)
		answer := <-answers
		if answer == "" {
			return false, unanswered
		}
		return strings.HasPrefix(answer, "y") || strings.TrimRight(answer, "\r\n") == "" && verb != keylist.Delete, nil
	}
	// A pipe may hold anything, such as a loop's list of hosts, so only a plain answer counts.
	select {
	case answer := <-answers:
		switch strings.TrimSpace(answer) {
		case "y", "yes":
			return true, nil
		case "n", "no":
			return false, nil
		}
	case <-time.After(pipeTimeout):
	}
	return false, unanswered
}

// outcomeCollector keeps the outcomes, which say what remains of each machine and where
// one is blocked. Each target is one Salt key, so asking for the whole machine ends no more.
type outcomeCollector struct {
	keylist.Authority
	outcomes []*pb.Outcome
}

func (r *outcomeCollector) Accept(ctx context.Context, selection *pb.Selection) (*pb.Decision, error) {
	return r.keep(r.Authority.Accept(ctx, selection))
}

func (r *outcomeCollector) Revoke(ctx context.Context, selection *pb.Selection) (*pb.Decision, error) {
	selection.WholeMachine = true
	return r.keep(r.Authority.Revoke(ctx, selection))
}

func (r *outcomeCollector) Clean(ctx context.Context, selection *pb.Selection) (*pb.Decision, error) {
	selection.WholeMachine = true
	return r.keep(r.Authority.Clean(ctx, selection))
}

func (r *outcomeCollector) keep(decision *pb.Decision, err error) (*pb.Decision, error) {
	r.outcomes = append(r.outcomes, decision.GetOutcomes()...)
	return decision, err
}

// generate keeps a pair that exists, as Salt does, and prints its fingerprint.
func (s *call) generate(c *cli.Context) error {
	base := filepath.Join(s.given["gen-keys-dir"], s.subject)
	_, err := os.Lstat(base + ".pem")
	if errors.Is(err, fs.ErrNotExist) {
		err = writePair(base, s.keySize)
	} else if err == nil {
		ui.Notef(c, "%s.pem exists, and is kept", base)
	}
	if err != nil {
		return err
	}
	public, err := textfile.Read(base+".pub", keystore.MaxKeySize)
	if err != nil {
		return fmt.Errorf("%w; restore the public key, or move %s.pem away to get a new pair", err, base)
	}
	if s.format == "key" {
		s.format = "nested"
	}
	return s.show(c, result{shape: mapShape, items: []result{{name: "return", text: s.hash.Fingerprint(string(public))}}})
}

func writePair(base string, bits int) error {
	pair, err := keylist.Generate(bits)
	if err != nil {
		return err
	}
	if err := durable.MkdirAll(filepath.Dir(base), 0o755, nil); err != nil {
		return err
	}
	// The private key comes last, because it shows that the pair is complete.
	if err := durable.WriteFile(base+".pub", []byte(pair.Public), 0o644); err != nil {
		return err
	}
	return durable.WriteFile(base+".pem", []byte(pair.Private), 0o400)
}
