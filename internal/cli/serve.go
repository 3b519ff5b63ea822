package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/authority/signer/custody"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/netaddr"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
	"github.com/fleetpki/fleetpki/internal/link/crlpoint"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/listener"
	"github.com/fleetpki/fleetpki/internal/server"
	"github.com/fleetpki/fleetpki/internal/state/locate"
	"github.com/fleetpki/fleetpki/internal/state/postgres"
)

type serveJSON struct {
	Dir        string `json:"dir"`
	Listen     string `json:"listen"`
	GRPCListen string `json:"grpc_listen"`
	SaltAPI    string `json:"salt_api_listen,omitempty"`
	// Created is set if this start made the CA.
	Created *initJSON `json:"created,omitempty"`
}

func serveCommand() *cli.Command {
	return cmdline.Configurable(&cli.Command{
		Name:  "serve",
		Usage: "run the authority",
		Description: `The authority alone decides and signs. It runs until SIGINT or SIGTERM.
SIGHUP reloads its policy.

Examples:
  fleetpki serve --init --name ca.example.com
  fleetpki serve --config /etc/fleetpki/authority.yaml`,
		Flags: slices.Concat(
			[]cli.Flag{&cli.BoolFlag{Name: "init", Usage: "create a CA first, unless the data directory has one"}},
			initFlags(),
			[]cli.Flag{
				puppetListenFlag(),
				listenFlag("grpc-listen", ":8141", "the `ADDRESS` for frontends and admins"),
				ocspListenFlag(),
				metricsListenFlag(),
				balancersFlag(),
				&cli.StringFlag{Name: "ocsp-url", Usage: "name this OCSP responder `URL` in the certificates of hosts"},
				&cli.StringFlag{Name: "crl-url", Usage: "name this CRL distribution point in the certificates of hosts: an http `URL` that leads to --ocsp-listen"},
				cmdline.Flag("crl-ttl", "", "let CRLs last for `DURATION`, in place of five years; a Puppet agent stops if its copy ends", parseCRLTTL),
				&cli.BoolFlag{Name: "allow-alt-names", Usage: "let requests with alt names be signed without approving them each time"},
				&cli.BoolFlag{Name: "allow-authorization-extensions", Usage: "let requests with Puppet's authorization extensions be signed"},
				cmdline.Flag("cert-ttl", "5y", "the `DURATION` of a host's certificate", display.ParseDuration),
				cmdline.Flag("renewal-ttl", "", "give agents that renew (Puppet 8.2 and later) certificates of this `DURATION`, in place of --cert-ttl", display.ParseDuration),
				cmdline.Flag("renewal-grace", "30d", "let \"fleetpki renew puppet\" renew a certificate for this `DURATION` after it has ended", display.ParseDuration),
				&cli.BoolFlag{Name: "no-renewal", Usage: "do not let agents renew their certificates"},
				&cli.StringFlag{Name: "autosign", Usage: "sign requests on arrival, by `RULE`: true, a pattern file or a policy program", DefaultText: "false"},
				cmdline.Flag("autosign-timeout", authority.DefaultAutosignTimeout.String(), "kill a policy program after `DURATION`", display.ParseDuration),
				&cli.StringFlag{Name: "salt-autosign", Usage: "accept the first key of a minion id by `FILE`: a list of ids, or a policy program"},
				&cli.StringFlag{Name: "salt-autoreject", Usage: "reject the keys of the minion ids that are listed in `FILE`"},
				&cli.StringSliceFlag{Name: "puppet-admin", Usage: "let the host `CERTNAME` administer through the Puppet CA API, as a Foreman proxy does"},
				cmdline.Flag("request-rate", strconv.Itoa(authority.DefaultRequestRate), "allow each source `N` requests a minute; 0 lifts the limits", parseRate),
				cmdline.Flag("trust-clock", "", "believe the clock on this `DATE`, such as 2030-01-31, however far that is from the last change", parseDate),
				&cli.StringFlag{Name: "salt-api-listen", Usage: "serve Salt's REST API at `ADDRESS`; :8000 is loopback only, 0.0.0.0:8000 is every interface"},
				&cli.StringFlag{Name: "salt-api-auth", Usage: "the YAML `FILE` with the salt-api's external_auth rules, upstream and hooks"},
			},
			daemonFlags(),
		),
		Action: withOneLog(func(c *cli.Context) error {
			return runDaemon(c, func(ctx context.Context, hangup hangups) error { return serve(ctx, c, hangup) })
		}),
	})
}

