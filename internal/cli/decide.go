package cli

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/urfave/cli/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/link/paging"
)

// verb is what sets one deciding command apart from the others.
type verb struct {
	done string
	// kind is unspecified where --kind chooses.
	kind pb.Kind
	// A glob selects the entries that the verb changes, and those where it holds already.
	changes, holds []pb.State
	// withdraws makes a glob ask first, and the command wait unless it is told not to.
	withdraws bool
	// picksWinner says that a fingerprint settles a conflict between Salt keys.
	picksWinner bool
	call        func(*cli.Context, pb.AdminServiceClient, *pb.Selection) (decided, error)
}

type decided interface{ GetDecision() *pb.Decision }

type decisionJSON struct {
	Action   string        `json:"action"`
	DryRun   bool          `json:"dry_run"`
	Revision uint64        `json:"revision,omitempty"`
	Outcomes []outcomeJSON `json:"outcomes"`
	Wait     *waitJSON     `json:"wait,omitempty"`
}

// command adds to a command what all verbs share.
func (v verb) command(command *cli.Command) *cli.Command {
	command.Description += `

A name may be a glob, with *, ? and [a-z]; write 'web[*]' for the id web*. A name
that fails does not stop the others, and a state that holds already is a success.`
	command.Flags = append(command.Flags,
		cmdline.Flag("fingerprint", "", "decide only on the request, certificate or key with this `FINGERPRINT`",
			func(text string) (string, error) { return text, nil }),
		&cli.BoolFlag{Name: "dry-run", Usage: "show what would change, and change nothing"},
		// Verbs that never ask take it too, so that a script can always pass it.
		&cli.BoolFlag{Name: "yes", Aliases: []string{"y"}, Usage: "do not ask before acting on a glob", Hidden: !v.withdraws},
		&cli.BoolFlag{Name: "wait", Usage: "return once the decision is in force everywhere", Value: v.withdraws},
		&cli.BoolFlag{Name: "no-wait", Usage: "only record the decision", Hidden: !v.withdraws},
		cmdline.Flag("timeout", fmt.Sprint(defaultWait.Seconds(), "s"), "stop waiting, and fail, after `DURATION`", cmdline.ParseDuration),
	)
	if v.withdraws {
		command.Description += `

It exits 0 only once the decision is in force on every frontend, and on the
compilers and Salt masters beside them. Otherwise the decision is recorded all
the same, and it names each place that lacks it. A place that is away or has a
fault is waited for only a few seconds.`
	}
	command.Action = func(c *cli.Context) error {
		if err := checkDecisionUsage(c); err != nil {
			return err
		}
		return asAdmin(c, func(admin pb.AdminServiceClient) error { return v.run(c, admin) })
	}
	return command
}

func checkDecisionUsage(c *cli.Context) error {
	switch all := c.Bool("all"); {
	case all && c.NArg() > 0:
		return cmdline.Usagef("give names or --all, not both")
	case !all && c.NArg() == 0:
		return cmdline.Usagef("say what to %s: %s", c.Command.Name, c.Command.ArgsUsage)
	case slices.Contains(c.Args().Slice(), ""):
		return cmdline.Usagef("a name is empty; is a shell variable unset?")
	case c.IsSet("fingerprint") && c.NArg() != 1:
		return cmdline.Usagef("--fingerprint belongs to one host; give exactly one name")
	case c.Bool("no-wait") && (c.IsSet("wait") && c.Bool("wait") || c.IsSet("timeout")):
		return cmdline.Usagef("--no-wait goes with neither --wait nor --timeout")
	case c.IsSet("timeout") && !c.Bool("wait"):
		return cmdline.Usagef("--timeout limits --wait; give both")
	}
	return nil
}

func (v verb) run(c *cli.Context, admin pb.AdminServiceClient) error {
	plan, err := v.resolve(c, admin)
	if err != nil {
		return err
	}
	dryRun := c.Bool("dry-run")
	if v.withdraws && len(plan.globbed) > 0 && !dryRun && !c.Bool("yes") {
		if err := confirm(c, plan.globbed); err != nil {
			return err
		}
	}
	// What earlier calls did is reported even if a later one fails.
	decision, callErr := v.send(c, admin, plan)
	if callErr != nil && len(decision.Outcomes) == 0 {
		return callErr
	}
	outcomes := slices.Concat(decision.Outcomes, plan.unmatched)
	pruneRemains(c, chosenKind(c), outcomes)
	if !c.Bool("json") {
		v.printOutcomes(c, outcomes)
	}
	report := decisionJSON{Action: c.Command.Name, DryRun: dryRun, Revision: decision.Revision, Outcomes: outcomesJSON(c, outcomes)}
	var waitErr, printErr error
	if c.Bool("wait") && !c.Bool("no-wait") && !dryRun && callErr == nil && slices.ContainsFunc(outcomes, succeeded) {
		report.Wait, waitErr = awaitOutcomes(c, admin, decision.Revision, outcomes, cmdline.Value[time.Duration](c, "timeout"))
	}
	if c.Bool("json") {
		printErr = printJSON(c, report)
	}
	return errors.Join(failures(outcomes), callErr, waitErr, printErr)
}

// send makes as few calls as it can, since each is one transaction and signs one CRL.
func (v verb) send(c *cli.Context, admin pb.AdminServiceClient, p *plan) (*pb.Decision, error) {
	all, sent := &pb.Decision{}, 0
	for batch := range slices.Chunk(p.targets, paging.MaxTargets) {
		reply, err := v.call(c, admin, &pb.Selection{Targets: batch, Globs: p.globs[:min(len(p.globs), paging.MaxTargets)], DryRun: c.Bool("dry-run"), WholeMachine: v.withdraws})
		if err != nil && sent > 0 {
			err = fmt.Errorf("stopped after %d of %d: %w; run the command again for the rest", sent, len(p.targets), err)
		}
		if err != nil {
			return all, err
		}
		all.Outcomes = append(all.Outcomes, reply.GetDecision().GetOutcomes()...)
		all.Revision = reply.GetDecision().GetRevision()
		sent += len(batch)
	}
	return all, nil
}
