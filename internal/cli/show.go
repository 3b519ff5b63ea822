package cli

import (
	"maps"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
)

type showJSON struct {
	Name    string        `json:"name"`
	Entries []entryJSON   `json:"entries"`
	History []historyJSON `json:"history"`
}

func showCommand() *cli.Command {
	return &cli.Command{
		Name:      "show",
		Usage:     "show a host's certificate, Salt keys and history",
		ArgsUsage: "NAME",
		Description: `The history says when each thing happened, who did it, through which frontend,
and why a request was refused.

Examples:
  fleetpki show web1.example.com
  fleetpki show web1.example.com --kind puppet --pem | openssl x509 -noout -text`,
		Flags: []cli.Flag{
			kindFlag(),
			&cli.BoolFlag{Name: "pem", Usage: "print only the request, certificate or keys, in PEM; the JSON always has them"},
		},
		Action: show,
	}
}

func show(c *cli.Context) error {
	name := c.Args().First()
	if c.NArg() != 1 || name == "" {
		return cmdline.Usagef("show takes one name")
	}
	return asAdmin(c, func(admin pb.AdminServiceClient) error {
		known, err := admin.Show(c.Context, &pb.ShowRequest{Name: name, Kind: chosenKind(c)})
		switch {
		case err != nil:
			return err
		case c.Bool("json"):
			return printJSON(c, showJSON{name, convert(known.GetEntries(), newEntryJSON), convert(known.GetHistory(), newHistoryJSON)})
		case c.Bool("pem"):
			return printPEM(c, name, known.GetEntries())
		}
		printf(c, "%s\n", display.Name(name))
		if len(known.GetEntries()) == 0 {
			printf(c, "\nIt has no request, certificate or key now.\n")
		}
		for _, entry := range known.GetEntries() {
			printEntry(c, entry)
		}
		printHistory(c, known.GetHistory())
		if slices.ContainsFunc(known.GetEntries(), (*pb.Entry).GetConflict) {
			adviseOnConflict(c, name)
		}
		return nil
	})
}

// printPEM escapes like all other output: a Salt key is the minion's own text,
// which may have anything around its PEM block.
func printPEM(c *cli.Context, name string, entries []*pb.Entry) error {
	if entries = slices.DeleteFunc(entries, (*pb.Entry).GetSerialOnly); len(entries) == 0 {
		return errkind.NotFound.Errorf("no request, certificate or key of %q is kept; leave out --pem to see what is known of it", name)
	}
	for _, entry := range entries {
		text := strings.TrimSpace(string(textfile.Normalize([]byte(entry.GetPem()))))
		for line := range strings.SplitSeq(text, "\n") {
			printf(c, "%s\n", display.Text(strings.TrimSpace(line)))
		}
	}
	return nil
}

func entryTitle(e *pb.Entry) string {
	switch kind := e.GetKind(); {
	case kind == pb.Kind_KIND_SALT:
		return "Salt key"
	case kind == pb.Kind_KIND_FRONTEND:
		return "Frontend certificate"
	case kind == pb.Kind_KIND_ADMIN:
		return "Admin certificate"
	case e.GetState() == pb.State_STATE_REQUESTED:
		return "Puppet request"
	default:
		return "Puppet certificate"
	}
}

func printEntry(c *cli.Context, e *pb.Entry) {
	facts := display.Table{Indent: "  "}
	fact := func(label, value string) {
		if value != "" {
			facts.Row(label, value)
		}
	}
	fact("State", display.Word(e.GetState()))
	fact("Since", timeText(e.GetSince()))
	fact("Fingerprint", e.GetFingerprint())
	fact("Identity", e.GetIdentity())
	fact("Serial", e.GetSerial())
	fact("Valid from", timeText(e.GetNotBefore()))
	fact("Valid until", timeText(e.GetNotAfter()))
	fact("Alt names", display.Names(e.GetAltNames()))
	for _, name := range slices.Sorted(maps.Keys(e.GetExtensions())) {
		fact("Extension", display.Name(name)+" = "+display.Name(e.GetExtensions()[name]))
	}
	fact("Seen by", display.Names(e.GetSeenBy()))
	fact("Source", e.GetSource())
	fact("Note", e.GetNote())
	if e.GetConflict() {
		fact("Conflict", "another key claims this id")
	}
	printf(c, "\n%s\n%s", entryTitle(e), &facts)
}

func printHistory(c *cli.Context, history []*pb.HistoryItem) {
	if len(history) == 0 {
		return
	}
	table := display.Table{Indent: "  "}
	table.Row("TIME", "KIND", "EVENT", "BY", "THROUGH", "FROM", "DETAIL")
	for _, item := range convert(history, newHistoryJSON) {
		table.Row(item.Time, nameCell(item.Kind), item.Action, item.Actor.label(),
			nameCell(item.Actor.Frontend), nameCell(item.Actor.Source), clauses(item.Detail, item.subject(), item.Granted.label()))
	}
	printf(c, "\nHistory\n%s", &table)
}
