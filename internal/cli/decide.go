package cli

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/urfave/cli/v2"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/glob"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/keystore"
)

// reasonCodes are those of RFC 5280 that fit an end entity and are final.
var reasonCodes = map[string]int32{
	"unspecified":            0,
	"key-compromise":         1,
	"affiliation-changed":    3,
	"superseded":             4,
	"cessation-of-operation": 5,
	"privilege-withdrawn":    9,
}

func signCommand() *cli.Command {
	return verb{
		done:    "signed",
		admits:  true,
		kind:    pb.Kind_KIND_PUPPET,
		changes: []pb.State{pb.State_STATE_REQUESTED},
		holds:   []pb.State{pb.State_STATE_SIGNED},
		call: func(c *cli.Context, admin pb.AdminServiceClient, selection *pb.Selection) (decided, error) {
			request := &pb.SignRequest{Selection: selection, AllowAltNames: c.Bool("allow-alt-names")}
			if c.IsSet("ttl") {
				request.Ttl = durationpb.New(cmdline.Value[time.Duration](c, "ttl"))
			}
			return admin.Sign(c.Context, request)
		},
	}.command(&cli.Command{
		Name:      "sign",
		Usage:     "issue certificates for Puppet requests",
		ArgsUsage: "NAME... | --all",
		Description: `Compare the fingerprint with "puppet agent --fingerprint" on the host.

Examples:
  fleetpki sign web1.example.com --fingerprint 5C:1F:...
  fleetpki sign compiler1.example.com --allow-alt-names --ttl 2y
  fleetpki sign --all --dry-run`,
		Flags: []cli.Flag{
			&cli.BoolFlag{Name: "all", Usage: "sign every request that waits"},
			&cli.BoolFlag{Name: "allow-alt-names", Usage: "approve the alt names that the requests ask for"},
			cmdline.Flag("ttl", "", "the certificates' `DURATION`, in place of the authority's --cert-ttl", display.ParseDuration),
		},
	})
}

func acceptCommand() *cli.Command {
	return verb{
		done:        "accepted",
		admits:      true,
		kind:        pb.Kind_KIND_SALT,
		changes:     []pb.State{pb.State_STATE_PENDING},
		holds:       []pb.State{pb.State_STATE_ACCEPTED},
		picksWinner: true,
		call: func(c *cli.Context, admin pb.AdminServiceClient, selection *pb.Selection) (decided, error) {
			text, err := publicKeyText(c)
			if err != nil {
				return nil, err
			}
			return admin.Accept(c.Context, &pb.AcceptRequest{Selection: selection, PublicKey: text})
		},
	}.command(&cli.Command{
		Name:      "accept",
		Usage:     "admit Salt keys on every master",
		ArgsUsage: "ID... | --all",
		Description: `Compare the fingerprint with "salt-call --local key.finger" on the minion. When
rival keys claim an id, or its key was rejected, only --fingerprint accepts one.
--public-key accepts a key before its minion has called, if the id is free.

Examples:
  fleetpki accept web1.example.com --wait
  fleetpki accept web1.example.com --fingerprint 5c:1f:...
  fleetpki accept web2.example.com --public-key minion.pub
  fleetpki accept --all`,
		Flags: []cli.Flag{
			&cli.BoolFlag{Name: "all", Usage: "accept every pending key that has no rival"},
			&cli.StringFlag{Name: "public-key", Usage: "pre-seed the key in `FILE`, the minion's minion.pub", TakesFile: true},
		},
	})
}

// publicKeyText is empty without --public-key. It reads the key here, so that a private one never leaves this machine.
func publicKeyText(c *cli.Context) (string, error) {
	if !c.IsSet("public-key") {
		return "", nil
	}
	path := c.String("public-key")
	text, err := textfile.ReadUTF8(path, keystore.MaxKeySize)
	if err != nil {
		return "", err
	}
	key, err := keystore.ParseKey(text)
	if err != nil {
		return "", fmt.Errorf("%s: %w", path, err)
	}
	// A master compares texts, and a minion sends LF whatever its file has.
	return strings.ReplaceAll(key.Text, "\r\n", "\n"), nil
}

