package cli

import (
	"context"
	"errors"
	"net"
	"os"
	"slices"
	"strconv"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/authority/signer/custody"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/server"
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
				listenFlag("listen", ":8140", "the `ADDRESS` of the Puppet CA API"),
				listenFlag("grpc-listen", ":8141", "the `ADDRESS` for frontends and admins"),
				ocspListenFlag(),
				metricsListenFlag(),
				&cli.StringFlag{Name: "ocsp-url", Usage: "name this OCSP responder `URL` in the certificates of hosts"},
				&cli.BoolFlag{Name: "allow-alt-names", Usage: "let requests with alt names be signed without approving them each time"},
				&cli.BoolFlag{Name: "allow-authorization-extensions", Usage: "let requests with Puppet's authorization extensions be signed"},
				cmdline.Flag("cert-ttl", "5y", "the `DURATION` of a host's certificate", cmdline.ParseDuration),
				cmdline.Flag("renewal-ttl", "", "give agents that renew (Puppet 8.2 and later) certificates of this `DURATION`, in place of --cert-ttl", cmdline.ParseDuration),
				&cli.BoolFlag{Name: "no-renewal", Usage: "do not let agents renew their certificates"},
				&cli.StringFlag{Name: "autosign", Usage: "sign requests on arrival, by `RULE`: true, a pattern file or a policy program", DefaultText: "false"},
				cmdline.Flag("autosign-timeout", authority.DefaultAutosignTimeout.String(), "kill a policy program after `DURATION`", cmdline.ParseDuration),
				&cli.StringFlag{Name: "salt-autosign", Usage: "accept the first key of each minion id that is listed in `FILE`"},
				&cli.StringFlag{Name: "salt-autoreject", Usage: "reject the keys of the minion ids that are listed in `FILE`"},
				&cli.StringSliceFlag{Name: "puppet-admin", Usage: "let the host `CERTNAME` administer through the Puppet CA API, as a Foreman proxy does"},
				cmdline.Flag("request-rate", strconv.Itoa(authority.DefaultRequestRate), "allow each source `N` requests a minute; 0 lifts the limits", parseRate),
				cmdline.Flag("trust-clock", "", "believe the clock on this `DATE`, such as 2030-01-31, however far that is from the last change", parseDate),
			},
			saltAPIFlags(),
			daemonFlags(),
		),
		Action: withOneLog(func(c *cli.Context) error {
			return runDaemon(c, func(ctx context.Context, hangup hangups) error { return serve(ctx, c, hangup) })
		}),
	})
}

func ocspListenFlag() cli.Flag {
	return &cli.StringFlag{Name: "ocsp-listen", Usage: "also answer OCSP over plain HTTP at `ADDRESS`"}
}

func parseRate(text string) (int, error) {
	rate, err := strconv.Atoi(text)
	if err != nil || rate < 0 {
		return 0, errors.New("write a whole number, or 0 for no limit")
	}
	return rate, nil
}

func parseDate(text string) (string, error) {
	if _, err := time.Parse(time.DateOnly, text); err != nil {
		return "", errors.New("write today's date as year, month and day, such as 2030-01-31")
	}
	return text, nil
}

func serve(ctx context.Context, c *cli.Context, hangup hangups) error {
	defer announceStop(c)()
	saltAPI, err := saltAPIConfig(c)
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
			TrustClock: cmdline.Value[string](c, "trust-clock"),
			// A frontend pauses for up to two seconds between attempts, and so does gRPC beneath it.
			RedialTime: 4500 * time.Millisecond,
		}),
		Reloader:      hangup.reloadPolicy(c),
		Listen:        cmdline.Value[string](c, "listen"),
		GRPCListen:    cmdline.Value[string](c, "grpc-listen"),
		OCSPListen:    c.String("ocsp-listen"),
		MetricsListen: c.String("metrics-listen"),
		SaltAPI:       saltAPI,
		OnReady: func(addresses server.Addresses) {
			announceReady(c)
			warnIfPassphraseIsIdle(c, secrets)
			if c.Bool("json") {
				// A failed write is no reason to stop serving; it is reported at exit.
				_ = printJSON(c, serveJSON{absolute(dataDir(c)), addresses.Puppet, addresses.GRPC, addresses.SaltAPI, created})
				return
			}
			printReady(c, addresses)
		},
	})
}

func initIfAsked(c *cli.Context, secrets *custody.Secrets, database *postgres.Location) (*initJSON, error) {
	if !c.Bool("init") {
		return nil, nil
	}
	if done, err := authority.HasCA(c.Context, dataDir(c), database); done || err != nil {
		return nil, err
	}
	created, err := createCA(c, secrets, database)
	if err != nil {
		return nil, err
	}
	if !c.Bool("json") {
		printCreated(c, created)
	}
	return &created, nil
}

func printReady(c *cli.Context, addresses server.Addresses) {
	host, port := reachable(addresses.Puppet)
	printf(c, `The authority is ready.
  Puppet CA API  %s
  gRPC           %s
%s
Next, enrol a Puppet agent. On the agent:
  %s
And here:
  %s
  %s

To add a frontend beside a Puppet or Salt master, make it a token here:
  (umask 077; %s > token)
And on that master:
  %s
`,
		addresses.Puppet, addresses.GRPC, saltAPILine(addresses.SaltAPI),
		display.Shell("puppet", "ssl", "bootstrap", "--ca_server", host, "--ca_port", port),
		commandLine(c, "list"), commandLine(c, "sign", "NAME"),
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
