package cli

import (
	"fmt"
	"slices"
	"strconv"

	"github.com/urfave/cli/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/cli/saltmove"
)

type keyCountsJSON struct {
	Accepted int `json:"accepted"`
	Pending  int `json:"pending"`
	Rejected int `json:"rejected"`
	Denied   int `json:"denied"`
}

func newKeyCountsJSON(n map[pb.State]int) keyCountsJSON {
	return keyCountsJSON{n[pb.State_STATE_ACCEPTED], n[pb.State_STATE_PENDING], n[pb.State_STATE_REJECTED], n[pb.State_STATE_DENIED]}
}

func (n keyCountsJSON) text() string {
	return fmt.Sprintf("%d accepted, %d pending, %d rejected, %d denied", n.Accepted, n.Pending, n.Rejected, n.Denied)
}

type saltImportJSON struct {
	keyCountsJSON
	Unchanged  int           `json:"unchanged"`
	Conflicts  int           `json:"conflicts"`
	SigningKey string        `json:"master_sign,omitempty"`
	DryRun     bool          `json:"dry_run"`
	Changed    bool          `json:"changed"`
	Findings   []findingJSON `json:"findings"`
}

func importSaltCommand() *cli.Command {
	return &cli.Command{
		Name:      "salt",
		Usage:     "take over the keys of Salt masters",
		ArgsUsage: "PKI_DIR...",
		Description: `Each PKI_DIR is a master's pki_dir, or a copy of one. It is only read. Unlike
import puppet, this needs a running authority, and an admin without limits.

Masters that disagree are reported, and no key is chosen for them. That holds for
masters that are imported one after the other too. What an admin decided stands, so an
import is safe to repeat. The key that signs the masters' keys is imported too; if
there are signs of one that cannot be taken, the import stops.

Examples:
  fleetpki import salt /etc/salt/pki/master --dry-run
  fleetpki import salt ./master1 ./master2 --master-sign-key ./master_sign.pem`,
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "master-sign-key", Usage: "the `FILE` with the master_sign key that minions trust, instead of any in a PKI_DIR"},
			&cli.BoolFlag{Name: "no-master-sign-key", Usage: "import no signing key, even if minions may trust one"},
			&cli.BoolFlag{Name: "dry-run", Usage: "report what would be imported, and change nothing"},
		},
		Action: importSalt,
	}
}

func importSalt(c *cli.Context) error {
	if c.NArg() == 0 || slices.Contains(c.Args().Slice(), "") {
		return cmdline.Usagef("import salt takes the pki_dir of each master, such as /etc/salt/pki/master")
	}
	if c.IsSet("master-sign-key") && c.String("master-sign-key") == "" {
		return cmdline.Usagef("--master-sign-key takes a file, such as master_sign.pem")
	}
	if c.IsSet("master-sign-key") && c.Bool("no-master-sign-key") {
		return cmdline.Usagef("give --master-sign-key or --no-master-sign-key, not both")
	}
	sources, err := saltmove.OpenSources(c.Args().Slice())
	if err != nil {
		return err
	}
	return asAdmin(c, func(admin pb.AdminServiceClient) error {
		bar := newProgressBar(c.App.ErrWriter)
		result, err := saltmove.Import(c.Context, admin, saltmove.ImportOptions{
			Sources: sources, SigningKeyFile: c.String("master-sign-key"), NoSigningKey: c.Bool("no-master-sign-key"),
			DryRun: c.Bool("dry-run"), Progress: bar.update,
		})
		bar.clear()
		if err != nil {
			return err
		}
		if result.SignedElsewhere != "" {
			notef(c, "warning: %q is a signature by a key that the authority lacks; "+
				"a frontend with --salt-master signs nothing there until you import that key with --master-sign-key", result.SignedElsewhere)
		}
		return printSaltImport(c, result)
	})
}

func printSaltImport(c *cli.Context, result *saltmove.Imported) error {
	findings := convert(result.Findings, func(f *pb.Finding) authority.Finding {
		return authority.Finding{Code: f.GetCode(), Subject: f.GetSubject(), Cause: f.GetCause(), Action: f.GetAction()}
	})
	report := saltImportJSON{
		keyCountsJSON: newKeyCountsJSON(result.Keys), Unchanged: result.Unchanged, SigningKey: result.SigningKey,
		DryRun: c.Bool("dry-run"), Changed: len(result.Keys) > 0 || result.SigningKeyChanged, Findings: convert(findings, newFindingJSON),
	}
	for _, f := range findings {
		if f.Code == "conflict" {
			report.Conflicts++
		}
	}
	if c.Bool("json") {
		return printJSON(c, report)
	}
	printFindings(c, findings)
	switch {
	case !report.Changed:
		printf(c, "Nothing is new to the authority.\n")
	case report.DryRun:
		printf(c, "Would import %s.\n", report.text())
	default:
		printf(c, "Imported %s.\n", report.text())
	}
	facts := display.Table{Indent: "  "}
	facts.Row("Already there", strconv.Itoa(report.Unchanged))
	facts.Row("Conflicts", strconv.Itoa(report.Conflicts))
	if report.SigningKey != "" {
		facts.Row("master_sign key", report.SigningKey)
	}
	printf(c, "%s\n", &facts)
	switch {
	case report.DryRun:
		printf(c, "Nothing was written.\n")
	case report.Conflicts > 0:
		printf(c, "Next, decide each conflict as it says above, then start a frontend beside each master.\n")
	default:
		printf(c, "Next, start a frontend beside each master.\n")
	}
	return nil
}
