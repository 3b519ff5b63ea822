package cli

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/cli/bootstrap"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
)

func bootstrapPuppetCommand() *cli.Command {
	return &cli.Command{
		Name:  "puppet",
		Usage: "get a certificate, and fill an agent's ssldir",
		Description: `With a token the certificate comes at once. With a fingerprint the request waits
for autosign or an admin.

Examples:
  fleetpki bootstrap puppet --server puppet:8140 --ssldir /etc/puppetlabs/puppet/ssl --name web1.example.com --token-file token
  fleetpki bootstrap puppet --server puppet:8140 --ssldir /var/lib/puppet/ssl --name web1.example.com --fingerprint "$ROOT" --timeout 1h`,
		Flags: bootstrapFlags("rsa-4096",
			&cli.StringFlag{Name: "name", Usage: "the agent's `CERTNAME`"},
			&cli.StringFlag{Name: "ssldir", Usage: "the `DIR` that \"puppet config print ssldir\" names"},
			&cli.StringSliceFlag{Name: "alt-name", Usage: "another `NAME` or address to be certified for"},
			&cli.StringFlag{Name: "csr-attributes", Usage: "the agent's csr_attributes.yaml, if that `FILE` is not in its usual place"},
		),
		Action: bootstrapPuppet,
	}
}

func bootstrapPuppet(c *cli.Context) (err error) {
	o := bootstrap.PuppetOptions{AttributesFile: c.String("csr-attributes")}
	for _, name := range cmdline.List(c, "alt-name") {
		name = strings.TrimPrefix(strings.TrimPrefix(name, "DNS:"), "IP:") // as dns_alt_names has them
		if err := ca.CheckAltName(name); err != nil {
			return cmdline.Usagef("--alt-name: %v", err)
		}
		o.AltNames = append(o.AltNames, name)
	}
	if o.Options, err = bootstrapOptions(c, "ssldir", ca.CheckName); err != nil {
		return err
	}
	if !c.IsSet("csr-attributes") {
		if o.AttributesFile = usualAttributesFile(o.Dir); o.AttributesFile != "" {
			notef(c, "Using %s", o.AttributesFile)
		}
	}
	result, err := bootstrap.Puppet(c.Context, o)
	if err != nil {
		return err
	}
	return printEnrolment(c, "signed", result, "Unless they are its defaults, puppet.conf", "certname = "+o.Name, "ssldir = "+o.Dir)
}

// usualAttributesFile looks in the confdir, which holds the ssldir in all but Debian's packages.
func usualAttributesFile(ssldir string) string {
	confdir := filepath.Dir(ssldir)
	if ssldir == "/var/lib/puppet/ssl" {
		confdir = "/etc/puppet"
	}
	path := filepath.Join(confdir, "csr_attributes.yaml")
	if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) {
		return ""
	}
	return path
}