func rejectCommand() *cli.Command {
	return verb{
		done:    "rejected",
		changes: rpc.WaitingStates(),
		holds:   []pb.State{pb.State_STATE_REJECTED},
		call: func(c *cli.Context, admin pb.AdminServiceClient, selection *pb.Selection) (decided, error) {
			return admin.Reject(c.Context, &pb.RejectRequest{Selection: selection})
		},
	}.command(&cli.Command{
		Name:      "reject",
		Usage:     "refuse Puppet requests and Salt keys that wait",
		ArgsUsage: "NAME...",
		Description: `Certificates and accepted keys are left alone; "fleetpki revoke" withdraws those.

Examples:
  fleetpki reject unknown.example.com
  fleetpki reject web1.example.com --kind salt --fingerprint 5c:1f:...`,
		Flags: []cli.Flag{kindFlag()},
	})
}

func revokeCommand() *cli.Command {
	return verb{
		done:      "revoked",
		changes:   []pb.State{pb.State_STATE_SIGNED, pb.State_STATE_ACCEPTED},
		holds:     []pb.State{pb.State_STATE_REVOKED, pb.State_STATE_REJECTED},
		withdraws: true,
		call: func(c *cli.Context, admin pb.AdminServiceClient, selection *pb.Selection) (decided, error) {
			return admin.Revoke(c.Context, &pb.RevokeRequest{Selection: selection, Reason: reasonCodes[cmdline.Value[string](c, "reason")]})
		},
	}.command(&cli.Command{
		Name:      "revoke",
		Usage:     "revoke a host's certificates and reject its Salt key, everywhere",
		ArgsUsage: "NAME...",
		Description: `The name stays taken; "fleetpki clean" frees it. An exact name also reaches its
Salt id in another letter case, and a frontend of that name. What may still let
the machine in, such as a clone with its key, is named with the command to end it.

Examples:
  fleetpki revoke web1.example.com --reason key-compromise
  fleetpki revoke '*.lab.example.com' --dry-run
  fleetpki revoke alice --kind admin`,
		Flags: []cli.Flag{
			kindFlag(),
			cmdline.ChoiceFlag("reason", "unspecified", "the `REASON` in the CRL",
				"unspecified", "key-compromise", "affiliation-changed", "superseded", "cessation-of-operation", "privilege-withdrawn"),
		},
	})
}

func cleanCommand() *cli.Command {
	return verb{
		done: "cleaned",
		changes: []pb.State{
			pb.State_STATE_REQUESTED, pb.State_STATE_SIGNED, pb.State_STATE_REVOKED,
			pb.State_STATE_PENDING, pb.State_STATE_ACCEPTED, pb.State_STATE_REJECTED, pb.State_STATE_DENIED,
		},
		withdraws: true,
		call: func(c *cli.Context, admin pb.AdminServiceClient, selection *pb.Selection) (decided, error) {
			return admin.Clean(c.Context, &pb.CleanRequest{Selection: selection, NotSeen: notSeen(c)})
		},
	}.command(&cli.Command{
		Name:      "clean",
		Usage:     "revoke a host, then free its name",
		ArgsUsage: "NAME... | --not-seen DURATION | --expired",
		Description: `Use it before a host is rebuilt, so that its new keys can enrol. The history stays.
--not-seen and --expired select as in "fleetpki list", among the names if any are
given, and ask first as a glob does.

Examples:
  fleetpki clean web1.example.com
  fleetpki clean 'ci-*' --kind salt --yes --no-wait
  fleetpki clean --not-seen 30d --dry-run`,
		Flags: append(goneFlags(), kindFlag(), &cli.BoolFlag{Name: "ignore-missing", Usage: "succeed for a name or a glob that matches nothing"}),
	})
}

