package cli

import (
	"time"

	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/netaddr"
	"github.com/fleetpki/fleetpki/internal/cli/bootstrap"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
)

type renewJSON struct {
	Name        string    `json:"name"`
	Fingerprint string    `json:"fingerprint"`
	NotAfter    time.Time `json:"not_after"`
	Renewed     bool      `json:"renewed"`
	Rekeyed     bool      `json:"rekeyed"`
	Executed    bool      `json:"executed"`
	Written     []string  `json:"written"`
}

func renewCommand() *cli.Command {
	return &cli.Command{
		Name:  "renew",
		Usage: "keep this host's certificate, CA bundle and CRLs current",
		Description: `Run it from a timer, on each Puppet agent and beside each service that trusts the CA.

Examples:
  fleetpki renew puppet --server puppet:8140 --ssldir /etc/puppetlabs/puppet/ssl --name web1.example.com`,
		Subcommands: []*cli.Command{{
			Name:  "puppet",
			Usage: "refresh an ssldir, and renew its certificate when that is due",
			Description: `Refreshes the CA bundle and the CRLs, and tells the authority what this host holds.
It renews the certificate when its end is near, its CA is being replaced, or an
admin has amended the host. It verifies everything before it writes, changes
nothing when nothing is due, and is safe to kill.

Examples:
  fleetpki renew puppet --server puppet:8140 --ssldir /etc/puppetlabs/puppet/ssl --name web1.example.com
  fleetpki renew puppet --server puppet:8140 --ssldir /etc/puppetlabs/puppet/ssl --name web1.example.com --rekey --exec 'systemctl reload nginx'`,
			Flags: []cli.Flag{
				&cli.StringFlag{Name: "name", Usage: "the agent's certname, as `NAME`"},
				ssldirFlag(),
				serverFlag(),
				cmdline.Flag("within", "30d", "renew a certificate that ends within `DURATION`", display.ParseDuration),
				&cli.BoolFlag{Name: "rekey", Usage: "move to a new key now, and have the old one revoked once the new one is in use"},
				&cli.StringFlag{Name: "exec", Usage: "a shell `COMMAND` to run after a change, such as a service's reload"},
				cmdline.Flag("timeout", "30s", "stop waiting for the server after `DURATION`", display.ParseDuration),
			},
			Action: renewPuppet,
		}},
	}
}

func renewPuppet(c *cli.Context) error {
	o := bootstrap.RenewOptions{Options: hostOptions(c), Within: cmdline.Value[time.Duration](c, "within"), Rekey: c.Bool("rekey"), Exec: c.String("exec")}
	o.Name, o.Dir = netaddr.FoldCase(o.Name), absolute(c.String("ssldir"))
	switch {
	case o.Server == "" || o.Name == "" || c.String("ssldir") == "":
		return cmdline.Usagef("renew needs --server HOST:PORT, --ssldir DIR and --name NAME")
	case !ca.CanHaveName(o.Name):
		return cmdline.Usagef("--name: %v", ca.CheckName(o.Name))
	}
	r, err := bootstrap.Renew(c.Context, o)
	for _, path := range r.Written {
		ui.Printf(c, "Wrote %s\n", path)
	}
	if r.Executed {
		ui.Printf(c, "Ran the command of --exec\n")
	}
	if err != nil {
		return err
	}
	outcome := "is up to date"
	if r.Rekeyed {
		outcome = "has a new key, and the old one is revoked"
	} else if r.Renewed {
		outcome = "has a new certificate"
	}
	end := r.Certificate.NotAfter.UTC()
	ui.Printf(c, "%s %s; its certificate ends at %s\n", display.Name(o.Name), outcome, end.Format(time.RFC3339))
	if r.Limit != "" {
		ui.Notef(c, "warning: no renewal would last longer, since %s", r.Limit)
	}
	return ui.JSON(c, renewJSON{o.Name, ca.Fingerprint(r.Certificate.Raw), end, r.Renewed, r.Rekeyed, r.Executed, ui.OrEmpty(r.Written)})
}
