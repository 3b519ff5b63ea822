package authority

import (
	"cmp"
	"time"

	"github.com/fleetpki/fleetpki/internal/authority/admission"
	"github.com/fleetpki/fleetpki/internal/authority/signer"
)

const (
	// DefaultAutosignTimeout is how long a policy program may run.
	DefaultAutosignTimeout = 8 * time.Second
	// DefaultRequestRate is per address and minute. It is enough for a site behind one NAT.
	DefaultRequestRate = 1200
)

// settings are the options in force that a reload can change. It replaces them whole.
type settings struct {
	*admission.Config
	signing signer.Settings
}

func (a *Authority) settings() *settings { return a.inForce.Load() }

// signerSettings has the CRLs' lifetime on which the authorities of a database agree.
func (a *Authority) signerSettings() signer.Settings {
	agreed := a.settings().signing
	agreed.CRLTTL = a.cluster.AgreedCRLTTL()
	return agreed
}

// PrepareReload checks opts, and returns what puts them in force.
// Those that only a start reads, such as Dir and Names, have no effect.
func (a *Authority) PrepareReload(opts Options) (apply func(), err error) {
	if opts, err = opts.normalized(); err != nil {
		return nil, err
	}
	var old *admission.Config
	if a.settings() != nil {
		old = a.settings().Config
	}
	config, err := admission.NewConfig(admission.Settings{
		OwnNames: a.names, PuppetAdmins: opts.PuppetAdmins,
		AllowAltNames: opts.AllowAltNames, AllowAuthorizationExtensions: opts.AllowAuthorizationExtensions,
		CertTTL: opts.CertTTL, RenewalTTL: opts.RenewalTTL, RenewalGrace: cmp.Or(opts.RenewalGrace, DefaultRenewalGrace), NoRenewal: opts.NoRenewal,
		Autosign: opts.Autosign, SaltAutosign: opts.SaltAutosign, SaltAutoreject: opts.SaltAutoreject,
		AutosignTimeout: opts.AutosignTimeout, RequestRate: opts.RequestRate,
	}, old)
	if err != nil {
		return nil, err
	}
	return func() {
		a.inForce.Store(&settings{config, signer.Settings{OCSPURL: opts.OCSPURL, CRLURL: opts.CRLURL, CRLTTL: opts.CRLTTL}})
		a.reloaded.Broadcast()
		if isShort(opts.CRLTTL) {
			a.log.Warn("with this --crl-ttl, a Puppet agent stops once its copy of the CRL has ended, and the whole fleet if the authority is down for long",
				"fix", "run `fleetpki renew puppet` from a timer on every host; `fleetpki status` names those that do not")
		}
		for _, warning := range config.Warnings() {
			a.log.Warn("check the autosign policy", "cause", warning.GetCause(), "fix", warning.GetFix())
		}
	}, nil
}
