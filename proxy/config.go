package proxy

import (
	"cmp"
	"context"
	"crypto"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"net/url"

	"github.com/fleetpki/fleetpki/internal/link/listener"
	"github.com/fleetpki/fleetpki/internal/salt/idlist"
	"github.com/fleetpki/fleetpki/internal/salt/saltconfig"
	"github.com/fleetpki/fleetpki/proxy/internal/puppet/front"
	puppetmirror "github.com/fleetpki/fleetpki/proxy/internal/puppet/mirror"
	saltmirror "github.com/fleetpki/fleetpki/proxy/internal/salt/mirror"
	"github.com/fleetpki/fleetpki/proxy/internal/salt/signing"
)

// ListenOff is the value of Listen for a frontend that serves no Puppet CA API.
const ListenOff = listener.Off

// Config describes a frontend.
type Config struct {
	// Dir holds the frontend's keys and replica. It is created if need be.
	Dir string
	// Authorities are gRPC addresses, as HOST:PORT. A frontend that has joined
	// defaults to those that it joined through.
	Authorities []string
	// TokenFile holds the token to join with, or is "-" for standard input. A
	// frontend that has joined does not read it.
	TokenFile string
	// Name is the one to join under, which the token must cover. It is for a pool's
	// token, whose name is a glob, and there defaults to the host name.
	Name string
	// Listen is the address of the Puppet CA API, by default ":8140". With
	// [ListenOff] there is none, and hosts bootstrap at another server.
	Listen string
	// OCSPListen, if set, is an address at which OCSP is also answered, and CRLs are served, over plain HTTP.
	OCSPListen string
	// MetricsListen, if set, is an address for /metrics, /healthz and /readyz, over plain HTTP.
	MetricsListen string
	// ProxyProtocolFrom are the load balancers that are believed when they name a
	// client in a header of the PROXY protocol, at Listen and OCSPListen.
	ProxyProtocolFrom []netip.Prefix

	// PuppetUpstream, if set, is the URL of a compiler, which then gets every
	// request that is not the CA's. Over https the frontend shows the certificate
	// fleetpki-frontend.pem, which it writes to Dir and PuppetSSLDir. Plain HTTP
	// is for loopback only.
	PuppetUpstream string
	// PuppetSSLDir, if set, is the ssldir in which to keep a compiler's CA bundle,
	// CRLs, certificate and key. Its certname is the frontend's name.
	PuppetSSLDir string
	// PuppetOwner is the USER[:GROUP] of those files. It defaults to the ssldir's
	// owner, or to the user puppet where that would be root.
	PuppetOwner string
	// PuppetReload is the shell command that has the compiler read a new bundle,
	// certificate or key, and a new CRL unless it is seen to reread that by itself.
	PuppetReload string
	// PuppetReloadOnCRL runs that command for each new CRL, whatever the compiler is.
	PuppetReloadOnCRL bool
	// PuppetProbe is the HOST:PORT at which the compiler ends TLS, by default
	// "127.0.0.1:8140". It is for PuppetSSLDir without PuppetUpstream.
	PuppetProbe string
	// PuppetLinkCert, if set, is a file with the certificate of a web server that ends agents' TLS. Whoever
	// shows it at Listen is believed about an agent's certificate. It is not for use with PuppetUpstream.
	PuppetLinkCert string

	// SaltConfig, if set, is the main configuration file of the Salt master to
	// keep in step. It takes the place of SaltPKIDir and SaltCacheDir.
	SaltConfig string
	// SaltPKIDir, if set, is the pki_dir of the Salt master to keep in step.
	SaltPKIDir string
	// SaltCacheDir is that master's cachedir. Without it, a revoked minion that
	// is already connected is not cut off, so no such revocation counts as in force.
	SaltCacheDir string
	// SaltSockDir is that master's sock_dir, which holds its event bus. It defaults
	// to what its configuration says, or else to /var/run/salt/master.
	SaltSockDir string
	// SaltMasterID is that master's id, by default the one that Salt would find.
	SaltMasterID string
	// SaltKeys, if set, are globs of the only minion ids that this master is to serve.
	SaltKeys []string
	// SaltSigningHash is what the minions verify that master's signature with:
	// SHA-1 by default, or SHA-224.
	SaltSigningHash crypto.Hash

	// Logger defaults to [slog.Default].
	Logger *slog.Logger
	// OnReady, if set, is called once with the listener's address or [ListenOff], when the
	// replica is in place and every mirror has tried its first round.
	OnReady func(address string)
}

func (c Config) withDefaults() Config {
	c.Listen = cmp.Or(c.Listen, ":8140")
	c.Logger = cmp.Or(c.Logger, slog.Default())
	c.SaltSigningHash = cmp.Or(c.SaltSigningHash, crypto.SHA1)
	return c
}

