package cli

import (
	"runtime"

	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/internal/base/version"
)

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
			if c.Bool("json") {
				return printJSON(c, build)
			}
			printf(c, "fleetpki %s (%s, %s)\n", build.Version, build.Go, build.Platform)
			return nil
		},
	}
}
