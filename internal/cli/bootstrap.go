package cli

import (
	"crypto/sha256"
	"errors"
	"net"
	"net/url"
	"strconv"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/cli/bootstrap"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/link/token"
)

type bootstrapJSON struct {
	Name        string   `json:"name"`
	Kind        string   `json:"kind"`
	State       string   `json:"state"`
	Fingerprint string   `json:"fingerprint"`
	Written     []string `json:"written"`
	SetAside    []string `json:"set_aside"`
	Config      []string `json:"config"`
}

func bootstrapCommand() *cli.Command {
	return &cli.Command{
		Name:  "bootstrap",
		Usage: "enrol this host as a Puppet agent or Salt minion",
		Description: `Verifies the fleet's root, makes a key unless there is one, has it admitted, and
writes the files that the stock agent or minion expects. It is safe to repeat.

Examples:
  fleetpki bootstrap puppet --server puppet:8140 --ssldir /etc/puppetlabs/puppet/ssl --name web1.example.com --token-file token
  fleetpki bootstrap salt --server puppet:8140 --pki-dir /etc/salt/pki/minion --name web1.example.com --token-file token`,
		Subcommands: []*cli.Command{bootstrapPuppetCommand(), bootstrapSaltCommand()},
	}
}

func bootstrapFlags(keyType string, own ...cli.Flag) []cli.Flag {
	return append(own,
		cmdline.Flag("server", "", "the Puppet port of the authority or a frontend, as `HOST:PORT`", parseBootstrapServer),
		cmdline.Flag("fingerprint", "", "trust the root with this `FINGERPRINT`, from \"fleetpki ca fingerprint\"", bootstrap.ParseFingerprint),
		&cli.StringFlag{Name: "token-file", Usage: "the `FILE` that holds an agent's token, or - for stdin"},
		cmdline.ChoiceFlag("key-type", keyType, "the `TYPE` of key to make, if there is none", "rsa-2048", "rsa-3072", "rsa-4096"),
		cmdline.Flag("timeout", "10m", "stop waiting for the server or an admin after `DURATION`", cmdline.ParseDuration),
	)
}

func parseBootstrapServer(text string) (string, error) {
	address, err := url.Parse("https://" + text)
	if err != nil || address.Host != text || ca.CheckAltName(address.Hostname()) != nil {
		return "", errors.New("write HOST:PORT, such as puppet.example.com:8140")
	}
	if address.Port() == "" {
		return net.JoinHostPort(address.Hostname(), "8140"), nil
	}
	if _, err := strconv.ParseUint(address.Port(), 10, 16); err != nil {
		return "", errors.New("a port is 65535 at most")
	}
	return text, nil
}

func bootstrapOptions(c *cli.Context, dirFlag string, checkName func(string) error) (bootstrap.Options, error) {
	o := bootstrap.Options{
		Server: cmdline.Value[string](c, "server"), Name: c.String("name"), Dir: absolute(c.String(dirFlag)),
		Root:    cmdline.Value[[sha256.Size]byte](c, "fingerprint"),
		KeyType: ca.KeyType(cmdline.Value[string](c, "key-type")),
		Timeout: cmdline.Value[time.Duration](c, "timeout"),
		Notef:   func(format string, args ...any) { notef(c, format, args...) },
	}
	if o.Server == "" || o.Name == "" || c.String(dirFlag) == "" {
		return o, cmdline.Usagef("bootstrap needs --server HOST:PORT, --%s DIR and --name NAME", dirFlag)
	}
	if !c.IsSet("fingerprint") && !c.IsSet("token-file") {
		return o, cmdline.Usagef("say which CA to trust, with --token-file FILE or --fingerprint FINGERPRINT")
	}
	if err := checkName(o.Name); err != nil {
		return o, cmdline.Usagef("--name: %v", err)
	}
	if c.IsSet("token-file") {
		secret, err := token.Read(c.String("token-file"))
		if err != nil {
			return o, err
		}
		if o.Token = &secret; !c.IsSet("fingerprint") {
			o.Root = secret.Root()
		}
	}
	return o, nil
}

func printEnrolment(c *cli.Context, state string, r bootstrap.Result, configFile string, config ...string) error {
	name, kind := c.String("name"), c.Command.Name
	if c.Bool("json") {
		return printJSON(c, bootstrapJSON{name, kind, state, r.Fingerprint, orEmpty(r.Written), orEmpty(r.SetAside), config})
	}
	printf(c, "%s is %s, with the fingerprint %s\n", display.Name(name), state, r.Fingerprint)
	for _, path := range r.Written {
		printf(c, "Wrote %s\n", display.Text(path))
	}
	printf(c, "%s needs these lines:\n", configFile)
	for _, line := range config {
		printf(c, "  %s\n", display.Text(line))
	}
	return nil
}
