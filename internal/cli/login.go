package cli

import (
	"time"

	"github.com/urfave/cli/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/cli/bootstrap"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
	"github.com/fleetpki/fleetpki/internal/link/client"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
	"github.com/fleetpki/fleetpki/internal/link/token"
)

// signInTime is how long an identity command may take, since a person may have to sign in.
const signInTime = 5 * time.Minute

type loginJSON struct {
	Name     string   `json:"name"`
	Patterns []string `json:"patterns"`
	Dir      string   `json:"dir"`
	Role     string   `json:"role"`
	// Until is absent for a certificate that is kept renewed.
	Until time.Time `json:"until,omitzero"`
}

func loginCommand() *cli.Command {
	return &cli.Command{
		Name:  "login",
		Usage: "become an admin or a viewer on this machine",
		Description: `Spends a token from "fleetpki token create --role admin" (or viewer) on a certificate, which
the other commands then find in the data directory and keep renewed.

With an identity that fits an entry under admins in the policy, the certificate lasts
that entry's ttl. To go on, log in again, which then needs only --identity-command.

Examples:
  fleetpki login --authority ca.example.com:8141 --token-file token
  fleetpki login --authority ca.example.com:8141 --fingerprint "$ROOT" --identity-command /usr/local/bin/print-jwt`,
		Flags: []cli.Flag{
			authorityFlag(),
			&cli.StringFlag{Name: "token-file", Usage: "the `FILE` that holds the token, or - for stdin"},
			identityCommandFlag(),
			cmdline.Flag("fingerprint", "", "with an identity, trust the root with this `FINGERPRINT`, from \"fleetpki ca fingerprint\"", bootstrap.ParseFingerprint),
		},
		Action: login,
	}
}

func login(c *cli.Context) error {
	if err := checkIdentityCommand(c); err != nil {
		return err
	}
	join := loginByToken
	if c.IsSet("identity-command") {
		join = loginByIdentity
	}
	grant, err := join(c, cmdline.List(c, "authority"))
	if err != nil {
		return err
	}
	result, scope := loginJSON{Name: grant.GetName(), Role: display.Word(grant.GetRole()), Patterns: ui.OrEmpty(grant.GetPatterns()), Dir: absolute(dataDir(c))}, "every host"
	if len(grant.GetPatterns()) > 0 {
		scope = display.Names(grant.GetPatterns())
	}
	if peerid.IsIdentityAdmin(grant.GetName()) {
		certs, err := keyfile.ReadCertificates(datadir.Dir(dataDir(c)).Certificate(pb.Role_ROLE_ADMIN))
		if err != nil {
			return err
		}
		result.Until = certs[0].NotAfter
		scope += ", until " + result.Until.Format(time.RFC3339)
	}
	role := "an admin"
	if grant.GetRole() == pb.Role_ROLE_VIEWER {
		role = "a viewer"
	}
	ui.Printf(c, "Logged in as %s, %s of %s. To see what waits:\n  %s\n", display.Name(grant.GetName()), role, scope, commandLine(c, "list"))
	return ui.JSON(c, result)
}

func loginByToken(c *cli.Context, authorities []string) (*pb.Grant, error) {
	if len(authorities) == 0 || !c.IsSet("token-file") {
		return nil, cmdline.Usagef("login needs both --authority HOST:PORT and --token-file FILE, or else --identity-command COMMAND")
	}
	if c.IsSet("fingerprint") {
		return nil, cmdline.Usagef("a token names its CA itself; leave out --fingerprint")
	}
	secret, err := token.Read(c.String("token-file"))
	if err != nil {
		return nil, err
	}
	return client.Join(c.Context, dataDir(c), pb.Role_ROLE_ADMIN, authorities, secret)
}

func loginByIdentity(c *cli.Context, authorities []string) (*pb.Grant, error) {
	pin := cmdline.Value[peerid.Pin](c, "fingerprint")
	if len(authorities) == 0 || !c.IsSet("fingerprint") {
		earlier, err := client.Open(dataDir(c), pb.Role_ROLE_ADMIN, authorities)
		if err != nil {
			return nil, cmdline.Usagef("a first login needs --authority HOST:PORT, and --fingerprint with what `fleetpki ca fingerprint` prints")
		}
		defer earlier.Close()
		var known peerid.Pin
		if authorities, known = earlier.Authority(); !c.IsSet("fingerprint") {
			pin = known
		}
	}
	command := token.IdentityCommand{Line: c.String("identity-command"), Limit: signInTime, Interactive: true}
	return client.Login(c.Context, dataDir(c), authorities, pin, command)
}