// compiler is the Puppet compiler beside a frontend. Each field is empty without its mode.
type compiler struct {
	upstream  *url.URL
	ssldir    *puppetmirror.SSLDir
	probe     puppetmirror.Probe
	webServer *webServer
	// gate is always there, and holds nobody up in mirror mode.
	gate *front.Gate
}

// findCompiler takes the address of the frontend's own listener, or nil.
func findCompiler(config Config, own net.Addr) (c compiler, err error) {
	switch {
	case config.PuppetSSLDir == "" && (config.PuppetReload != "" || config.PuppetOwner != ""):
		return c, errors.New("--puppet-reload and --puppet-owner concern a compiler's files; pass --puppet-ssldir too")
	case config.PuppetUpstream != "" && config.Listen == ListenOff:
		return c, errors.New("--puppet-upstream forwards what arrives at --listen; give that an address")
	case config.PuppetReloadOnCRL && config.PuppetReload == "":
		return c, errors.New("--puppet-reload-on-crl has no command to run; pass --puppet-reload too")
	case config.PuppetProbe != "" && (config.PuppetSSLDir == "" || config.PuppetUpstream != ""):
		return c, errors.New("--puppet-probe is for a compiler that ends TLS itself; pass it with --puppet-ssldir, and without --puppet-upstream")
	case config.PuppetLinkCert != "" && (config.PuppetUpstream != "" || config.Listen == ListenOff):
		return c, errors.New("--puppet-link-cert is for a web server that passes the CA's paths to --listen; give that an address, and leave out --puppet-upstream")
	}
	if config.PuppetLinkCert != "" {
		if c.webServer, err = readWebServer(config.PuppetLinkCert); err != nil {
			return c, err
		}
	}
	c.gate = front.NewGate()
	c.probe.Own, c.probe.Named = own, config.PuppetProbe != ""
	if c.probe.Address, err = puppetmirror.ParseProbe(cmp.Or(config.PuppetProbe, puppetmirror.DefaultProbe)); err != nil {
		return c, err
	}
	if config.PuppetUpstream != "" {
		if c.upstream, err = front.ParseUpstream(config.PuppetUpstream); err != nil {
			return c, err
		}
		c.probe.Address, c.probe.Fronted = front.Address(c.upstream), true
		if c.upstream.Scheme == "https" {
			if c.probe.Frontend, err = front.OpenIdentity(config.Dir); err != nil {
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

// saltMaster is the Salt master beside a frontend.
type saltMaster struct {
	settings *saltconfig.Master
	mirrored *saltmirror.Master
	files    *signing.Files
}

// findSaltMaster returns nil if there is none.
func findSaltMaster(ctx context.Context, config Config) (*saltMaster, error) {
	settings, err := saltSettings(config)
	if settings == nil {
		return nil, err
	}
	if hash := config.SaltSigningHash; hash != crypto.SHA1 && hash != crypto.SHA224 {
		return nil, fmt.Errorf("minions verify SHA-1 and SHA-224, not %v", hash)
	}
	if err := idlist.Scope(config.SaltKeys).Check(); err != nil {
		return nil, err
	}
	if settings.Refusals != nil {
		return nil, settings.Refusals
	}
	if settings.ID == "" {
		if settings.ID, err = settings.DeriveID(ctx); err != nil {
			return nil, err
		}
	}
	if config.SaltConfig != "" {
		if err := saltmirror.MakeDirs(settings); err != nil {
			return nil, fmt.Errorf("%s: %w", config.SaltConfig, err)
		}
	}
	master := &saltMaster{settings: settings}
	if master.mirrored, err = saltmirror.FindMaster(settings); err != nil {
		return nil, err
	}
	master.files = &signing.Files{
		Pair: settings.Pair, SigningPair: settings.SigningPair, Signatures: settings.Signatures(),
		KeySize: settings.KeySize, Owner: master.mirrored.Owner(),
	}
	return master, nil
}

// saltSettings reads the master's configuration, and puts what the frontend was told in its place.
func saltSettings(config Config) (settings *saltconfig.Master, err error) {
	switch details := config.SaltCacheDir + config.SaltMasterID + config.SaltSockDir; {
	case config.SaltConfig != "" && (config.SaltPKIDir != "" || config.SaltCacheDir != ""):
		err = errors.New("--salt-config names the master's directories; leave out --salt-pki-dir and --salt-cache-dir")
	case config.SaltConfig != "":
		settings, err = saltconfig.ReadMaster(config.SaltConfig)
	case config.SaltPKIDir != "":
		settings, err = saltconfig.MasterAt(config.SaltPKIDir, config.SaltCacheDir)
	case details != "" || len(config.SaltKeys) > 0:
		err = errors.New("a Salt master's cache directory, socket directory, id or scope is of no use without its keys; pass --salt-pki-dir too")
	}
	if settings == nil {
		return nil, err
	}
	settings.ID = cmp.Or(config.SaltMasterID, settings.ID)
	if config.SaltSockDir != "" {
		settings.Bus = saltconfig.BusIn(config.SaltSockDir)
	}
	return settings, nil
}
