package cli

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
	"github.com/fleetpki/fleetpki/internal/server"
)

// policyFlags are those that withPolicy reads, and so those that SIGHUP reloads.
var policyFlags = []string{
	"allow-alt-names", "allow-authorization-extensions", "cert-ttl", "renewal-ttl", "no-renewal", "autosign",
	"autosign-timeout", "salt-autosign", "salt-autoreject", "ocsp-url", "puppet-admin", "request-rate",
}

func withPolicy(c *cli.Context, o authority.Options) authority.Options {
	o.AllowAltNames = c.Bool("allow-alt-names")
	o.AllowAuthorizationExtensions = c.Bool("allow-authorization-extensions")
	o.CertTTL = cmdline.Value[time.Duration](c, "cert-ttl")
	o.RenewalTTL = cmdline.Value[time.Duration](c, "renewal-ttl")
	o.NoRenewal = c.Bool("no-renewal")
	o.Autosign = c.String("autosign")
	o.AutosignTimeout = cmdline.Value[time.Duration](c, "autosign-timeout")
	o.SaltAutosign = c.String("salt-autosign")
	o.SaltAutoreject = c.String("salt-autoreject")
	o.OCSPURL = c.String("ocsp-url")
	o.PuppetAdmins = cmdline.List(c, "puppet-admin")
	o.RequestRate = cmdline.Value[int](c, "request-rate")
	return o
}

// hangups delivers SIGHUP.
type hangups <-chan os.Signal

func (h hangups) reloadPolicy(c *cli.Context) server.Reloader {
	return func(ctx context.Context, reload func(authority.Options) error) {
		h.each(ctx, c, policyFlags, func(fresh *cli.Context) error { return reload(withPolicy(fresh, authority.Options{})) })
	}
}

// each reads the settings again at every signal until ctx ends, and hands them
// to apply. It logs the changes that are not reloadable.
func (h hangups) each(ctx context.Context, started *cli.Context, reloadable []string, apply func(*cli.Context) error) {
	logger, inForce := newLogger(started), started
	for {
		select {
		case <-ctx.Done():
			return
		case <-h:
		}
		fresh, err := readSettingsAgain(ctx, started)
		if err == nil {
			err = apply(fresh)
		}
		if err != nil {
			logger.Error("nothing was reloaded, and the old settings stay in force", "error", err)
			// `systemctl reload` only sends the signal, so it has reported success by now.
			tellSystemd(started, "STATUS=The last reload failed; see the log")
			continue
		}
		tellSystemd(started, "STATUS=")
		var changed, stale []string
		for _, flag := range started.Command.Flags {
			switch name := flag.Names()[0]; {
			case slices.Contains(reloadable, name):
				if fresh.String(name) != inForce.String(name) {
					changed = append(changed, name)
				}
			case fresh.String(name) != started.String(name):
				stale = append(stale, name)
			}
		}
		if len(stale) > 0 {
			logger.Warn("some changes need a restart", "keys", strings.Join(stale, ","))
		}
		logger.Info("reloaded", "changed", cmp.Or(strings.Join(changed, ","), "none"))
		inForce = fresh
	}
}

// readSettingsAgain parses this process's command line anew, so that flags and variables still win over the file.
func readSettingsAgain(ctx context.Context, started *cli.Context) (fresh *cli.Context, err error) {
	// A pipe would now be empty, which would read as every default.
	path := cmdline.ConfigFile(started)
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s cannot be read twice; give --config a file", path)
	}
	root := rootCommand()
	root.Command(started.Command.Name).Action = func(c *cli.Context) error {
		fresh = c
		return nil
	}
	err = cmdline.Run(ctx, root, os.Args[1:], io.Discard, io.Discard)
	return fresh, err
}
