package cli

import (
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/urfave/cli/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/cli/saltmove"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
	"github.com/fleetpki/fleetpki/internal/offline"
	"github.com/fleetpki/fleetpki/internal/state/postgres"
)

type findingJSON struct {
	Code    string `json:"code"`
	Subject string `json:"subject"`
	Cause   string `json:"cause"`
	Action  string `json:"action"`
}

func importCommand() *cli.Command {
	return &cli.Command{
		Name:  "import",
		Usage: "take over an existing Puppet CA, or the keys of Salt masters",
		Description: `Examples:
  fleetpki import puppet /etc/puppetlabs/puppetserver/ca --name puppet
  fleetpki import salt /etc/salt/pki/master`,
		Subcommands: []*cli.Command{importPuppetCommand(), importSaltCommand()},
	}
}

func newFindingJSON(f offline.Finding) findingJSON { return findingJSON(f) }

func printFindings(c *cli.Context, findings []findingJSON) {
	if len(findings) == 0 {
		return
	}
	ui.Printf(c, "%s:\n", ui.Plural(len(findings), "finding"))
	for _, f := range findings {
		ui.Printf(c, "  %s: %s\n    -> %s\n", display.Text(f.Subject), display.Text(f.Cause), f.Action)
	}
	ui.Printf(c, "\n")
}

type hostCountsJSON struct {
	Signed    int `json:"signed"`
	Revoked   int `json:"revoked"`
	Requested int `json:"requested"`
}

func (n hostCountsJSON) text() string {
	return fmt.Sprintf("%d signed, %d revoked, %d requested", n.Signed, n.Revoked, n.Requested)
}

type puppetImportJSON struct {
	initJSON
	hostCountsJSON
	DryRun      bool          `json:"dry_run"`
	Adopted     bool          `json:"adopted"`
	Changed     bool          `json:"changed"`
	Serials     int           `json:"serials"`
	Revocations int           `json:"revocations"`
	ServerNames []string      `json:"old_server_names"`
	Findings    []findingJSON `json:"findings"`
}

func importPuppetCommand() *cli.Command {
	return &cli.Command{
		Name:      "puppet",
		Usage:     "take over the CA of Puppet Server, with its hosts and revocations",
		ArgsUsage: "CADIR",
		Description: `CADIR is Puppet's cadir, or an ssldir that holds ca/. It is only read. An empty
data directory adopts the CA. One that has the same CA gets what is new, and keeps
what was decided in it. Stop the authority first.

Examples:
  fleetpki import puppet /etc/puppetlabs/puppetserver/ca --dry-run
  fleetpki import puppet /etc/puppetlabs/puppetserver/ca --name puppet --name ca.example.com`,
		Flags: []cli.Flag{
			&cli.StringSliceFlag{Name: "name", Usage: "another `HOST` name or address that clients reach the authority by"},
			&cli.BoolFlag{Name: "dry-run", Usage: "report what would be imported, and write nothing"},
			&cli.BoolFlag{Name: "extend", Usage: "sign a CA that has expired again with the root's key, and change nothing but its end"},
			&cli.BoolFlag{Name: "nothing-revoked", Usage: "import a CA that has no CRL, because it has never revoked a host"},
			storeFlag(), passphraseFlag(), askPassphraseFlag(),
		},
		Action: importPuppet,
	}
}

func importPuppet(c *cli.Context) error {
	if c.NArg() != 1 || c.Args().First() == "" {
		return cmdline.Usagef("import puppet takes one directory, such as /etc/puppetlabs/puppetserver/ca")
	}
	secrets, err := keySecrets(c)
	if err != nil {
		return err
	}
	if err := choosePassphraseIfAsked(c, secrets); err != nil {
		return err
	}
	database, err := storeLocation(c)
	if err != nil {
		return err
	}
	bar := ui.NewProgressBar(c)
	var result offline.PuppetImport
	err = adoptInto(c, database, func() (err error) {
		result, err = offline.ImportPuppet(c.Context, offline.PuppetImportOptions{
			Dir: dataDir(c), Secrets: secrets, Source: c.Args().First(), Names: cmdline.List(c, "name"), DryRun: c.Bool("dry-run"), Progress: bar.Update,
			Extend: c.Bool("extend"), NothingRevoked: c.Bool("nothing-revoked"),
		})
		return err
	})
	bar.Clear()
	if retry, ok := errors.AsType[*offline.RetryError](err); ok {
		return fmt.Errorf("%w, and run `%s`", err, importCommandLine(c, database, retry.Flag))
	}
	if err != nil {
		return err
	}
	if !result.Adopted {
		warnIfPassphraseIsUnused(c, secrets)
	}
	report := puppetImportJSON{
		initJSON:       newInitJSON(c, result.RootFingerprint, result.RootKeyFile, result.Names),
		hostCountsJSON: hostCountsJSON{result.Signed, result.Revoked, result.Requested},
		DryRun:         c.Bool("dry-run"), Adopted: result.Adopted, Changed: result.Changed,
		Serials: result.Serials, Revocations: result.Revocations, ServerNames: ui.OrEmpty(result.ServerNames),
		Findings: ui.Map(result.Findings, newFindingJSON),
	}
	printFindings(c, report.Findings)
	printPuppetImport(c, report, database)
	return ui.JSON(c, report)
}

