package cli

import (
	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/server"
)

func saltAPIFlags() []cli.Flag {
	return []cli.Flag{
		&cli.StringFlag{Name: "salt-api-listen", Usage: "serve Salt's REST API at `ADDRESS`; :8000 is loopback only, 0.0.0.0:8000 is every interface"},
		&cli.StringFlag{Name: "salt-api-auth", Usage: "the YAML `FILE` with the salt-api's external_auth rules, upstream and hooks"},
	}
}

func saltAPIConfig(c *cli.Context) (server.SaltAPI, error) {
	config := server.SaltAPI{Listen: c.String("salt-api-listen"), AuthFile: c.String("salt-api-auth")}
	if (config.Listen == "") != (config.AuthFile == "") {
		return config, cmdline.Usagef("the salt-api needs both --salt-api-listen and --salt-api-auth")
	}
	return config, nil
}

// saltAPILine is a line of the ready message, or nothing.
func saltAPILine(address string) string {
	if address == "" {
		return ""
	}
	return "  salt-api       https://" + address + "\n"
}