func ocspListenFlag() cli.Flag {
	return &cli.StringFlag{Name: "ocsp-listen", Usage: "also answer OCSP and serve CRLs over plain HTTP at `ADDRESS`"}
}

func balancersFlag() cli.Flag {
	return &cli.StringSliceFlag{Name: "proxy-protocol-from", Usage: "take clients' addresses from the PROXY headers of the load balancers in `CIDR`"}
}

func listedBalancers(c *cli.Context) ([]netip.Prefix, error) {
	var networks []netip.Prefix
	for _, text := range cmdline.List(c, "proxy-protocol-from") {
		network, err := netaddr.ParseNetwork(text)
		if err != nil {
			return nil, cmdline.Usagef("--proxy-protocol-from: %v", err)
		}
		networks = append(networks, network)
	}
	return networks, nil
}

func parseRate(text string) (int, error) {
	rate, err := strconv.Atoi(text)
	if err != nil || rate < 0 {
		return 0, errors.New("write a whole number, or 0 for no limit")
	}
	return rate, nil
}

func parseCRLTTL(text string) (time.Duration, error) {
	ttl, err := display.ParseDuration(text)
	return ttl, cmp.Or(err, authority.CheckCRLTTL(ttl))
}

func parseDate(text string) (string, error) {
	if _, err := time.Parse(time.DateOnly, text); err != nil {
		return "", errors.New("write today's date as year, month and day, such as 2030-01-31")
	}
	return text, nil
}

func serve(ctx context.Context, c *cli.Context, hangup hangups) error {
	defer announceStop(c)()
	saltAPI := server.SaltAPI{Listen: c.String("salt-api-listen"), AuthFile: c.String("salt-api-auth")}
	if (saltAPI.Listen == "") != (saltAPI.AuthFile == "") {
		return cmdline.Usagef("the salt-api needs both --salt-api-listen and --salt-api-auth")
	}
	if point := c.String("crl-url"); point != "" {
		if err := crlpoint.Check(point); err != nil {
			return cmdline.Usagef("--crl-url: %v", err)
		}
	}
	balancers, err := listedBalancers(c)
	if err != nil {
		return err
	}
	secrets, err := keySecrets(c)
	if err != nil {
		return err
	}
	if err := hideSecretsFromChildren(); err != nil {
		return err
	}
	database, err := serverStoreLocation(c)
	if err != nil {
		return err
	}
	created, err := initIfAsked(c, secrets, database)
	if err != nil {
		return err
	}
	return server.Run(ctx, server.Config{
		Authority: withPolicy(c, authority.Options{
			Dir:        dataDir(c),
			Store:      database,
			Secrets:    secrets,
			Names:      cmdline.List(c, "name"),
			Logger:     newLogger(c),
			Now:        time.Now,
			TrustClock: cmdline.Value[string](c, "trust-clock"),
			// A frontend pauses for up to two seconds between attempts, and so does gRPC beneath it.
			RedialTime: 4500 * time.Millisecond,
		}),
		Reloader: func(ctx context.Context, reload func(authority.Options) error) {
			hangup.each(ctx, c, policyFlags, func(fresh *cli.Context) error { return reload(withPolicy(fresh, authority.Options{})) })
		},
		Listen:        cmdline.Value[string](c, "listen"),
		GRPCListen:    cmdline.Value[string](c, "grpc-listen"),
		OCSPListen:    c.String("ocsp-listen"),
		MetricsListen: c.String("metrics-listen"),
		SaltAPI:       saltAPI,
		Balancers:     balancers,
		OnReady: func(addresses server.Addresses) {
			announceReady(c)
			warnIfPassphraseIsUnused(c, secrets)
			printReady(c, addresses)
			// A failed write is no reason to stop serving; it is reported at exit.
			_ = ui.JSON(c, serveJSON{absolute(dataDir(c)), addresses.Puppet, addresses.GRPC, addresses.SaltAPI, created})
		},
	})
}

