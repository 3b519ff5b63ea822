package cli

import (
	"errors"
	"fmt"

	"github.com/urfave/cli/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/netaddr"
	"github.com/fleetpki/fleetpki/internal/cli/bootstrap"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
	"github.com/fleetpki/fleetpki/keystore"
)

type leaveJSON struct {
	Name string `json:"name"`
	Kind string `json:"kind"`
	// Cleaned is false if this host's key did not hold the name.
	Cleaned bool `json:"cleaned"`
}

func leaveCommand() *cli.Command {
	return &cli.Command{
		Name:  "leave",
		Usage: "have this host cleaned, as it shuts down for good",
		Description: `The host signs the request with its own key, and the rule that admitted it must
have "may: [leave]". Give --ssldir for Puppet, --pki-dir for Salt, or both. It is
safe to repeat, and exits 0 once the authority has recorded the decision.

Examples:
  fleetpki leave --server puppet:8140 --name web1.example.com --ssldir /etc/puppetlabs/puppet/ssl
  fleetpki leave --server salt:8140 --name web1.example.com --pki-dir /etc/salt/pki/minion --fingerprint "$ROOT"`,
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "name", Usage: "the minion's id, and in lower case the agent's certname, as `NAME`"},
			ssldirFlag(),
			&cli.StringFlag{Name: "pki-dir", Usage: "the `DIR` that the minion has as its pki_dir"},
			serverFlag(),
			cmdline.Flag("fingerprint", "", "trust the root with this `FINGERPRINT`, in place of the CA in --ssldir", bootstrap.ParseFingerprint),
			cmdline.Flag("timeout", "30s", "stop waiting for the server after `DURATION`", display.ParseDuration),
		},
		Action: leaveFleet,
	}
}

func leaveOptions(c *cli.Context) (o bootstrap.Options, err error) {
	o = hostOptions(c)
	ssldir := c.String("ssldir")
	if o.Server == "" || o.Name == "" || ssldir+c.String("pki-dir") == "" {
		return o, cmdline.Usagef("leave needs --server HOST:PORT, --name NAME, and --ssldir DIR or --pki-dir DIR")
	}
	if err = keystore.CheckID(o.Name); err == nil && ssldir != "" {
		err = ca.CheckName(netaddr.FoldCase(o.Name))
	}
	switch {
	case err != nil:
		err = cmdline.Usagef("--name: %v", err)
	case c.IsSet("fingerprint"):
	case ssldir == "":
		err = cmdline.Usagef("a minion's files do not say which CA to trust; give --fingerprint FINGERPRINT")
	default:
		if err = o.TrustSSLDir(ssldir); err != nil {
			err = fmt.Errorf("%w; check --ssldir, or give --fingerprint", err)
		}
	}
	return o, err
}

func leaveFleet(c *cli.Context) error {
	o, err := leaveOptions(c)
	if err != nil {
		return err
	}
	results := []leaveJSON{}
	var errs []error
	for _, part := range []struct {
		kind      pb.Kind
		name, dir string
	}{{pb.Kind_KIND_PUPPET, netaddr.FoldCase(o.Name), c.String("ssldir")}, {pb.Kind_KIND_SALT, o.Name, c.String("pki-dir")}} {
		if part.dir == "" {
			continue
		}
		o.Name, o.Dir = part.name, absolute(part.dir)
		kind, name := display.Word(part.kind), display.Name(part.name)
		cleaned, err := bootstrap.Leave(c.Context, o, part.kind)
		switch {
		case err != nil:
			errs = append(errs, fmt.Errorf("%s (%s): %w", name, kind, err))
			continue
		case cleaned:
			ui.Printf(c, "%s (%s) has left\n", name, kind)
		default:
			ui.Printf(c, "%s (%s) is not enrolled with this host's key\n", name, kind)
		}
		results = append(results, leaveJSON{part.name, kind, cleaned})
	}
	return errors.Join(append(errs, ui.JSON(c, results))...)
}
