package cli

import (
	"embed"

	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
)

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
			printf(c, "%s\t%s\n", candidate.Word, candidate.Meaning)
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
	if c.Bool("json") {
		return printJSON(c, completionJSON{shell, string(script)})
	}
	printf(c, "%s", script)
	return nil
}