// importCommandLine returns the command that was given, with one more switch or more names. Only a retry stays a dry run.
func importCommandLine(c *cli.Context, database *postgres.URL, added string, names ...string) string {
	words := []string{"import", "puppet", absolute(c.Args().First())}
	for _, name := range append(cmdline.List(c, "name"), names...) {
		words = append(words, "--name", name)
	}
	if c.IsSet("store") && database != nil {
		words = append(words, "--store", database.String())
	}
	if c.IsSet("key-passphrase-file") {
		words = append(words, "--key-passphrase-file", absolute(c.String("key-passphrase-file")))
	}
	for _, flag := range []string{"ask-key-passphrase", "dry-run", "extend", "nothing-revoked"} {
		if flag == added || c.Bool(flag) && (flag != "dry-run" || added != "") {
			words = append(words, "--"+flag)
		}
	}
	return commandLine(c, words...)
}

func printPuppetImport(c *cli.Context, report puppetImportJSON, database *postgres.URL) {
	verb, facts := "Imported", ui.Facts{}
	if report.DryRun {
		verb = "Would import"
	}
	switch dir := display.Name(report.Dir); {
	case report.Adopted:
		ui.Printf(c, "%s the CA into %s.\n", verb, dir)
	case report.Changed:
		ui.Printf(c, "%s what is new into %s.\n", verb, dir)
	default:
		ui.Printf(c, "Nothing is new to %s.\n", dir)
	}
	if report.Changed {
		facts = ui.Facts{{"Hosts", report.text()}, {"Serials", strconv.Itoa(report.Serials)}, {"Revocations", strconv.Itoa(report.Revocations)}}
	}
	facts.Add("Root fingerprint", report.RootFingerprint)
	facts.Add("Authority's names", display.Names(report.Names))
	if report.RootKeyFile != "" {
		facts.Add("Root key", report.RootKeyFile+" (serving does not need it; keep it offline)")
	}
	ui.Printf(c, "%s\n", facts)
	if len(report.ServerNames) > 0 {
		ui.Printf(c, "The old CA server also answered to %s, which the authority was not given.\nIf agents will reach it by those names:\n  %s\n\n",
			display.Names(report.ServerNames), importCommandLine(c, database, "", report.ServerNames...))
	}
	if report.DryRun {
		ui.Printf(c, "Nothing was written.\n")
		return
	}
	ui.Printf(c, "Next, stop Puppet Server's CA and start the authority:\n  %s\n", startLine(c))
}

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
	if c.IsSet("master-sign-key") && c.Bool("no-master-sign-key") {
		return cmdline.Usagef("give --master-sign-key or --no-master-sign-key, not both")
	}
	sources, err := saltmove.OpenSources(c.Args().Slice())
	if err != nil {
		return err
	}
	return asAdmin(c, func(admin pb.AdminServiceClient) error {
		bar := ui.NewProgressBar(c)
		result, err := saltmove.Import(c.Context, admin, saltmove.ImportOptions{
			Sources: sources, SigningKeyFile: c.String("master-sign-key"), NoSigningKey: c.Bool("no-master-sign-key"),
			DryRun: c.Bool("dry-run"), Progress: bar.Update,
		})
		bar.Clear()
		if err != nil {
			return err
		}
		if result.SignedElsewhere != "" {
			ui.Notef(c, "warning: %q is a signature by a key that the authority lacks; "+
				"a frontend with --salt-master signs nothing there until you import that key with --master-sign-key", result.SignedElsewhere)
		}
		return printSaltImport(c, result)
	})
}

func printSaltImport(c *cli.Context, result *saltmove.Imported) error {
	findings := ui.Map(result.Findings, func(f *pb.Finding) findingJSON {
		return findingJSON{Code: f.GetCode(), Subject: f.GetSubject(), Cause: f.GetCause(), Action: f.GetAction()}
	})
	report := saltImportJSON{
		keyCountsJSON: newKeyCountsJSON(result.Keys), Unchanged: result.Unchanged, SigningKey: result.SigningKey,
		DryRun: c.Bool("dry-run"), Changed: len(result.Keys) > 0 || result.SigningKeyChanged, Findings: findings,
	}
	for _, f := range findings {
		if f.Code == "conflict" {
			report.Conflicts++
		}
	}
	printFindings(c, findings)
	switch {
	case !report.Changed:
		ui.Printf(c, "Nothing is new to the authority.\n")
	case report.DryRun:
		ui.Printf(c, "Would import %s.\n", report.text())
	default:
		ui.Printf(c, "Imported %s.\n", report.text())
	}
	ui.Printf(c, "%s\n", ui.Facts{
		{"Already there", strconv.Itoa(report.Unchanged)}, {"Conflicts", strconv.Itoa(report.Conflicts)}, {"master_sign key", report.SigningKey},
	})
	switch {
	case report.DryRun:
		ui.Printf(c, "Nothing was written.\n")
	case report.Conflicts > 0:
		ui.Printf(c, "Next, decide each conflict as it says above, then start a frontend beside each master.\n")
	default:
		ui.Printf(c, "Next, start a frontend beside each master.\n")
	}
	return ui.JSON(c, report)
}
