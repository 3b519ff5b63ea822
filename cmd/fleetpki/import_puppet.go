package main

import (
	"fmt"
	"strconv"

	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/cmdline"
	"github.com/fleetpki/fleetpki/internal/datadir"
	"github.com/fleetpki/fleetpki/internal/display"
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
		})
		return err
	})
	bar.clear()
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
	printPuppetImport(c, report)
	return nil
}

func printPuppetImport(c *cli.Context, report puppetImportJSON) {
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
		words := []string{"import", "puppet", absolute(c.Args().First())}
		for _, name := range append(cmdline.List(c, "name"), report.ServerNames...) {
			words = append(words, "--name", name)
		}
		printf(c, "The old CA server also answered to %s, which the authority was not given.\nIf agents will reach it by those names:\n  %s\n\n",
			display.Names(report.ServerNames), commandLine(c, words...))
	}
	if report.DryRun {
		printf(c, "Nothing was written.\n")
		return
	}
	printf(c, "Next, stop Puppet Server's CA and start the authority:\n  %s\n", startLine(c))
}
