package cli

import (
	"os"
	"os/signal"
	"syscall"

	"github.com/urfave/cli/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/cli/saltmove"
)

type saltExportJSON struct {
	Dir string `json:"dir"`
	keyCountsJSON
	Omitted    int    `json:"omitted"`
	SigningKey string `json:"master_sign,omitempty"`
	Overtaken  bool   `json:"changed_meanwhile"`
}

func exportSaltCommand() *cli.Command {
	return &cli.Command{
		Name:      "salt",
		Usage:     "write a pki_dir that a stock Salt master and salt-key read",
		ArgsUsage: "DIR",
		Description: `DIR must be new or empty. It gets the minions' keys and master_sign.pub, and no
private key. The authority must be running.

Examples:
  fleetpki export salt /etc/salt/pki/master.new`,
		Action: exportSalt,
	}
}

func exportSalt(c *cli.Context) error {
	if c.NArg() != 1 || c.Args().First() == "" {
		return cmdline.Usagef("export salt takes one directory, which must be new or empty")
	}
	// An interrupted export must still remove what it has staged.
	ctx, stop := signal.NotifyContext(c.Context, os.Interrupt, syscall.SIGTERM)
	defer stop()
	return asAdmin(c, func(admin pb.AdminServiceClient) error {
		bar := newProgressBar(c.App.ErrWriter)
		result, err := saltmove.Export(ctx, admin, c.Args().First(), bar.update)
		bar.clear()
		if err != nil {
			return err
		}
		return printSaltExport(c, saltExportJSON{
			Dir: absolute(c.Args().First()), keyCountsJSON: newKeyCountsJSON(result.Keys),
			Omitted: result.Omitted, SigningKey: result.SigningKey, Overtaken: result.Overtaken,
		})
	})
}

func printSaltExport(c *cli.Context, report saltExportJSON) error {
	if report.Overtaken {
		notef(c, overtakenWarning)
	}
	if report.Omitted > 0 {
		notef(c, "note: left out %s, rejected or denied: Salt keeps one per id and state, and a rejected one would bar the id's other key", plural(report.Omitted, "key"))
	}
	if c.Bool("json") {
		return printJSON(c, report)
	}
	printf(c, "Exported %s to %s.\n\n", report.text(), display.Name(report.Dir))
	printf(c, "Next, copy in the master's own master.pem, master.pub and any master_pubkey_signature,\nand give the directory to the master's user.\n")
	return nil
}