// verb is what sets one deciding command apart from the others.
type verb struct {
	done string
	// kind is unspecified where --kind chooses.
	kind pb.Kind
	// A glob selects the entries that the verb changes, and those where it holds already.
	changes, holds []pb.State
	// withdraws makes a glob ask first, and the command wait unless it is told not to.
	withdraws bool
	// admits says that it lets hosts in.
	admits bool
	// picksWinner says that a fingerprint resolves a conflict between Salt keys.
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
		timeoutFlag(),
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
	case selectsGone(c) && (c.IsSet("fingerprint") || chosenKind(c) == pb.Kind_KIND_FRONTEND || chosenKind(c) == pb.Kind_KIND_ADMIN):
		return cmdline.Usagef("--not-seen and --expired select hosts; leave out --fingerprint, and any --kind but puppet or salt")
	case !all && c.NArg() == 0 && !selectsGone(c):
		return cmdline.Usagef("say what to %s: %s", c.Command.Name, c.Command.ArgsUsage)
	case slices.Contains(c.Args().Slice(), ""):
		return cmdline.Usagef("a name is empty; is a shell variable unset?")
	case c.IsSet("fingerprint") && c.NArg() != 1:
		return cmdline.Usagef("--fingerprint belongs to one host; give exactly one name")
	case c.IsSet("public-key") && (c.NArg() != 1 || c.IsSet("fingerprint") || glob.IsPattern(c.Args().First())):
		return cmdline.Usagef("--public-key belongs to one minion; give exactly one id, which is no glob, and no --fingerprint")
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
	if c.Bool("ignore-missing") {
		plan.unmatched = withoutMissing(decision.Outcomes, plan.unmatched)
	}
	outcomes := slices.Concat(decision.Outcomes, plan.unmatched)
	pruneRemains(c, chosenKind(c), outcomes)
	if !ui.WantsJSON(c) {
		v.printOutcomes(c, outcomes)
	}
	report := decisionJSON{Action: c.Command.Name, DryRun: dryRun, Revision: decision.Revision, Outcomes: outcomesJSON(c, outcomes)}
	var waitErr error
	if c.Bool("wait") && !c.Bool("no-wait") && !dryRun && callErr == nil && slices.ContainsFunc(outcomes, func(o *pb.Outcome) bool { return rpc.Succeeded(o.GetResult()) }) {
		report.Wait, waitErr = awaitOutcomes(c, admin, decision.Revision, outcomes, v.admits, cmdline.Value[time.Duration](c, "timeout"))
	}
	return errors.Join(failures(outcomes), callErr, waitErr, ui.JSON(c, report))
}

// send makes as few calls as it can, since each is one transaction and signs one CRL.
func (v verb) send(c *cli.Context, admin pb.AdminServiceClient, p *plan) (*pb.Decision, error) {
	all, sent := &pb.Decision{}, 0
	for batch := range slices.Chunk(p.targets, rpc.MaxTargets) {
		reply, err := v.call(c, admin, &pb.Selection{Targets: batch, Globs: p.globs[:min(len(p.globs), rpc.MaxTargets)], DryRun: c.Bool("dry-run"), WholeMachine: v.withdraws})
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

type outcomeJSON struct {
	Name        string `json:"name"`
	Kind        string `json:"kind,omitempty"`
	Result      string `json:"result"`
	Message     string `json:"message,omitempty"`
	Fingerprint string `json:"fingerprint,omitempty"`
	Serial      string `json:"serial,omitempty"`
	// Remains is what may still let the same machine in, and MoreRemain says that the list was cut.
	Remains    []remainderJSON `json:"remains,omitempty"`
	MoreRemain bool            `json:"more_remain,omitempty"`
}

func failures(outcomes []*pb.Outcome) error {
	var errs []error
	for _, o := range outcomes {
		if !rpc.Succeeded(o.GetResult()) {
			subject := display.Name(o.GetName())
			if o.GetKind() != pb.Kind_KIND_UNSPECIFIED {
				subject += " (" + display.Word(o.GetKind()) + ")"
			}
			errs = append(errs, fmt.Errorf("%s: %s", subject, display.Text(cmp.Or(o.GetMessage(), display.Word(o.GetResult())))))
		}
	}
	return errors.Join(errs...)
}

func (v verb) printOutcomes(c *cli.Context, outcomes []*pb.Outcome) {
	switch {
	case len(outcomes) > 0:
	case v.withdraws:
		ui.Notef(c, "Nothing matches.")
	default:
		ui.Notef(c, "Nothing waits to be %s.", v.done)
	}
	var table display.Table
	for _, o := range outcomes {
		result := v.done
		switch {
		case !rpc.Succeeded(o.GetResult()):
			continue
		case o.GetResult() == pb.Result_RESULT_UNCHANGED:
			result = "already " + v.done
		case c.Bool("dry-run"):
			result = "would " + c.Command.Name
		}
		subject := cmp.Or(labelled("serial", o.GetSerial()), o.GetFingerprint())
		table.Row(result, cmp.Or(display.Word(o.GetKind()), "-"), display.Name(o.GetName()), clauses(subject, o.GetMessage()))
	}
	ui.Printf(c, "%s", &table)
	printRemains(c, outcomes)
}

func outcomesJSON(c *cli.Context, outcomes []*pb.Outcome) []outcomeJSON {
	return ui.Map(outcomes, func(o *pb.Outcome) outcomeJSON {
		return outcomeJSON{
			Name: o.GetName(), Kind: display.Word(o.GetKind()), Result: display.Word(o.GetResult()),
			Message: o.GetMessage(), Fingerprint: o.GetFingerprint(), Serial: o.GetSerial(),
			Remains: remaindersJSON(c, o), MoreRemain: o.GetMoreRemain(),
		}
	})
}
