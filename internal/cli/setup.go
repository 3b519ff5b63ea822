package cli

import (
	"github.com/rogpeppe/go-internal/diff"
	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
	"github.com/fleetpki/fleetpki/internal/salt/saltconfig"
	"github.com/fleetpki/fleetpki/internal/salt/saltsetup"
)

type setupJSON struct {
	DryRun  bool              `json:"dry_run"`
	Changes []setupChangeJSON `json:"changes"`
}

type setupChangeJSON struct {
	Path string `json:"path"`
	// Diff is empty if only the mode, the owner or the options of an engine differ.
	Diff string `json:"diff"`
}

func setupCommand() *cli.Command {
	const description = `The extension has the master cut off a revoked minion at once, fire salt/key for
each decision, and pass its wheel key.* calls to the authority. It talks to the
frontend on the same machine, which need not be running yet.

This writes three Python files beside the master's config, and one file in
master.d. It prints each change as a diff, is safe to repeat, and restarts nothing.
Run it again after upgrading fleetpki.

Examples:
  fleetpki setup salt --salt-config /etc/salt/master --dry-run
  fleetpki setup salt --salt-config /etc/salt/master`
	return &cli.Command{
		Name:        "setup",
		Usage:       "install what runs inside a Salt master",
		Description: description,
		Subcommands: []*cli.Command{{
			Name: "salt", Usage: "install or upgrade the extension of the Salt master on this machine", Description: description,
			Flags: []cli.Flag{
				&cli.StringFlag{Name: "salt-config", Usage: "the Salt master's main configuration `FILE`"},
				&cli.BoolFlag{Name: "dry-run", Usage: "print the changes, and make none"},
			},
			Action: setUpSalt,
		}},
	}
}

func setUpSalt(c *cli.Context) error {
	if c.String("salt-config") == "" {
		return cmdline.Usagef("setup salt needs --salt-config FILE, such as /etc/salt/master")
	}
	master, err := saltconfig.ReadMaster(c.String("salt-config"))
	if err != nil {
		return err
	}
	files, err := saltsetup.Files(master.File)
	if err != nil {
		return err
	}
	result := setupJSON{DryRun: c.Bool("dry-run"), Changes: []setupChangeJSON{}}
	for _, file := range files {
		if current, _ := file.Current(); current { // Writing reports what is wrong.
			continue
		}
		if !result.DryRun {
			if err := file.Install(); err != nil {
				return err
			}
		}
		before, after := file.Shown()
		change := setupChangeJSON{file.Path, string(diff.Diff(file.Path, before, file.Path, after))}
		result.Changes = append(result.Changes, change)
		ui.Diff(c, change.Diff)
		if change.Diff == "" {
			ui.Printf(c, "%s differs in its mode, its owner or the options of an engine.\n", display.Name(file.Path))
		}
	}
	switch count := ui.Plural(len(result.Changes), "file"); {
	case len(result.Changes) == 0:
		ui.Notef(c, "The extension's files are up to date.")
	case result.DryRun:
		ui.Notef(c, "Would write %s. Nothing was changed.", count)
	default:
		ui.Notef(c, "Wrote %s. Restart salt-master, and salt-api if it runs here; `fleetpki status` names an extension that is not running.", count)
	}
	return ui.JSON(c, result)
}
