package saltsign

import (
	"errors"
	"os"
	"slices"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/proxy/internal/saltwatch"
)

// A signature on disk helps no minion unless the running master sends it.
var (
	unsentCheck = finding.Check{
		Code: "salt-not-signing", Level: finding.Fault,
		Fix: "once its minions verify signatures, set master_sign_pubkey and master_use_pubkey_signature to True, and restart salt-master",
	}
	restartCheck  = finding.Check{Code: "salt-restart-due", Level: finding.Fault, Fix: "restart salt-master"}
	unseenCheck   = finding.Check{Code: "salt-signing", Level: finding.Unknown, Fix: "restart salt-master"}
	unsignedCheck = finding.Check{Code: "salt-signature-missing", Level: finding.Fault}

	servingChecks = []finding.Check{unsentCheck, restartCheck, unseenCheck, unsignedCheck}
)

// checkServing judges whether the master sends a signature. signs says that the authority signs its key.
func (s *Signer) checkServing(signs bool) {
	signing, found, err := s.judge(s.opts.Master.State(), signs)
	for _, check := range servingChecks {
		if check != found {
			s.problems.Set(check, nil)
		}
	}
	s.problems.Set(found, err)
	if old := s.signing.Swap(signing); (old == nil) != (signing == nil) || old != nil && *old != *signing {
		s.opts.OnChange()
	}
}

// judge returns a nil verdict for what cannot be known. A master signs only its replies to accepted
// minions, so it cannot be asked. But it reads its config and the signature only as it starts.
func (s *Signer) judge(master saltwatch.State, signs bool) (signing *bool, found finding.Check, err error) {
	settings, files := master.Settings, s.opts.Files
	switch {
	case settings.File == "":
		return nil, found, nil // The watcher says so.
	case !signs && settings.SendsSignature && !slices.ContainsFunc(files.Signatures, func(path string) bool { return !absent(path) }):
		return new(false), unsignedCheck, errkind.WithFix(
			"join again, on an empty --dir, with a token from `fleetpki token create --role frontend --name "+s.opts.Frontend+" --salt-master --replace`",
			"the Salt master does not start without a signature file, and this frontend may not have its key signed")
	case !signs && settings.Signs:
		return nil, found, nil // It signs, but with a key that is not the authority's concern.
	case !signs:
		return new(false), found, nil
	case !settings.Signs:
		return new(false), unsentCheck, errors.New("the Salt master's key is signed, but the master does not send that signature")
	case !settings.SendsSignature:
		return new(false), unsentCheck, errors.New("the Salt master signs with a master_sign.pem of its own, and makes a new one, which locks its minions out, if that file is gone")
	case !master.Alive || !files.signed(s.opts.Hash):
		return new(false), found, nil // Another finding says why.
	case master.Started.IsZero():
		return nil, unseenCheck, errkind.WithFix("remove ipc_mode from its config, and restart it and the frontend",
			"nobody knows when the Salt master started, and so whether it has read the signature of its key")
	}
	if info, err := os.Stat(files.Signatures[0]); err == nil && info.ModTime().After(master.Started) {
		return new(false), restartCheck, errors.New("the signature of the Salt master's key was written after the master started, so it does not send that one")
	}
	if settings.SigningSince.After(master.Started) {
		return nil, unseenCheck, errors.New("the file that has the Salt master sign was changed after the master started, so it may not be signing")
	}
	return new(true), found, nil
}
