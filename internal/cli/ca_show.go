package cli

import (
	"fmt"
	"slices"
	"strconv"

	"github.com/urfave/cli/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
)

const dependentsShown = 20

type caJSON struct {
	fingerprintJSON
	Changed     bool             `json:"changed"`
	Stage       string           `json:"stage"`
	Issuers     []issuerJSON     `json:"issuers"`
	Behind      []behindJSON     `json:"frontends_behind"`
	Authorities []behindJSON     `json:"authorities_behind"`
	Dependents  []dependentsJSON `json:"dependents"`
	Warnings    []string         `json:"warnings"`
	Next        []string         `json:"next"`
}

type behindJSON struct {
	Name   string `json:"name"`
	Reason string `json:"reason"`
}

type dependentsJSON struct {
	Role  string   `json:"role"`
	Count uint64   `json:"count"`
	Names []string `json:"names"`
}

// caOutcome is what a command did, and what the operator must do because of it.
type caOutcome struct {
	changed bool
	said    string
	next    []string
}

func caShowCommand() *cli.Command {
	return &cli.Command{
		Name:  "show",
		Usage: "describe the CAs, and what holds a rotation up",
		Description: `During a rotation it lists what still hangs on the old CA, and the next step.

Examples:
  fleetpki ca show
  fleetpki ca show --json | jq -r '.dependents[] | select(.role == "agent") | .names[]'`,
		Action: func(c *cli.Context) error {
			return asCAAdmin(c, func(service pb.CAServiceClient) error {
				d, err := describeCA(c, service)
				if err != nil {
					return err
				}
				return printCA(c, d, caOutcome{})
			})
		},
	}
}

func nextInRotation(c *cli.Context, stage pb.Stage) []string {
	switch stage {
	case pb.Stage_STAGE_PUBLISHED:
		return []string{
			"Give every agent the new certs/ca.pem and crl.pem. One without the new CRL stops at activation.",
			"See that every compiler that ends TLS itself has been reloaded.",
			"Then run: " + commandLine(c, "ca", "rotate", "activate"),
		}
	case pb.Stage_STAGE_ACTIVATED:
		return []string{
			"Frontends and their compilers move by themselves, and an admin with its next command.",
			"Agents move when they renew. Enrol those that never do (Puppet 7) again.",
			"Once nothing hangs on the old CA, run: " + commandLine(c, "ca", "rotate", "retire"),
		}
	default:
		return nil
	}
}

func printCA(c *cli.Context, d *pb.CADescription, outcome caOutcome) error {
	prints, err := fingerprintsOf(d.GetChain())
	if err != nil {
		return err
	}
	behind := func(s *pb.Straggler) behindJSON { return behindJSON{s.GetName(), s.GetReason()} }
	shown := caJSON{
		fingerprintJSON: prints, Changed: outcome.changed, Stage: display.Word(d.GetStage()),
		Issuers: newStatusJSON(&pb.StatusResponse{Issuers: d.GetIssuers()}).Issuers,
		Behind:  convert(d.GetStragglers(), behind), Authorities: convert(d.GetAuthorities(), behind),
		Dependents: convert(d.GetDependents(), func(n *pb.Dependents) dependentsJSON {
			return dependentsJSON{display.Word(n.GetRole()), n.GetCount(), slices.DeleteFunc(orEmpty(n.GetNames()), func(name string) bool { return name == "" })}
		}),
		Warnings: convert(d.GetWarnings(), warningText), Next: orEmpty(slices.Concat(outcome.next, nextInRotation(c, d.GetStage()))),
	}
	if c.Bool("json") {
		return printJSON(c, shown)
	}
	if outcome.said != "" {
		printf(c, "%s\n\n", outcome.said)
	}
	facts := display.Table{Indent: "  "}
	facts.Row("Root fingerprint", shown.Root)
	facts.Row("Bundle fingerprint", shown.Bundle)
	facts.Row("Stage", shown.Stage)
	printf(c, "CA\n%s", &facts)
	printIssuers(c, shown.Issuers)
	behindRow := func(b behindJSON) []string { return []string{display.Name(b.Name), b.Reason} }
	printCASection(c, "Authorities that are not ready for the next step", convert(shown.Authorities, behindRow))
	printCASection(c, "Frontends that have yet to take the last step", convert(shown.Behind, behindRow))
	printCASection(c, "Still on the old CA", convert(shown.Dependents, dependentsRow))
	line := func(text string) []string { return []string{text} }
	printCASection(c, "Warnings", convert(shown.Warnings, line))
	printCASection(c, "Next", convert(shown.Next, line))
	return nil
}

func dependentsRow(d dependentsJSON) []string {
	names := display.Names(d.Names[:min(len(d.Names), dependentsShown)])
	if d.Count > dependentsShown {
		names += fmt.Sprintf(" and %d more (see --json)", d.Count-dependentsShown)
	}
	return []string{d.Role, strconv.FormatUint(d.Count, 10), names}
}

func printCASection(c *cli.Context, title string, rows [][]string) {
	if len(rows) == 0 {
		return
	}
	table := display.Table{Indent: "  "}
	for _, row := range rows {
		table.Row(row...)
	}
	printf(c, "\n%s\n%s", title, &table)
}
