package cli

import (
	"github.com/urfave/cli/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/link/client"
	"github.com/fleetpki/fleetpki/internal/link/token"
)

type loginJSON struct {
	Name     string   `json:"name"`
	Patterns []string `json:"patterns"`
	Dir      string   `json:"dir"`
}

func loginCommand() *cli.Command {
	return &cli.Command{
		Name:  "login",
		Usage: "become an admin on this machine",
		Description: `Spends a token from "fleetpki token create --role admin" on a certificate, which
the other commands then find in the data directory and keep renewed.

Examples:
  fleetpki login --authority ca.example.com:8141 --token-file token`,
		Flags: []cli.Flag{
			authorityFlag(),
			&cli.StringFlag{Name: "token-file", Usage: "the `FILE` that holds the token, or - for stdin"},
		},
		Action: login,
	}
}

func login(c *cli.Context) error {
	authorities := cmdline.List(c, "authority")
	if len(authorities) == 0 || !c.IsSet("token-file") {
		return cmdline.Usagef("login needs both --authority HOST:PORT and --token-file FILE")
	}
	secret, err := token.Read(c.String("token-file"))
	if err != nil {
		return err
	}
	grant, err := client.Join(c.Context, dataDir(c), pb.Role_ROLE_ADMIN, authorities, secret)
	if err != nil {
		return err
	}
	if c.Bool("json") {
		return printJSON(c, loginJSON{grant.GetName(), orEmpty(grant.GetPatterns()), absolute(dataDir(c))})
	}
	scope := "every host"
	if len(grant.GetPatterns()) > 0 {
		scope = display.Names(grant.GetPatterns())
	}
	printf(c, "Logged in as %s, an admin of %s. To see what waits:\n  %s\n", display.Name(grant.GetName()), scope, commandLine(c, "list"))
	return nil
}
