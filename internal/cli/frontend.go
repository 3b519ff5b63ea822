package cli

import (
	"context"
	"crypto"
	"errors"
	"io/fs"
	"os"

	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/salt/saltconfig"
	"github.com/fleetpki/fleetpki/proxy"
)

type frontendJSON struct {
	Dir    string `json:"dir"`
	Listen string `json:"listen"`
}

func frontendCommand() *cli.Command {
	return cmdline.Configurable(&cli.Command{
		Name:  "frontend",
		Usage: "run a frontend beside a Puppet or Salt master",
		Description: `A frontend answers from its replica, forwards requests to the authority and
mirrors its decisions. The first start needs a token from "fleetpki token create".

Examples:
  fleetpki frontend --authority ca.example.com:8141 --token-file token
  fleetpki frontend --authority ca.example.com:8141 --token-file token \
    --puppet-ssldir /etc/puppetlabs/puppet/ssl --puppet-upstream https://127.0.0.1:18140
  fleetpki frontend --authority ca.example.com:8141 --token-file token --listen :8142 \
    --puppet-ssldir /etc/puppetlabs/puppet/ssl --puppet-reload 'systemctl reload puppetserver'
  fleetpki frontend --authority ca.example.com:8141 --token-file token --salt-config /etc/salt/master
  fleetpki frontend --authority ca.example.com:8141 --token-file token --salt-config /etc/salt/master \
    --salt-keys '*.eu.example.com' --listen off
  fleetpki frontend --authority ca.example.com:8141 --token-file token \
    --salt-pki-dir /etc/salt/pki/master --salt-cache-dir /var/cache/salt/master`,
		Flags: append([]cli.Flag{
			authorityFlag(),
			&cli.StringFlag{Name: "token-file", Usage: "the `FILE` that holds the token, or - for stdin; ignored once joined"},
			&cli.StringFlag{Name: "name", Usage: "the `NAME` to join a pool under, which the token's glob must match", DefaultText: "the host name"},
			puppetListenFlag(),
			ocspListenFlag(),
			metricsListenFlag(),
			balancersFlag(),
			&cli.StringFlag{Name: "puppet-upstream", Usage: "end TLS for the compiler at this https `URL`; plain http is for loopback only"},
			&cli.StringFlag{Name: "puppet-ssldir", Usage: "keep the compiler's CA bundle, CRLs, certificate and key in `DIR`"},
			&cli.StringFlag{Name: "puppet-owner", Usage: "the `USER[:GROUP]` that owns those files", DefaultText: "the ssldir's owner, or puppet if that is root"},
			&cli.StringFlag{Name: "puppet-reload", Usage: "the shell `COMMAND` that reloads the compiler, or the web server that ends TLS for it"},
			&cli.BoolFlag{Name: "puppet-reload-on-crl", Usage: "run that command after each new CRL, even if the compiler rereads it by itself"},
			&cli.StringFlag{Name: "puppet-probe", Usage: "the `ADDRESS` at which the compiler ends TLS, if there is no --puppet-upstream", DefaultText: "127.0.0.1:8140"},
			&cli.StringFlag{Name: "puppet-link-cert", Usage: "let agents renew through the web server that shows the certificate in `FILE`"},
			&cli.StringFlag{Name: "salt-config", Usage: "read the Salt master's directories, id and user from its `FILE`"},
			&cli.StringFlag{Name: "salt-pki-dir", Usage: "the Salt master's pki_dir, `DIR`"},
			&cli.StringFlag{Name: "salt-cache-dir", Usage: "the Salt master's cachedir, `DIR`"},
			&cli.StringFlag{Name: "salt-sock-dir", Usage: "the Salt master's sock_dir, `DIR`, which holds its event bus", DefaultText: "as in its config, or " + saltconfig.DefaultSockDir},
			&cli.StringFlag{Name: "salt-master-id", Usage: "the Salt master's own `ID`", DefaultText: "the one that Salt finds"},
			&cli.StringSliceFlag{Name: "salt-keys", Usage: "give the Salt master only the minions whose ids match `GLOB`; may be repeated", DefaultText: "all"},
			cmdline.ChoiceFlag("salt-signing-algorithm", "sha1", "the `HASH` with which minions verify the master's signature", "sha1", "sha224"),
		}, daemonFlags()...),
		Action: withOneLog(runFrontend),
	})
}

