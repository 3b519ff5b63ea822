package proxy

import (
	"cmp"
	"crypto"
	"log/slog"
	"time"
)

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
	// Listen is the address of the Puppet CA API, by default ":8140".
	Listen string
	// OCSPListen, if set, is an address at which OCSP is also answered over plain HTTP.
	OCSPListen string
	// MetricsListen, if set, is an address for /metrics, /healthz and /readyz, over plain HTTP.
	MetricsListen string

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
	// SaltSigningHash is what the minions verify that master's signature with:
	// SHA-1 by default, or SHA-224.
	SaltSigningHash crypto.Hash

	// Logger defaults to [slog.Default].
	Logger *slog.Logger
	// OnReady, if set, is called once with the listener's address, when the
	// replica is in place and every mirror has tried its first round.
	OnReady func(address string)

	// now and renewEvery decide when certificates are renewed.
	now        func() time.Time
	renewEvery time.Duration
}

func (c Config) withDefaults() Config {
	c.Listen = cmp.Or(c.Listen, ":8140")
	c.Logger = cmp.Or(c.Logger, slog.Default())
	c.SaltSigningHash = cmp.Or(c.SaltSigningHash, crypto.SHA1)
	c.renewEvery = cmp.Or(c.renewEvery, time.Hour)
	if c.now == nil {
		c.now = time.Now
	}
	return c
}
