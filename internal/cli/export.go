package cli

import (
	"strconv"

	"github.com/urfave/cli/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/cli/saltmove"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
	"github.com/fleetpki/fleetpki/internal/offline"
)

const changedMeanwhileWarning = "warning: the authority changed during the export, which may lack those changes; export again once nothing enrols"

type puppetExportJSON struct {
	Dir string `json:"dir"`
	hostCountsJSON
	Serials          int  `json:"serials"`
	LeftOut          int  `json:"requests_left_out"`
	CutOff           int  `json:"cut_off_left_out"`
	ChangedMeanwhile bool `json:"changed_meanwhile"`
}

func exportCommand() *cli.Command {
	return &cli.Command{
		Name:  "export",
		Usage: "write the Puppet CA or the Salt keys back in the form that they came from",
		Description: `Examples:
  fleetpki export puppet ./cadir
  fleetpki export salt ./pki`,
		Subcommands: []*cli.Command{exportPuppetCommand(), exportSaltCommand()},
	}
}

func exportPuppetCommand() *cli.Command {
	return &cli.Command{
		Name:      "puppet",
		Usage:     "write a CA directory that Puppet Server starts on and signs from",
		ArgsUsage: "DIR",
		Description: `DIR must be new or empty. It gets the CA's signing key, which never crosses the
network, so run this on the authority's machine while the authority runs.

Examples:
  fleetpki export puppet /etc/puppetlabs/puppetserver/ca.new`,
		Flags:  []cli.Flag{passphraseFlag()},
		Action: exportPuppet,
	}
}

func exportPuppet(c *cli.Context) error {
	if c.NArg() != 1 || c.Args().First() == "" {
		return cmdline.Usagef("export puppet takes one directory, which must be new or empty")
	}
	if err := offline.CheckKeyIsLocal(dataDir(c)); err != nil {
		return err
	}
	secrets, err := keySecrets(c)
	if err != nil {
		return err
	}
	// An interrupted export must still remove its copy of the key.
	ctx, stop := ui.Interruptible(c.Context)
	defer stop()
	return asAdmin(c, func(admin pb.AdminServiceClient) error {
		bar := ui.NewProgressBar(c)
		result, err := offline.ExportPuppet(ctx, admin, offline.PuppetExportOptions{
			Dir: dataDir(c), Secrets: secrets, Destination: c.Args().First(), Progress: bar.Update,
		})
		bar.Clear()
		if err != nil {
			return err
		}
		return printPuppetExport(c, puppetExportJSON{
			Dir: absolute(c.Args().First()), hostCountsJSON: hostCountsJSON{result.Signed, result.Revoked, result.Requested},
			Serials: result.Serials, LeftOut: result.LeftOut, CutOff: result.CutOff, ChangedMeanwhile: result.Overtaken,
		})
	})
}

func printPuppetExport(c *cli.Context, report puppetExportJSON) error {
	if report.ChangedMeanwhile {
		ui.Notef(c, changedMeanwhileWarning)
	}
	if report.LeftOut > 0 {
		ui.Notef(c, "note: left out %s, since a challengePassword is never stored. A stock agent sends its request again by itself.", ui.Plural(report.LeftOut, "waiting request"))
	}
	if report.CutOff > 0 {
		ui.Notef(c, "note: left out %s whose CA has left the bundle, since Puppet Server would list those as signed. Their names are free there.", ui.Plural(report.CutOff, "revoked host"))
	}
	ui.Notef(c, "note: the certificates of admins and frontends stay valid under Puppet Server. Those of full admins, the data directory's too, have pp_cli_auth.")
	ui.Printf(c, "Exported the CA, with its signing key unencrypted, to %s.\n%s\n", display.Name(report.Dir),
		ui.Facts{{"Hosts", report.text()}, {"Serials", strconv.Itoa(report.Serials)}})
	ui.Printf(c, "Next, stop the authority, and make this Puppet Server's cadir:\n  %s\n", display.Shell("chown", "-R", "puppet:puppet", report.Dir))
	return ui.JSON(c, report)
}

type saltExportJSON struct {
	Dir string `json:"dir"`
	keyCountsJSON
	Omitted          int    `json:"omitted"`
	SigningKey       string `json:"master_sign,omitempty"`
	ChangedMeanwhile bool   `json:"changed_meanwhile"`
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
	ctx, stop := ui.Interruptible(c.Context)
	defer stop()
	return asAdmin(c, func(admin pb.AdminServiceClient) error {
		bar := ui.NewProgressBar(c)
		result, err := saltmove.Export(ctx, admin, c.Args().First(), bar.Update)
		bar.Clear()
		if err != nil {
			return err
		}
		return printSaltExport(c, saltExportJSON{
			Dir: absolute(c.Args().First()), keyCountsJSON: newKeyCountsJSON(result.Keys),
			Omitted: result.Omitted, SigningKey: result.SigningKey, ChangedMeanwhile: result.ChangedMeanwhile,
		})
	})
}

func printSaltExport(c *cli.Context, report saltExportJSON) error {
	if report.ChangedMeanwhile {
		ui.Notef(c, changedMeanwhileWarning)
	}
	if report.Omitted > 0 {
		ui.Notef(c, "note: left out %s, rejected or denied: Salt keeps one per id and state, and a rejected one would shut out the id's other key", ui.Plural(report.Omitted, "key"))
	}
	ui.Printf(c, "Exported %s to %s.\n\n", report.text(), display.Name(report.Dir))
	ui.Printf(c, "Next, copy in the master's own master.pem, master.pub and any master_pubkey_signature,\nand give the directory to the master's user.\n")
	return ui.JSON(c, report)
}