func authorityFlag() cli.Flag {
	return &cli.StringSliceFlag{Name: "authority", Usage: "the authority's gRPC address, `HOST:PORT`, or several with commas"}
}

func runFrontend(c *cli.Context) error {
	balancers, err := listedBalancers(c)
	if err != nil {
		return err
	}
	config := proxy.Config{
		Dir:               dataDir(c),
		Authorities:       cmdline.List(c, "authority"),
		TokenFile:         c.String("token-file"),
		Name:              c.String("name"),
		Listen:            cmdline.Value[string](c, "listen"),
		OCSPListen:        c.String("ocsp-listen"),
		MetricsListen:     c.String("metrics-listen"),
		ProxyProtocolFrom: balancers,
		PuppetUpstream:    c.String("puppet-upstream"),
		PuppetSSLDir:      c.String("puppet-ssldir"),
		PuppetOwner:       c.String("puppet-owner"),
		PuppetReload:      c.String("puppet-reload"),
		PuppetReloadOnCRL: c.Bool("puppet-reload-on-crl"),
		PuppetProbe:       c.String("puppet-probe"),
		PuppetLinkCert:    c.String("puppet-link-cert"),
		SaltConfig:        c.String("salt-config"),
		SaltPKIDir:        c.String("salt-pki-dir"),
		SaltCacheDir:      c.String("salt-cache-dir"),
		SaltSockDir:       c.String("salt-sock-dir"),
		SaltMasterID:      c.String("salt-master-id"),
		SaltKeys:          cmdline.List(c, "salt-keys"),
		Logger:            newLogger(c),
		OnReady: func(address string) {
			announceReady(c)
			// A failed write is no reason to stop serving; it is reported at exit.
			_ = ui.Resultf(c, frontendJSON{absolute(dataDir(c)), address}, "The frontend is ready.\n  Puppet CA API  %s\n", address)
		},
	}
	if cmdline.Value[string](c, "salt-signing-algorithm") == "sha224" {
		config.SaltSigningHash = crypto.SHA224
	}
	// A frontend that has joined remembers its authority.
	_, endpointErr := os.Stat(datadir.Dir(config.Dir).Endpoint())
	switch {
	case len(config.Authorities) == 0 && errors.Is(endpointErr, fs.ErrNotExist):
		return cmdline.Usagef("say where the authority is, with --authority HOST:PORT")
	case config.PuppetSSLDir == "" && (config.PuppetReload != "" || config.PuppetOwner != ""):
		return cmdline.Usagef("--puppet-reload and --puppet-owner need --puppet-ssldir")
	case config.PuppetUpstream != "" && config.Listen == proxy.ListenOff:
		return cmdline.Usagef("--puppet-upstream needs an address for --listen")
	case c.IsSet("salt-keys") && len(config.SaltKeys) == 0:
		return cmdline.Usagef("--salt-keys is empty; give it a glob, or leave it out to give this master every key")
	case config.PuppetReloadOnCRL && config.PuppetReload == "":
		return cmdline.Usagef("--puppet-reload-on-crl needs --puppet-reload")
	case config.PuppetProbe != "" && (config.PuppetSSLDir == "" || config.PuppetUpstream != ""):
		return cmdline.Usagef("--puppet-probe needs --puppet-ssldir, and no --puppet-upstream")
	case config.SaltConfig != "" && (config.SaltPKIDir != "" || config.SaltCacheDir != ""):
		return cmdline.Usagef("give either --salt-config, or --salt-pki-dir and --salt-cache-dir")
	case (config.SaltPKIDir == "") != (config.SaltCacheDir == ""):
		return cmdline.Usagef("give both --salt-pki-dir and --salt-cache-dir: a revocation needs both to take effect")
	case (config.SaltMasterID+config.SaltSockDir != "" || len(config.SaltKeys) > 0) && config.SaltPKIDir == "" && config.SaltConfig == "":
		return cmdline.Usagef("--salt-keys, --salt-master-id and --salt-sock-dir need --salt-config, or --salt-pki-dir and --salt-cache-dir")
	}
	return runDaemon(c, func(ctx context.Context, hangup hangups) error {
		defer announceStop(c)()
		// Policy is the authority's, so a frontend only says what needs a restart.
		go hangup.each(ctx, c, nil, func(*cli.Context) error { return nil })
		return proxy.Run(ctx, config)
	})
}
