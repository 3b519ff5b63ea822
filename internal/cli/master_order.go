package cli

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
)

func masterSignCommand() *cli.Command {
	return &cli.Command{
		Name: "sign", Usage: "sign the key of the master beside a frontend that has joined", ArgsUsage: "[FRONTEND]",
		Description: `Signs the key that the master has now, and has its frontend write the signature.
That calls off a rekey that still waits. A signature is never revoked, so this takes
an unlimited admin. The name can be left out if there is only one master.

Examples:
  fleetpki master sign salt1.example.com`,
		Flags: []cli.Flag{orderTimeoutFlag()},
		Action: orderAction(pb.MasterOrder_MASTER_ORDER_SIGN, func(c *cli.Context, m masterJSON) {
			ui.Printf(c, "The key of the master beside %s is signed: %s\n", display.Name(m.Frontend), m.Fingerprint)
			ui.Notef(c, "`%s` says what the master still needs in order to send the signature.", commandLine(c, "status"))
		}),
	}
}

func masterRekeyCommand() *cli.Command {
	return &cli.Command{
		Name: "rekey", Usage: "give a signing master a new key", ArgsUsage: "[FRONTEND]",
		Description: `The frontend makes a key and has it signed. It puts that in place when the master
next stops, so restart salt-master afterwards. Minions follow by the signature.
Until then, a repeat changes nothing. A signature is never revoked, so this takes
an unlimited admin. The name can be left out if there is only one master.

Examples:
  fleetpki master rekey salt1.example.com`,
		Flags: []cli.Flag{
			&cli.BoolFlag{Name: "force", Usage: "even if another master shares the key, or minions may hold a former master_sign key"},
			orderTimeoutFlag(),
		},
		Action: orderAction(pb.MasterOrder_MASTER_ORDER_REKEY, func(c *cli.Context, m masterJSON) {
			if m.NextFingerprint == "" {
				ui.Printf(c, "The master beside %s has its new key: %s\nIt was stopped. Start salt-master there.\n", display.Name(m.Frontend), m.Fingerprint)
			} else {
				ui.Printf(c, "A new key is signed for the master beside %s: %s\nRestart salt-master there. It keeps its old key until then.\n", display.Name(m.Frontend), m.NextFingerprint)
			}
			ui.Notef(c, "Minions go on trusting the old key. If that was stolen, run `%s` next.", commandLine(c, "master", "rotate-signing-key"))
		}),
	}
}

func orderTimeoutFlag() cli.Flag {
	return cmdline.Flag("timeout", "30s", "wait for the frontend for at most `DURATION`", display.ParseDuration)
}

func orderAction(order pb.MasterOrder, tell func(*cli.Context, masterJSON)) cli.ActionFunc {
	return func(c *cli.Context) error {
		if c.NArg() > 1 {
			return cmdline.Usagef("name one frontend")
		}
		return asAdmin(c, func(admin pb.AdminServiceClient) error {
			name, err := namedMaster(c, admin)
			if err != nil {
				return err
			}
			if _, err := admin.OrderMaster(c.Context, &pb.OrderMasterRequest{Frontend: name, Order: order, Force: c.Bool("force")}); err != nil {
				return err
			}
			master, err := awaitAnswer(c, admin, name)
			if err != nil {
				return err
			}
			tell(c, master)
			return ui.JSON(c, master)
		})
	}
}

// namedMaster returns the frontend in the arguments, or else that of the fleet's only master.
func namedMaster(c *cli.Context, admin pb.AdminServiceClient) (string, error) {
	if c.NArg() == 1 {
		return c.Args().First(), nil
	}
	reply, err := admin.ListMasters(c.Context, &pb.ListMastersRequest{})
	if err != nil {
		return "", err
	}
	if len(reply.GetMasters()) != 1 {
		return "", cmdline.Usagef("name the master's frontend; `%s` lists them", commandLine(c, "status"))
	}
	return reply.GetMasters()[0].GetFrontend(), nil
}

// awaitAnswer returns a master's keys once its frontend has answered the order.
func awaitAnswer(c *cli.Context, admin pb.AdminServiceClient, frontend string) (masterJSON, error) {
	deadline := time.Now().Add(cmdline.Value[time.Duration](c, "timeout"))
	for again := true; again; again = time.Now().Before(deadline) && flow.Sleep(c.Context, 100*time.Millisecond) {
		reply, err := admin.ListMasters(c.Context, &pb.ListMastersRequest{})
		if err != nil {
			return masterJSON{}, err
		}
		if i := slices.IndexFunc(reply.GetMasters(), func(m *pb.Master) bool {
			return m.GetFrontend() == frontend && m.GetOrder() == pb.MasterOrder_MASTER_ORDER_UNSPECIFIED && m.GetSignatureSha1() != ""
		}); i >= 0 {
			return newMasterJSON(reply.GetMasters()[i]), nil
		}
	}
	causes := []string{fmt.Sprintf("the frontend %s has not had a key signed yet, and will as soon as it can; `%s` says more", display.Name(frontend), commandLine(c, "status"))}
	status, _ := admin.Status(c.Context, &pb.StatusRequest{}) // It would only add detail.
	for _, f := range status.GetFrontends() {
		for _, problem := range f.GetReport().GetProblems() {
			if f.GetName() == frontend && problem.GetKind() == pb.ProblemKind_PROBLEM_KIND_SALT_SIGNING {
				causes = append(causes, problem.GetText())
			}
		}
	}
	return masterJSON{}, errors.New(strings.Join(causes, "\n"))
}