func initIfAsked(c *cli.Context, secrets *custody.Secrets, database *postgres.URL) (*initJSON, error) {
	if !c.Bool("init") {
		return nil, nil
	}
	if done, err := (locate.Location{Dir: datadir.Dir(dataDir(c)), Database: database}).HasCA(c.Context); done || err != nil {
		return nil, err
	}
	created, err := createCA(c, secrets, database)
	if err != nil {
		return nil, err
	}
	printCreated(c, created)
	return &created, nil
}

// printReady writes once, so that a script that waits for any line of the banner finds all of it.
func printReady(c *cli.Context, addresses server.Addresses) {
	ports := ui.Facts{{"Puppet CA API", addresses.Puppet}, {"gRPC", addresses.GRPC}}
	if addresses.SaltAPI != "" {
		ports.Add("salt-api", "https://"+addresses.SaltAPI)
	}
	var enrolment string
	if addresses.Puppet != listener.Off {
		host, port := reachable(addresses.Puppet)
		enrolment = fmt.Sprintf(`Next, enrol a Puppet agent. On the agent:
  %s
And here:
  %s
  %s

`, display.Shell("puppet", "ssl", "bootstrap", "--ca_server", host, "--ca_port", port), commandLine(c, "list"), commandLine(c, "sign", "NAME"))
	}
	ui.Printf(c, `The authority is ready.
%s
%sTo add a frontend beside a Puppet or Salt master, make it a token here:
  (umask 077; %s > token)
And on that master:
  %s
`,
		ports, enrolment,
		commandLine(c, "token", "create", "--role", "frontend", "--name", "master1.example.com"),
		display.Shell("fleetpki", "frontend", "--authority", net.JoinHostPort(reachable(addresses.GRPC)), "--token-file", "token"))
}

// reachable splits a listener's address, with this machine's name for a wildcard.
func reachable(address string) (host, port string) {
	host, port, _ = net.SplitHostPort(address)
	if host != "" && !net.ParseIP(host).IsUnspecified() {
		return host, port
	}
	if name, err := os.Hostname(); err == nil {
		return name, port
	}
	return "localhost", port
}

// policyFlags are those that withPolicy reads, and so those that SIGHUP reloads.
var policyFlags = []string{
	"allow-alt-names", "allow-authorization-extensions", "cert-ttl", "renewal-ttl", "renewal-grace", "no-renewal", "autosign",
	"autosign-timeout", "salt-autosign", "salt-autoreject", "ocsp-url", "crl-url", "crl-ttl", "puppet-admin", "request-rate",
}

func withPolicy(c *cli.Context, o authority.Options) authority.Options {
	o.AllowAltNames = c.Bool("allow-alt-names")
	o.AllowAuthorizationExtensions = c.Bool("allow-authorization-extensions")
	o.CertTTL = cmdline.Value[time.Duration](c, "cert-ttl")
	o.RenewalTTL = cmdline.Value[time.Duration](c, "renewal-ttl")
	o.RenewalGrace = cmdline.Value[time.Duration](c, "renewal-grace")
	o.NoRenewal = c.Bool("no-renewal")
	o.Autosign = c.String("autosign")
	o.AutosignTimeout = cmdline.Value[time.Duration](c, "autosign-timeout")
	o.SaltAutosign = c.String("salt-autosign")
	o.SaltAutoreject = c.String("salt-autoreject")
	o.OCSPURL = c.String("ocsp-url")
	o.CRLURL = c.String("crl-url")
	o.CRLTTL = cmdline.Value[time.Duration](c, "crl-ttl")
	o.PuppetAdmins = cmdline.List(c, "puppet-admin")
	o.RequestRate = cmdline.Value[int](c, "request-rate")
	return o
}
