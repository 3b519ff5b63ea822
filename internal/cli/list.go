package cli

import (
	"bufio"
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/urfave/cli/v2"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
)

// alignedRows is how many rows of a table are aligned, and so held in memory, together.
const alignedRows = 2_000

func listCommand() *cli.Command {
	return &cli.Command{
		Name:      "list",
		Usage:     "list what waits for a decision, or any requests, certificates and keys",
		ArgsUsage: "[GLOB]",
		Description: `Puppet's states are requested, signed and revoked. Salt's are pending, accepted,
rejected and denied. By default, those that wait are listed: requested, pending
and denied. A filter looks beyond those. --not-seen passes over the hosts that
could not have been seen, and says how many and why.

Examples:
  fleetpki list
  fleetpki list 'web*' --all --kind salt
  fleetpki list --expiring 30d --json
  fleetpki list --not-seen 30d --extension pp_role=web`,
		Flags: append([]cli.Flag{
			&cli.BoolFlag{Name: "all", Usage: "list every state"},
			&cli.StringSliceFlag{Name: "state", Usage: "list this `STATE`"},
			cmdline.Flag("expiring", "", "list unrevoked certificates that end within `DURATION`", display.ParseDuration),
			kindFlag(),
			cmdline.Flag("issuer", "", "only certificates from the CA with this `ID`, and hosts that still hold one", parseIssuerID),
			&cli.BoolFlag{Name: "lagging", Usage: "only Puppet hosts that last said that they lack a CA or its CRL"},
			&cli.BoolFlag{Name: "unknown", Usage: "only Puppet hosts that have never said what they hold"},
			&cli.StringSliceFlag{Name: "extension", Usage: "only requests and certificates with the extension `KEY=VALUE`"},
		}, goneFlags()...),
		Action: func(c *cli.Context) error {
			request, err := listRequest(c)
			if err != nil {
				return err
			}
			return asAdmin(c, func(admin pb.AdminServiceClient) error {
				if ui.WantsJSON(c) {
					return streamJSON(c, admin, request)
				}
				return listTable(c, admin, request)
			})
		},
	}
}

func listRequest(c *cli.Context) (*pb.ListRequest, error) {
	if c.NArg() > 1 {
		return nil, cmdline.Usagef("list takes one pattern; quote it, as in 'web*', so that the shell leaves it alone")
	}
	extensions, err := wantedExtensions(c)
	if err != nil {
		return nil, err
	}
	request := &pb.ListRequest{
		Pattern: c.Args().First(), Kind: chosenKind(c),
		NotSeen: notSeen(c), Expired: c.Bool("expired"), Issuer: cmdline.Value[string](c, "issuer"), Extensions: extensions,
	}
	for _, text := range cmdline.List(c, "state") {
		state, err := cmdline.Choose(text, "requested", "signed", "revoked", "pending", "accepted", "rejected", "denied")
		if err != nil {
			return nil, cmdline.Usagef("invalid value %q for --state: %w", text, err)
		}
		request.States = append(request.States, enumOf[pb.State](pb.State_value, "STATE_", state))
	}
	for _, readiness := range []pb.Readiness{pb.Readiness_READINESS_LAGGING, pb.Readiness_READINESS_UNKNOWN} {
		if c.Bool(display.Word(readiness)) {
			request.Readiness = append(request.Readiness, readiness)
		}
	}
	if c.IsSet("expiring") {
		request.ExpiresBefore = timestamppb.New(time.Now().Add(cmdline.Value[time.Duration](c, "expiring")))
	}
	if listsWaiting(c) {
		request.States = rpc.WaitingStates()
	}
	return request, nil
}

// listsWaiting reports whether the default filter applies. It does not for frontends and admins, which never wait.
func listsWaiting(c *cli.Context) bool {
	kind := chosenKind(c)
	filtered := selectsGone(c) || c.Bool("lagging") || c.Bool("unknown") || slices.ContainsFunc([]string{"state", "expiring", "issuer", "extension"}, c.IsSet)
	return !c.Bool("all") && !filtered && kind != pb.Kind_KIND_FRONTEND && kind != pb.Kind_KIND_ADMIN
}

