package cli

import (
	"errors"
	"net"
	"strconv"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/cli/doctor/puppetdoctor"
)

func doctorPuppetCommand() *cli.Command {
	return &cli.Command{
		Name:  "puppet",
		Usage: "find out why a Puppet agent and its server do not trust each other",
		Description: `Run it as root on an agent or a compiler, with the ssldir that "puppet config
print ssldir" shows. Without --ssldir it sees what a new agent would. Any Puppet CA
will do. It changes nothing, and exits 1 if it finds a fault.

Examples:
  fleetpki doctor puppet --server puppet.example.com:8140 --ssldir /etc/puppetlabs/puppet/ssl
  fleetpki doctor puppet --server c1.example.com --ca-server ca.example.com --alt-name puppet`,
		Flags: []cli.Flag{
			cmdline.Flag("server", "", "the `HOST:PORT` that agents dial; the port is 8140 if left out", parseDoctorAddress),
			cmdline.Flag("ca-server", "", "the `HOST:PORT` of the CA, if agents set ca_server or ca_port", parseDoctorAddress),
			&cli.StringFlag{Name: "ssldir", Usage: "this host's ssldir, `DIR`"},
			cmdline.Flag("name", "", "the host's certname, `NAME`; by default the one in the ssldir", func(text string) (string, error) {
				name := strings.ToLower(text)
				return name, ca.CheckName(name)
			}),
			&cli.StringSliceFlag{Name: "alt-name", Usage: "another `NAME` by which agents dial the server, such as a load balancer's"},
			cmdline.ChoiceFlag("certificate-revocation", puppetdoctor.RevocationChain, "the agent's `SETTING` of this name",
				puppetdoctor.RevocationChain, puppetdoctor.RevocationLeaf, puppetdoctor.RevocationOff),
			cmdline.Flag("timeout", "10s", "how long to wait for each answer, a `DURATION`", cmdline.ParseDuration),
		},
		Action: doctorPuppet,
	}
}

func doctorPuppet(c *cli.Context) error {
	opts := puppetdoctor.Options{
		Server:     cmdline.Value[string](c, "server"),
		CAServer:   cmdline.Value[string](c, "ca-server"),
		AltNames:   cmdline.List(c, "alt-name"),
		Name:       cmdline.Value[string](c, "name"),
		Revocation: cmdline.Value[string](c, "certificate-revocation"),
		Timeout:    cmdline.Value[time.Duration](c, "timeout"),
	}
	if opts.Server == "" {
		return cmdline.Usagef("doctor puppet needs --server HOST:PORT, as agents dial it")
	}
	if c.IsSet("ssldir") {
		opts.SSLDir = absolute(c.String("ssldir"))
	}
	return printDiagnosis(c, puppetdoctor.Diagnose(c.Context, opts))
}

func parseDoctorAddress(text string) (string, error) {
	text = strings.TrimSuffix(strings.TrimPrefix(strings.ToLower(text), "https://"), "/")
	host, port, err := net.SplitHostPort(text)
	if err != nil {
		host, port = strings.Trim(text, "[]"), "8140"
	}
	if number, err := strconv.ParseUint(port, 10, 16); err != nil || number == 0 || ca.CheckAltName(strings.TrimSuffix(host, ".")) != nil {
		return "", errors.New("want HOST or HOST:PORT, such as puppet.example.com:8140")
	}
	return net.JoinHostPort(host, port), nil
}
