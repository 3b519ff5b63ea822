package cli

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/urfave/cli/v2"
	"golang.org/x/term"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/version"
	"github.com/fleetpki/fleetpki/internal/salt/saltkey"
)

const (
	saltKeyName  = "salt-key"
	saltKeyUsage = "Usage: salt-key [options]\n\n"
	// pipePatience ends the wait on a pipe that was merely inherited, and will never answer.
	pipePatience = 5 * time.Second
	maxAnswer    = 256
)

var (
	saltKeyVerbs = map[string]saltkey.Verb{"accept": saltkey.Accept, "reject": saltkey.Reject, "delete": saltkey.Delete}
	saltKeyDone  = map[saltkey.Verb]string{saltkey.Accept: "accepted", saltkey.Reject: "rejected", saltkey.Delete: "deleted"}
)

func saltKeyCommand() *cli.Command {
	return &cli.Command{
		Name:            saltKeyName,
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
` + saltKeyOptionTable(),
		Action: runSaltKey,
	}
}

// calledAsSaltKey reports whether the program was started under salt-key's name.
func calledAsSaltKey(program string) bool {
	return strings.TrimSuffix(strings.ToLower(filepath.Base(program)), ".exe") == saltKeyName
}

func runSaltKey(c *cli.Context) error {
	call, err := parseSaltKey(c.Args().Slice())
	if err != nil {
		return saltKeyUsageError{err}
	}
	for _, warning := range call.warnings {
		notef(c, "warning: %s", warning)
	}
	switch call.action {
	case "help":
		printf(c, "%s%s", saltKeyUsage, c.Command.Description)
		return nil
	case "version":
		printf(c, "salt-key (fleetpki %s)\n", version.String())
		return nil
	case "gen-keys":
		return call.generate(c)
	}
	if err := c.Set("dir", call.given["dir"]); err != nil {
		return err
	}
	return asAdmin(c, func(admin pb.AdminServiceClient) error {
		if verb, changes := saltKeyVerbs[call.action]; changes {
			authority := &remainsCollector{Authority: saltkey.Remote(admin)}
			defer authority.warn(c)
			return call.change(c, admin, authority, verb)
		}
		return call.query(c, saltkey.Remote(admin))
	})
}

func (s *saltKeyCall) query(c *cli.Context, authority saltkey.Authority) (err error) {
	var listing saltkey.Listing
	switch s.action {
	case "print":
		listing, err = saltkey.Print(c.Context, authority, saltkey.Match(s.subject))
	case "finger":
		listing, err = saltkey.Finger(c.Context, authority, saltkey.Match(s.subject), s.hash)
	default:
		listing, err = saltkey.List(c.Context, authority, saltkey.DirsNamed(s.subject))
	}
	if err != nil {
		return err
	}
	return s.show(c, saltListingValue(listing, s.action != "list"))
}

func (s *saltKeyCall) change(c *cli.Context, admin pb.AdminServiceClient, authority saltkey.Authority, verb saltkey.Verb) error {
	include := saltkey.Include{
		Accepted: s.has("include-accepted") || s.has("include-all") && verb == saltkey.Reject,
		Rejected: s.has("include-rejected") || s.has("include-all") && verb == saltkey.Accept,
		Denied:   s.has("include-denied"),
	}
	change, err := saltkey.Plan(c.Context, authority, verb, saltkey.Match(s.subject), include)
	if err != nil {
		return err
	}
	if len(change.Keys) == 0 {
		printf(c, "The key glob '%s' does not match any %s keys.\n", display.Text(s.subject), searchedStates(verb, include))
		if verb == saltkey.Accept {
			return nil
		}
		return awaitEarlierRemovals(c, admin)
	}
	printf(c, "The following keys are going to be %s:\n", saltKeyDone[verb])
	if err := s.show(c, saltListingValue(change.Keys, false)); err != nil {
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
			printf(c, "Key for minion %s %s.\n", display.Text(key.Name), saltKeyDone[verb])
		}
	}
	if len(done) == 0 {
		return err
	}
	waitErr := awaitSaltFiles(c.Context, admin, change.Revision)
	// A master that has yet to admit a minion is no danger, so provisioning goes on.
	if waitErr != nil && verb == saltkey.Accept && !include.Denied {
		notef(c, "warning: %v", waitErr)
		return err
	}
	return errors.Join(err, waitErr)
}

// awaitEarlierRemovals keeps a command that failed from succeeding on a second try, when
// the authority no longer has the key but a master still does.
func awaitEarlierRemovals(c *cli.Context, admin pb.AdminServiceClient) error {
	status, err := admin.Status(c.Context, &pb.StatusRequest{})
	if err == nil {
		err = awaitSaltFiles(c.Context, admin, status.GetRevision())
	}
	if err != nil {
		return fmt.Errorf("a master may still have such a key from before an earlier decision: %w", err)
	}
	return nil
}

// searchedStates follows Salt, which says "unaccepted" of a deletion too.
func searchedStates(verb saltkey.Verb, include saltkey.Include) string {
	words := []string{"unaccepted"}
	if verb != saltkey.Delete {
		words = convert(verb.Dirs(include), func(dir saltkey.Dir) string { return strings.ToLower(saltHeadings[dir].word) })
	}
	last := len(words) - 1
	if last == 0 {
		return words[0]
	}
	return strings.Join(words[:last], ", ") + " or " + words[last]
}

func askToProceed(c *cli.Context, verb saltkey.Verb) (bool, error) {
	unanswered := errors.New("not confirmed, so nothing was changed; add --yes")
	answers := make(chan string, 1)
	go func() {
		line, _ := bufio.NewReader(io.LimitReader(os.Stdin, maxAnswer)).ReadString('\n')
		answers <- strings.ToLower(line)
	}()
	if term.IsTerminal(int(os.Stdin.Fd())) {
		choices := "n/Y"
		if verb == saltkey.Delete {
			choices = "N/y"
		}
		printf(c, "Proceed? [%s] ", choices)
		answer := <-answers
		if answer == "" {
			return false, unanswered
		}
		return strings.HasPrefix(answer, "y") || strings.TrimRight(answer, "\r\n") == "" && verb != saltkey.Delete, nil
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
	case <-time.After(pipePatience):
	}
	return false, unanswered
}