// streamJSON prints the entries as they arrive. It leaves the array open after a failure, so that no reader can take
// part of a listing for the whole.
func streamJSON(c *cli.Context, admin pb.AdminServiceClient, request *pb.ListRequest) error {
	out := bufio.NewWriterSize(c.App.Writer, 64<<10)
	before, end := "[\n", "[]\n"
	err := eachSelected(c, admin, request, func(entry *pb.Entry) error {
		row, err := ui.EncodeJSON(newEntryJSON(entry))
		if err != nil {
			return err
		}
		_, err = fmt.Fprintf(out, "%s%s", before, row)
		before, end = ",\n", "\n]\n"
		return err
	})
	if err == nil {
		_, err = out.WriteString(end)
	}
	return cmp.Or(err, out.Flush())
}

func listTable(c *cli.Context, admin pb.AdminServiceClient, request *pb.ListRequest) error {
	var table display.Table
	table.Row("NAME", "KIND", "STATE", "SINCE", "EXPIRES", "FINGERPRINT", "LAST SEEN", "NOTE")
	rows, contested := 0, map[string]bool{}
	err := eachSelected(c, admin, request, func(e *pb.Entry) error {
		if e.GetConflict() {
			contested[e.GetName()] = true
		}
		table.Row(display.Name(e.GetName()), display.Word(e.GetKind()), display.Word(e.GetState()),
			dateCell(e.GetSince()), dateCell(e.GetNotAfter()), nameCell(e.GetFingerprint()), cmp.Or(timeText(e.GetLastSeen()), "-"), remark(e))
		if rows++; rows%alignedRows == 0 {
			ui.Printf(c, "%s", &table)
			table = display.Table{}
		}
		return nil
	})
	switch {
	case err != nil:
		return err
	case rows == 0 && listsWaiting(c):
		ui.Notef(c, "Nothing waits for a decision. Add --all to list every state.")
		return nil
	case rows == 0:
		ui.Notef(c, "Nothing matches.")
		return nil
	}
	ui.Printf(c, "%s", &table)
	for _, id := range slices.Sorted(maps.Keys(contested)) {
		if err := printRivals(c, admin, id); err != nil {
			return err
		}
	}
	return nil
}

func dateCell(t *timestamppb.Timestamp) string {
	if t == nil {
		return "-"
	}
	return t.AsTime().Format(time.DateOnly)
}

// remark holds what an operator should know before deciding on an entry.
func remark(e *pb.Entry) string {
	var warning, spelling, extensions, serial string
	if e.GetConflict() {
		warning = "conflict"
	}
	if display.Foreign(e.GetName()) {
		spelling = fmt.Sprintf("not ASCII: %+q", e.GetName())
	}
	if e.GetState() == pb.State_STATE_REQUESTED {
		extensions = extensionList(e.GetExtensions())
	}
	if e.GetSerialOnly() {
		serial = labelled("serial", e.GetSerial())
	}
	return clauses(warning, spelling, labelled("alt names", e.GetAltNames()...), extensions, labelled("seen by", e.GetSeenBy()...), serial, holdingRemark(e), e.GetNote())
}

// holdingRemark says what a host has yet to take up.
func holdingRemark(e *pb.Entry) string {
	switch held := e.GetHolding().GetIssuerId(); {
	case e.GetReadiness() == pb.Readiness_READINESS_LAGGING:
		return "lacks a CA or its CRL"
	case e.GetState() == pb.State_STATE_SIGNED && held != "" && held != e.GetIssuer():
		return "still holds a certificate of the CA " + display.Name(held)
	default:
		return ""
	}
}

// printRivals lists the keys that claim id. It asks again, because the listing's filter may have left out the
// key that holds the id.
func printRivals(c *cli.Context, admin pb.AdminServiceClient, id string) error {
	keys, err := saltKeysOf(c.Context, admin, id)
	if err != nil {
		return err
	}
	ui.Section(c, "Rival keys claim "+display.Name(id)+":", keys, nil, func(e *pb.Entry) []string {
		return []string{display.Word(e.GetState()), e.GetFingerprint(), cmp.Or(labelled("seen by", e.GetSeenBy()...), "seen by no frontend")}
	})
	adviseOnConflict(c, id)
	return nil
}
