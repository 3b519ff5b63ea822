package main

import (
	"path/filepath"

	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/cmdline"
	"github.com/fleetpki/fleetpki/internal/display"
)

type initJSON struct {
	Dir             string   `json:"dir"`
	Bundle          string   `json:"bundle"`
	RootFingerprint string   `json:"root_fingerprint"`
	RootKeyFile     string   `json:"root_key_file,omitempty"`
	Names           []string `json:"names"`
}

func initCommand() *cli.Command {
	return &cli.Command{
		Name:  "init",
		Usage: "create a CA and the first admin certificate",
		Description: `Makes a root and an intermediate CA in the data directory, and never replaces one.

Examples:
  fleetpki init --name puppet --name ca.example.com
  fleetpki init --dir ./trial --key-type ec-p256`,
		Flags:  initFlags(),
		Action: runInit,
	}
}

func initFlags() []cli.Flag {
	return []cli.Flag{
		&cli.StringSliceFlag{Name: "name", Usage: "another `HOST` name or address that clients reach the authority by"},
		cmdline.Flag("key-type", string(ca.DefaultKeyType), "the key `TYPE` of a new CA: ec-p256, ec-p384, rsa-2048, rsa-3072, rsa-4096", ca.ParseKeyType),
		&cli.BoolFlag{Name: "single-root", Usage: "give a new CA no intermediate, for agents before Puppet 6"},
	}
}

func runInit(c *cli.Context) error {
	created, err := createCA(c)
	if err != nil {
		return err
	}
	if c.Bool("json") {
		return printJSON(c, created)
	}
	printCreated(c, created)
	printf(c, "Next, start the authority:\n  %s\n", commandLine(c, "serve"))
	return nil
}

func createCA(c *cli.Context) (initJSON, error) {
	result, err := authority.Init(c.Context, authority.InitOptions{
		Dir:        dataDir(c),
		Names:      cmdline.List(c, "name"),
		KeyType:    cmdline.Value[ca.KeyType](c, "key-type"),
		SingleRoot: c.Bool("single-root"),
	})
	if err != nil {
		return initJSON{}, err
	}
	dir := absolute(dataDir(c))
	created := initJSON{Dir: dir, Bundle: filepath.Join(dir, "ca.pem"), RootFingerprint: result.RootFingerprint, Names: orEmpty(result.Names)}
	if result.RootKeyFile != "" {
		created.RootKeyFile = absolute(result.RootKeyFile)
	}
	return created, nil
}

func printCreated(c *cli.Context, created initJSON) {
	facts := display.Table{Indent: "  "}
	facts.Row("Root fingerprint", created.RootFingerprint)
	facts.Row("CA bundle", created.Bundle)
	facts.Row("Authority's names", display.Names(created.Names))
	if created.RootKeyFile != "" && !c.Bool("single-root") {
		facts.Row("Root key", created.RootKeyFile+" (serving does not need it; keep it offline)")
	}
	printf(c, "Created a CA in %s.\n%s\n", display.Name(created.Dir), &facts)
}
