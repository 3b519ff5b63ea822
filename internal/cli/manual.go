package cli

import (
	"embed"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"

	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/internal/authority/signer/custody"
	"github.com/fleetpki/fleetpki/internal/base/version"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
)

const referencePreface = "<!-- Generated from the code by `make generate`. Do not edit. -->\n# Reference\n\n" +
	"Every command and flag. `fleetpki COMMAND --help` and the man pages add examples.\n" +
	"Where a table has keys, they go into the YAML file of `--config`. A flag wins over\n" +
	"a variable, and a variable over the file.\n\n" + exitStatuses

const exitStatuses = "## Exit statuses\n\n| Status | Meaning |\n|---|---|\n" +
	"| 0 | The command succeeded. `status` exits 0 whatever it lists, and `doctor` if it finds only warnings. |\n" +
	"| 1 | It failed, a decision is recorded but not in force everywhere, or `doctor` found a fault or could not run a check. |\n" +
	"| 2 | The usage or the settings are wrong. Under systemd this includes a wrong PKCS#11 PIN, and the service is not restarted. |\n" +
	"| 64 | The usage of `salt-key` is wrong, as in Salt. |\n\n" +
	"Results go to standard output, and errors and progress to standard error.\n\n"

var environment = []cmdline.Variable{
	{Name: "FLEETPKI_DIR", Meaning: "as --dir. Without either, a user who cannot read the directory under /var/lib gets one of that name in their own configuration directory, such as ~/.config"},
	{Name: storeVariable, Meaning: "as --store"},
	{Name: "PGPASSWORD", Meaning: "the password of that database"},
	{Name: kmsVariable, Meaning: "as --kms"},
	{Name: custody.PINVariable, Meaning: "the PIN of that PKCS#11 token"},
	{Name: passphraseFileVariable, Meaning: "as --key-passphrase-file"},
	{Name: custody.PassphraseVariable, Meaning: "the passphrase of the key files"},
	{Name: backupPassphraseVariable, Meaning: "the passphrase of a backup"},
}

func manualCommand() *cli.Command {
	return &cli.Command{
		Name:      "manual",
		Usage:     "write the reference, man pages and completions, for a package",
		ArgsUsage: "DIR",
		Hidden:    true,
		Description: `Examples:
  fleetpki manual bin/manual`,
		Action: writeManual,
	}
}

func writeManual(c *cli.Context) error {
	if c.NArg() != 1 || c.Args().First() == "" {
		return cmdline.Usagef("manual takes the name of one directory")
	}
	files, err := manualFiles()
	if err != nil {
		return err
	}
	for name, text := range files {
		path := filepath.Join(c.Args().First(), name)
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil { //nolint:gosec // Documentation is for everyone.
			return err
		}
		if err := os.WriteFile(path, []byte(text), 0o644); err != nil { //nolint:gosec // As above.
			return err
		}
	}
	return ui.JSON(c, slices.Sorted(maps.Keys(files)))
}

func manualFiles() (map[string]string, error) {
	root := rootCommand()
	showSystemDirs(root)
	files := map[string]string{"reference.md": referencePreface + cmdline.Reference(root, environment)}
	for name, page := range cmdline.ManPages(root, environment, version.String()) {
		files["man1/"+name] = page
	}
	scripts, err := completionScripts.ReadDir("completions")
	if err != nil {
		return nil, err
	}
	for _, script := range scripts {
		name := "completions/" + script.Name()
		text, err := completionScripts.ReadFile(name)
		if err != nil {
			return nil, err
		}
		files[name] = string(text)
	}
	return files, nil
}

// showSystemDirs keeps the home directory of whoever builds the manual out of it.
func showSystemDirs(command *cli.Command) {
	for _, child := range command.Subcommands {
		showSystemDirs(child)
	}
	for _, flag := range command.Flags {
		if dir, ok := flag.(*cli.StringFlag); ok && dir.Name == "dir" {
			dir.DefaultText = "/var/lib/" + filepath.Base(defaultDir(command))
		}
	}
}

//go:embed completions
var completionScripts embed.FS

type completionJSON struct {
	Shell  string `json:"shell"`
	Script string `json:"script"`
}

func completionCommand() *cli.Command {
	return &cli.Command{
		Name:      "completion",
		Usage:     "print the completion script for bash, zsh or fish",
		ArgsUsage: "SHELL",
		Description: `The .deb and .rpm install these scripts already.

Examples:
  fleetpki completion bash > ~/.local/share/bash-completion/completions/fleetpki
  fleetpki completion zsh > "${fpath[1]}/_fleetpki"
  fleetpki completion fish > ~/.config/fish/completions/fleetpki.fish`,
		Flags:  []cli.Flag{&cli.BoolFlag{Name: "words", Usage: "list what the last argument may become, as the scripts ask", Hidden: true}},
		Action: printCompletion,
	}
}

func printCompletion(c *cli.Context) error {
	if c.Bool("words") {
		for _, candidate := range cmdline.Complete(rootCommand(), c.Args().Slice()) {
			ui.Printf(c, "%s\t%s\n", candidate.Word, candidate.Meaning)
		}
		return nil
	}
	shell, err := cmdline.Choose(c.Args().First(), "bash", "zsh", "fish")
	if err != nil || c.NArg() != 1 {
		return cmdline.Usagef("name one shell: bash, zsh or fish")
	}
	script, err := completionScripts.ReadFile("completions/fleetpki." + shell)
	if err != nil {
		return err
	}
	return ui.Resultf(c, completionJSON{shell, string(script)}, "%s", script)
}

type versionJSON struct {
	Version  string `json:"version"`
	Go       string `json:"go"`
	Platform string `json:"platform"`
}

func versionCommand() *cli.Command {
	return &cli.Command{
		Name:  "version",
		Usage: "print the version of this program",
		Description: `The versions of the authority and its frontends are in "fleetpki status".

Examples:
  fleetpki version --json`,
		Action: func(c *cli.Context) error {
			build := versionJSON{version.String(), runtime.Version(), runtime.GOOS + "/" + runtime.GOARCH}
			return ui.Resultf(c, build, "fleetpki %s (%s, %s)\n", build.Version, build.Go, build.Platform)
		},
	}
}
