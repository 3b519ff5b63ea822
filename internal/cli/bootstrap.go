package cli

import (
	"crypto/sha256"
	"errors"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/netaddr"
	"github.com/fleetpki/fleetpki/internal/cli/bootstrap"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/keystore"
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
		serverFlag(),
		cmdline.Flag("fingerprint", "", "trust the root with this `FINGERPRINT`, from \"fleetpki ca fingerprint\"", bootstrap.ParseFingerprint),
		&cli.StringFlag{Name: "token-file", Usage: "the `FILE` that holds an agent's token, or - for stdin"},
		identityCommandFlag(),
		cmdline.ChoiceFlag("key-type", keyType, "the `TYPE` of key to make, if there is none", "rsa-2048", "rsa-3072", "rsa-4096"),
		cmdline.Flag("timeout", "10m", "stop waiting for the server or an admin after `DURATION`", display.ParseDuration),
	)
}

func serverFlag() cli.Flag {
	return cmdline.Flag("server", "", "the Puppet port of the authority or a frontend, as `HOST:PORT`", parseBootstrapServer)
}

func ssldirFlag() cli.Flag {
	return &cli.StringFlag{Name: "ssldir", Usage: "the `DIR` that \"puppet config print ssldir\" names"}
}

// hostOptions reads the flags that bootstrap, renew and leave share.
func hostOptions(c *cli.Context) bootstrap.Options {
	return bootstrap.Options{
		Server: cmdline.Value[string](c, "server"), Name: c.String("name"),
		Root: cmdline.Value[[sha256.Size]byte](c, "fingerprint"), Timeout: cmdline.Value[time.Duration](c, "timeout"),
		Notef: func(format string, args ...any) { ui.Notef(c, format, args...) },
	}
}

func identityCommandFlag() cli.Flag {
	return &cli.StringFlag{Name: "identity-command", Usage: "in place of a token, a shell `COMMAND` that prints a JWT for the audience in $FLEETPKI_AUDIENCE"}
}

func checkIdentityCommand(c *cli.Context) error {
	if c.IsSet("identity-command") && c.IsSet("token-file") {
		return cmdline.Usagef("give --token-file or --identity-command, not both")
	}
	return nil
}

func parseBootstrapServer(text string) (string, error) {
	host, port, ok := netaddr.Split(text, "8140")
	if !ok || ca.CheckAltName(host) != nil {
		return "", errors.New("write HOST:PORT with a port from 1 to 65535, such as puppet.example.com:8140")
	}
	return net.JoinHostPort(host, port), nil
}

func bootstrapOptions(c *cli.Context, dirFlag string, checkName func(string) error) (bootstrap.Options, error) {
	o := hostOptions(c)
	o.Dir, o.IdentityCommand, o.KeyType = absolute(c.String(dirFlag)), c.String("identity-command"), ca.KeyType(cmdline.Value[string](c, "key-type"))
	if o.Server == "" || o.Name == "" || c.String(dirFlag) == "" {
		return o, cmdline.Usagef("bootstrap needs --server HOST:PORT, --%s DIR and --name NAME", dirFlag)
	}
	if err := checkIdentityCommand(c); err != nil {
		return o, err
	}
	if !c.IsSet("fingerprint") && o.IdentityCommand != "" {
		return o, cmdline.Usagef("say which CA to trust with --fingerprint FINGERPRINT, which `fleetpki ca fingerprint` prints")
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
	ui.Printf(c, "%s is %s, with the fingerprint %s\n", display.Name(name), state, r.Fingerprint)
	for _, path := range r.Written {
		ui.Printf(c, "Wrote %s\n", display.Text(path))
	}
	ui.Printf(c, "%s needs these lines:\n", configFile)
	for _, line := range config {
		ui.Printf(c, "  %s\n", display.Text(line))
	}
	return ui.JSON(c, bootstrapJSON{name, kind, state, r.Fingerprint, ui.OrEmpty(r.Written), ui.OrEmpty(r.SetAside), config})
}

func bootstrapPuppetCommand() *cli.Command {
	return &cli.Command{
		Name:  "puppet",
		Usage: "get a certificate, and fill an agent's ssldir",
		Description: `With a token, or an identity that a rule of the policy admits, the certificate comes
at once. Otherwise the request waits for autosign or an admin. Run again with an
identity, it renews a certificate that is past the middle of its life.

Examples:
  fleetpki bootstrap puppet --server puppet:8140 --ssldir /etc/puppetlabs/puppet/ssl --name web1.example.com --token-file token
  fleetpki bootstrap puppet --server puppet:8140 --ssldir /var/lib/puppet/ssl --name web1.example.com --fingerprint "$ROOT" --timeout 1h
  fleetpki bootstrap puppet --server puppet:8140 --ssldir /var/lib/puppet/ssl --name web1.example.com --fingerprint "$ROOT" --identity-command /usr/local/bin/print-jwt`,
		Flags: bootstrapFlags("rsa-4096",
			&cli.StringFlag{Name: "name", Usage: "the agent's `CERTNAME`"},
			ssldirFlag(),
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
			ui.Notef(c, "Using %s", o.AttributesFile)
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

func bootstrapSaltCommand() *cli.Command {
	return &cli.Command{
		Name:  "salt",
		Usage: "have a key accepted, and fill a minion's pki_dir",
		Description: `With a token, or an identity that a rule of the policy admits, the key is accepted
at once. Otherwise it waits for an admin.
--server is the Puppet port of the authority or a frontend, not a port of Salt's.

Examples:
  fleetpki bootstrap salt --server salt:8140 --pki-dir /etc/salt/pki/minion --name web1.example.com --token-file token
  fleetpki bootstrap salt --server salt:8140 --pki-dir /etc/salt/pki/minion --name web1.example.com --fingerprint "$ROOT"
  fleetpki bootstrap salt --server salt:8140 --pki-dir /etc/salt/pki/minion --name web1.example.com --fingerprint "$ROOT" --identity-command /usr/local/bin/print-jwt`,
		Flags: bootstrapFlags("rsa-2048",
			&cli.StringFlag{Name: "name", Usage: "the minion's `ID`"},
			&cli.StringFlag{Name: "pki-dir", Usage: "the `DIR` that the minion has as its pki_dir"},
		),
		Action: bootstrapSalt,
	}
}

func bootstrapSalt(c *cli.Context) error {
	o, err := bootstrapOptions(c, "pki-dir", keystore.CheckID)
	if err != nil {
		return err
	}
	result, err := bootstrap.Salt(c.Context, o)
	if err != nil {
		return err
	}
	// Unquoted, YAML would read an id such as 010 or no as something else.
	config := []string{"id: " + strconv.Quote(o.Name), "pki_dir: " + strconv.Quote(o.Dir)}
	switch {
	case result.MasterSigning:
		config = append(config, "verify_master_pubkey_sign: True")
		ui.Notef(c, "The minion will trust only masters whose keys are signed, and that have master_sign_pubkey set.")
	case result.MasterKey != "":
		ui.Notef(c, "The minion will trust only a master with the key %s.", result.MasterKey)
	default:
		ui.Notef(c, "The fleet signs no master's key, and has no single one, so the minion will trust the first master that it meets, unless master_finger is set.")
	}
	return printEnrolment(c, "accepted", result, "The minion's configuration", config...)
}
