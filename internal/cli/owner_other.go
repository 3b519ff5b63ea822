//go:build !unix

package cli

import "github.com/urfave/cli/v2"

// respectDirOwner has nothing to do where files inherit their access from the directory.
func respectDirOwner(*cli.Command) {}

func startLine(c *cli.Context) string { return commandLine(c, "serve") }
