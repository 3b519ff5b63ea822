package cli

import (
	"errors"
	"fmt"
	"strconv"

	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/state/postgres"
)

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
	bar := newProgressBar(c.App.ErrWriter)
	var result authority.PuppetImport
	err = adoptInto(c, database, func() (err error) {
		result, err = authority.ImportPuppet(c.Context, authority.PuppetImportOptions{
			Dir: dataDir(c), Secrets: secrets, Source: c.Args().First(), Names: cmdline.List(c, "name"), DryRun: c.Bool("dry-run"), Progress: bar.update,
			Extend: c.Bool("extend"), NothingRevoked: c.Bool("nothing-revoked"),
		})
		return err
	})
	bar.clear()
	if retry, ok := errors.AsType[*authority.RetryError](err); ok {
		return fmt.Errorf("%w, and run `%s`", err, importAgain(c, database, retry.Flag))
	}
	if err != nil {
		return err
	}
	if !result.Adopted {
		warnIfPassphraseIsIdle(c, secrets)
	}
	dir := absolute(dataDir(c))
	report := puppetImportJSON{
		initJSON:       initJSON{Dir: dir, Bundle: datadir.Dir(dir).Bundle(), RootFingerprint: result.RootFingerprint, Names: result.Names},
		hostCountsJSON: hostCountsJSON{result.Signed, result.Revoked, result.Requested},
		DryRun:         c.Bool("dry-run"), Adopted: result.Adopted, Changed: result.Changed,
		Serials: result.Serials, Revocations: result.Revocations, ServerNames: orEmpty(result.ServerNames),
	}
	if result.RootKeyFile != "" {
		report.RootKeyFile = absolute(result.RootKeyFile)
	}
	if c.Bool("json") {
		report.Findings = convert(result.Findings, newFindingJSON)
		return printJSON(c, report)
	}
	printFindings(c, result.Findings)
	printPuppetImport(c, report, database)
	return nil
}

// importAgain returns the command that was given, with one more switch or more names. Only a retry stays a dry run.
func importAgain(c *cli.Context, database *postgres.Location, added string, names ...string) string {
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

func printPuppetImport(c *cli.Context, report puppetImportJSON, database *postgres.Location) {
	verb, facts := "Imported", display.Table{Indent: "  "}
	if report.DryRun {
		verb = "Would import"
	}
	switch dir := display.Name(report.Dir); {
	case report.Adopted:
		printf(c, "%s the CA into %s.\n", verb, dir)
	case report.Changed:
		printf(c, "%s what is new into %s.\n", verb, dir)
	default:
		printf(c, "Nothing is new to %s.\n", dir)
	}
	if report.Changed {
		facts.Row("Hosts", report.text())
		facts.Row("Serials", strconv.Itoa(report.Serials))
		facts.Row("Revocations", strconv.Itoa(report.Revocations))
	}
	facts.Row("Root fingerprint", report.RootFingerprint)
	facts.Row("Authority's names", display.Names(report.Names))
	if report.RootKeyFile != "" {
		facts.Row("Root key", report.RootKeyFile+" (serving does not need it; keep it offline)")
	}
	printf(c, "%s\n", &facts)
	if len(report.ServerNames) > 0 {
		printf(c, "The old CA server also answered to %s, which the authority was not given.\nIf agents will reach it by those names:\n  %s\n\n",
			display.Names(report.ServerNames), importAgain(c, database, "", report.ServerNames...))
	}
	if report.DryRun {
		printf(c, "Nothing was written.\n")
		return
	}
	printf(c, "Next, stop Puppet Server's CA and start the authority:\n  %s\n", startLine(c))
}
