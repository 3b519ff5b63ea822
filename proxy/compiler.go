package proxy

import (
	"cmp"
	"crypto"
	"errors"
	"fmt"
	"net"
	"net/url"

	"github.com/fleetpki/fleetpki/proxy/internal/puppetfront"
	"github.com/fleetpki/fleetpki/proxy/internal/puppetmirror"
)

// compiler is the Puppet compiler beside a frontend. Each field is empty without its mode.
type compiler struct {
	upstream *url.URL
	ssldir   *puppetmirror.SSLDir
	probe    puppetmirror.Probe
}

// findCompiler takes the address of the frontend's own listener.
func findCompiler(config Config, own net.Addr) (c compiler, err error) {
	switch {
	case config.PuppetSSLDir == "" && (config.PuppetReload != "" || config.PuppetOwner != ""):
		return c, errors.New("--puppet-reload and --puppet-owner concern a compiler's files; pass --puppet-ssldir too")
	case config.PuppetReloadOnCRL && config.PuppetReload == "":
		return c, errors.New("--puppet-reload-on-crl has no command to run; pass --puppet-reload too")
	case config.PuppetProbe != "" && (config.PuppetSSLDir == "" || config.PuppetUpstream != ""):
		return c, errors.New("--puppet-probe is for a compiler that ends TLS itself; pass it with --puppet-ssldir, and without --puppet-upstream")
	}
	c.probe.Own, c.probe.Named = own, config.PuppetProbe != ""
	if c.probe.Address, err = puppetmirror.ParseProbe(cmp.Or(config.PuppetProbe, puppetmirror.DefaultProbe)); err != nil {
		return c, err
	}
	if config.PuppetUpstream != "" {
		if c.upstream, err = puppetfront.ParseUpstream(config.PuppetUpstream); err != nil {
			return c, err
		}
		c.probe.Address, c.probe.Fronted = puppetfront.Address(c.upstream), true
		if c.upstream.Scheme == "https" {
			if c.probe.Frontend, err = puppetfront.OpenIdentity(config.Dir); err != nil {
				return c, fmt.Errorf("cannot keep the certificate that this frontend shows to its compiler: %w", err)
			}
		}
	}
	if config.PuppetSSLDir != "" {
		c.ssldir, err = puppetmirror.OpenSSLDir(config.PuppetSSLDir, config.PuppetOwner)
	}
	return c, err
}

// key returns what tells the compiler's public key, or nil if the frontend does not keep its ssldir.
func (c compiler) key(name string) func() crypto.PublicKey {
	if c.ssldir == nil {
		return nil
	}
	return func() crypto.PublicKey { return c.ssldir.PublicKey(name) }
}
