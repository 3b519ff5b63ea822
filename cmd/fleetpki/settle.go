package main

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/urfave/cli/v2"
	"google.golang.org/grpc"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/cmdline"
	"github.com/fleetpki/fleetpki/internal/display"
)

// nextLossesWait is how long frontends get to report their next losses.
const nextLossesWait = 30 * time.Second

type lossJSON struct {
	Name        string   `json:"name"`
	Kind        string   `json:"kind"`
	State       string   `json:"state"`
	Serial      string   `json:"serial,omitempty"`
	Fingerprint string   `json:"fingerprint,omitempty"`
	Frontends   []string `json:"frontends"`
}

func settleCommand() *cli.Command {
	return &cli.Command{
		Name:      "settle",
		Usage:     "list what a restore lost, and decide it again or let it stand",
		ArgsUsage: "[NAME...]",
		Description: `Frontends report the revocations, certificates and accepted Salt keys that a
restored authority lacks. The list is their word, so read it before you act on it.

Examples:
  fleetpki settle
  fleetpki settle --redo --all
  fleetpki settle --let-stand web1.example.com`,
		Flags: []cli.Flag{
			&cli.BoolFlag{Name: "redo", Usage: "revoke, record or accept again"},
			&cli.BoolFlag{Name: "let-stand", Usage: "leave it as the backup has it, so that what was revoked works again"},
			&cli.BoolFlag{Name: "all", Usage: "settle every name"},
		},
		Action: settle,
	}
}

func settle(c *cli.Context) error {
	deciding := c.Bool("redo") || c.Bool("let-stand")
	switch {
	case c.Bool("redo") && c.Bool("let-stand"):
		return cmdline.Usagef("give --redo or --let-stand, not both")
	case deciding && c.Bool("all") == (c.NArg() > 0):
		return cmdline.Usagef("give either the names to settle or --all")
	}
	return connectAsAdmin(c, func(conn grpc.ClientConnInterface) error {
		if err := noteAbsentFrontends(c, pb.NewAdminServiceClient(conn)); err != nil {
			return err
		}
		service := pb.NewBackupServiceClient(conn)
		if deciding {
			settled, err := settleLosses(c, service)
			if err != nil && len(settled) == 0 {
				return err
			}
			return errors.Join(printLosses(c, settled), err)
		}
		losses, more, err := chosenLosses(c, service)
		if err != nil {
			return err
		}
		if more > 0 {
			notef(c, "note: at least %d more are listed as these are settled.", more)
		}
		return printLosses(c, losses)
	})
}

// noteAbsentFrontends keeps a part of the losses from passing for all of them.
func noteAbsentFrontends(c *cli.Context, admin pb.AdminServiceClient) error {
	status, err := admin.Status(c.Context, &pb.StatusRequest{})
	absent := slices.DeleteFunc(status.GetFrontends(), (*pb.FrontendStatus).GetConnected)
	if len(absent) > 0 {
		notef(c, "warning: not connected: %s. What only these remember is missing here, so repeat this once they are back.",
			display.Names(convert(absent, (*pb.FrontendStatus).GetName)))
	}
	return err
}

func chosenLosses(c *cli.Context, service pb.BackupServiceClient) (losses []*pb.ReportedLoss, more uint64, err error) {
	reply, err := service.ListLosses(c.Context, &pb.ListLossesRequest{})
	return slices.DeleteFunc(reply.GetLosses(), func(l *pb.ReportedLoss) bool {
		return c.NArg() > 0 && !slices.Contains(c.Args().Slice(), l.GetName())
	}), reply.GetMore(), err
}

// settleLosses takes several rounds for --all, since frontends report a part at a time.
func settleLosses(c *cli.Context, service pb.BackupServiceClient) (settled []*pb.ReportedLoss, failure error) {
	tried, unlisted := map[string]bool{}, c.Args().Slice()
	for deadline := time.Now().Add(nextLossesWait); ; time.Sleep(50 * time.Millisecond) {
		losses, more, err := chosenLosses(c, service)
		if err != nil {
			return settled, errors.Join(failure, err)
		}
		request := &pb.SettleRequest{LetStand: c.Bool("let-stand")}
		for _, l := range losses {
			unlisted = slices.DeleteFunc(unlisted, func(name string) bool { return name == l.GetName() })
			if !tried[l.GetId()] {
				tried[l.GetId()], request.Ids, deadline = true, append(request.Ids, l.GetId()), time.Now().Add(nextLossesWait)
			}
		}
		reply, err := service.Settle(c.Context, request)
		settled = append(settled, reply.GetSettled()...)
		for _, refusal := range reply.GetRefusals() {
			failure = errors.Join(failure, errors.New(refusal))
		}
		switch {
		case err != nil:
			return settled, errors.Join(failure, err)
		case len(unlisted) > 0:
			return settled, errors.Join(failure, fmt.Errorf("no frontend reports a loss for %s; `fleetpki settle` lists the names", display.Names(unlisted)))
		case more == 0 || !c.Bool("all"):
			return settled, failure
		case time.Now().After(deadline):
			return settled, errors.Join(failure, fmt.Errorf("at least %d more have yet to be reported; see that `fleetpki status` has every frontend connected, and repeat this", more))
		}
	}
}

func printLosses(c *cli.Context, losses []*pb.ReportedLoss) error {
	rows := convert(losses, func(l *pb.ReportedLoss) lossJSON {
		return lossJSON{l.GetName(), display.Word(l.GetKind()), display.Word(l.GetState()), l.GetSerial(), l.GetFingerprint(), l.GetFrontends()}
	})
	if c.Bool("json") {
		return printJSON(c, rows)
	}
	if len(rows) == 0 {
		notef(c, "No frontend reports anything to settle.")
		return nil
	}
	outcome := "unsettled"
	if c.Bool("redo") {
		outcome = "decided again"
	} else if c.Bool("let-stand") {
		outcome = "let stand"
	}
	table := display.Table{}
	table.Row("NAME", "KIND", "WAS", "NOW", "REPORTED BY", "SERIAL OR FINGERPRINT")
	for _, row := range rows {
		table.Row(display.Name(row.Name), nameCell(row.Kind), row.State, outcome, display.Names(row.Frontends), cmp.Or(row.Serial, row.Fingerprint))
	}
	printf(c, "%s", &table)
	return nil
}
