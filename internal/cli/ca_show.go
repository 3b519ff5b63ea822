package cli

import (
	"fmt"
	"slices"
	"strconv"

	"github.com/urfave/cli/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
)

const dependentsShown = 20

type caJSON struct {
	fingerprintJSON
	Changed     bool             `json:"changed"`
	Stage       string           `json:"stage"`
	Issuers     []issuerJSON     `json:"issuers"`
	Behind      []stragglerJSON  `json:"frontends_behind"`
	Authorities []stragglerJSON  `json:"authorities_behind"`
	Dependents  []dependentsJSON `json:"dependents"`
	OnNew       []dependentsJSON `json:"on_new_ca"`
	EarlyHosts  []string         `json:"early_hosts"`
	Lagging     hostsJSON        `json:"hosts_lagging"`
	Unknown     hostsJSON        `json:"hosts_unknown"`
	Unconfirmed hostsJSON        `json:"hosts_unconfirmed"`
	Warnings    []string         `json:"warnings"`
	Next        []string         `json:"next"`
}

type dependentsJSON struct {
	Role string `json:"role"`
	hostsJSON
}

type hostsJSON struct {
	Count uint64   `json:"count"`
	Names []string `json:"names"`
}

func newHostsJSON(d *pb.Dependents) hostsJSON {
	return hostsJSON{d.GetCount(), nonEmpty(d.GetNames()...)}
}

func newDependentsJSON(d *pb.Dependents) dependentsJSON {
	return dependentsJSON{display.Word(d.GetRole()), newHostsJSON(d)}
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
		Description: `During a rotation it lists the hosts that lag or are unknown, what still depends
on the old CA, and the next step.

Examples:
  fleetpki ca show
  fleetpki ca show --json | jq -r '.dependents[] | select(.role == "agent") | .names[]'`,
		Action: func(c *cli.Context) error {
			return asCAAdmin(c, func(service pb.CAServiceClient) error { return showCA(c, service, caOutcome{}) })
		},
	}
}

func nextInRotation(c *cli.Context, d *pb.CADescription) (next []string) {
	add := func(applies bool, text string, command ...string) {
		if applies && len(command) > 0 {
			text += " " + commandLine(c, command...)
		}
		if applies {
			next = append(next, text)
		}
	}
	switch ids, early := d.GetChain().GetIssuerIds(), len(d.GetChain().GetEarlyHosts()) > 0; d.GetStage() {
	case pb.Stage_STAGE_PUBLISHED:
		add(d.GetLagging().GetCount() > 0, "Wait for the timer of `fleetpki renew puppet` on the hosts that lag:", "list", "--lagging")
		add(d.GetUnknown().GetCount() > 0, "Give the unknown hosts that timer, or else the new certs/ca.pem and crl.pem, and then activate with --allow-unknown:", "list", "--unknown")
		add(true, "See that every compiler that ends TLS itself has been reloaded.")
		add(early || len(d.GetOnNew()) > 0, "These hosts are on the new CA:", "list", "--issuer", ids[1])
		add(true, "Then run:", "ca", "rotate", "activate")
		add(early, "Or have the early hosts move back:", "ca", "rotate", "deactivate")
		add(!early && len(d.GetOnNew()) > 0, "Or give the new CA up, once nothing is on it:", "ca", "rotate", "abandon")
	case pb.Stage_STAGE_ACTIVATED:
		add(true, "Frontends, their compilers and hosts with the timer of `fleetpki renew puppet` move by themselves, and an admin with its next command.")
		add(true, "Run `fleetpki renew puppet` once on any other host. These have yet to move:", "list", "--issuer", ids[1])
		add(true, "Once nothing depends on the old CA, run:", "ca", "rotate", "retire")
		add(true, "Until then, this has the old CA sign again:", "ca", "rotate", "deactivate")
	default:
	}
	return next
}

// showCA prints the CA as it is after an outcome.
func showCA(c *cli.Context, service pb.CAServiceClient, outcome caOutcome) error {
	d, err := describeCA(c, service)
	if err != nil {
		return err
	}
	return printCA(c, d, outcome)
}

func printCA(c *cli.Context, d *pb.CADescription, outcome caOutcome) error {
	prints, err := fingerprintsOf(d.GetChain())
	if err != nil {
		return err
	}
	shown := caJSON{
		fingerprintJSON: prints, Changed: outcome.changed, Stage: display.Word(d.GetStage()),
		Issuers: ui.Map(d.GetIssuers(), newIssuerJSON),
		Behind:  ui.Map(d.GetStragglers(), newStragglerJSON), Authorities: ui.Map(d.GetAuthorities(), newStragglerJSON),
		Dependents: ui.Map(d.GetDependents(), newDependentsJSON), OnNew: ui.Map(d.GetOnNew(), newDependentsJSON), EarlyHosts: nonEmpty(d.GetChain().GetEarlyHosts()...),
		Lagging: newHostsJSON(d.GetLagging()), Unknown: newHostsJSON(d.GetUnknown()), Unconfirmed: newHostsJSON(d.GetUnconfirmed()),
		Warnings: ui.Map(d.GetWarnings(), warningText), Next: ui.OrEmpty(slices.Concat(outcome.next, nextInRotation(c, d))),
	}
	if outcome.said != "" {
		ui.Printf(c, "%s\n\n", outcome.said)
	}
	ui.Printf(c, "CA\n%s", ui.Facts{{"Root fingerprint", shown.Root}, {"Bundle fingerprint", shown.Bundle}, {"Stage", shown.Stage}})
	printIssuers(c, shown.Issuers)
	behindRow := func(s stragglerJSON) []string { return []string{display.Name(s.Name), s.Reason} }
	ui.Section(c, "Authorities that are not ready for the next step", shown.Authorities, nil, behindRow)
	ui.Section(c, "Frontends that have yet to take the last step", shown.Behind, nil, behindRow)
	hosts := []dependentsJSON{
		{"lagging", shown.Lagging}, {"unknown", shown.Unknown}, {"renewal unconfirmed", shown.Unconfirmed},
		{"moving first", hostsJSON{uint64(len(shown.EarlyHosts)), shown.EarlyHosts}},
	}
	ui.Section(c, "Hosts", slices.DeleteFunc(hosts, func(d dependentsJSON) bool { return d.Count == 0 }), nil, dependentsRow)
	ui.Section(c, "Still on the old CA", shown.Dependents, nil, dependentsRow)
	ui.Section(c, "On the new CA", shown.OnNew, nil, dependentsRow)
	ui.Lines(c, "Warnings", shown.Warnings)
	ui.Lines(c, "Next", shown.Next)
	return ui.JSON(c, shown)
}

func dependentsRow(d dependentsJSON) []string {
	names := display.Names(d.Names[:min(len(d.Names), dependentsShown)])
	if d.Count > dependentsShown {
		names += fmt.Sprintf(" and %d more (see --json)", d.Count-dependentsShown)
	}
	return []string{d.Role, strconv.FormatUint(d.Count, 10), names}
}
