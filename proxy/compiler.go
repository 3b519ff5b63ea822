package proxy

import (
	"errors"
	"net/url"

	"github.com/fleetpki/fleetpki/proxy/internal/puppetfront"
	"github.com/fleetpki/fleetpki/proxy/internal/puppetmirror"
)

// compiler is the Puppet compiler beside a frontend. Each field is nil without its mode.
type compiler struct {
	upstream *url.URL
	ssldir   *puppetmirror.SSLDir
}

func findCompiler(config Config) (c compiler, err error) {
	switch {
	case config.PuppetSSLDir == "" && (config.PuppetReload != "" || config.PuppetOwner != ""):
		return c, errors.New("--puppet-reload and --puppet-owner concern a compiler's files; pass --puppet-ssldir too")
	case config.PuppetReloadOnCRL && config.PuppetReload == "":
		return c, errors.New("--puppet-reload-on-crl has no command to run; pass --puppet-reload too")
	}
	if config.PuppetUpstream != "" {
		if c.upstream, err = puppetfront.ParseUpstream(config.PuppetUpstream); err != nil {
			return c, err
		}
	}
	if config.PuppetSSLDir != "" {
		c.ssldir, err = puppetmirror.OpenSSLDir(config.PuppetSSLDir, config.PuppetOwner)
	}
	return c, err
}
