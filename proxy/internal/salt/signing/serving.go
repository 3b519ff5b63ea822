package signing

import (
	"errors"
	"os"
	"slices"

	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/keystore"
	"github.com/fleetpki/fleetpki/proxy/internal/salt/bus"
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
	s.problems.SetAmong(servingChecks, found, err)
	verdict := &pb.SaltMasterStatus{Signing: signing}
	if key, err := readKey(s.opts.Files.SigningPair + ".pub"); err == nil {
		verdict.SigningKey = keystore.Fingerprint(key.Text)
	}
	if !proto.Equal(s.verdict.Swap(verdict), verdict) {
		s.opts.OnChange()
	}
}

// judge returns a nil verdict for what cannot be known. A master signs only its replies to accepted
// minions, so it cannot be asked. But it reads its config and the signature only as it starts.
func (s *Signer) judge(master bus.State, signs bool) (signing *bool, found finding.Check, err error) {
	settings, own := master.Settings, s.opts.Files
	switch {
	case settings.File == "":
		return nil, found, nil // The watcher says so.
	case !signs && settings.SendsSignature && !slices.ContainsFunc(own.Signatures, durable.Exists):
		return new(false), unsignedCheck, errkind.WithFix(
			"have an admin run `"+s.command("sign")+"`",
			"the Salt master does not start without a signature file, and its key is not signed")
	case !signs && settings.Signs:
		return nil, found, nil // It signs, but with a key that is not the authority's concern.
	case !signs:
		return new(false), found, nil
	case !settings.Signs:
		return new(false), unsentCheck, errors.New("the Salt master's key is signed, but the master does not send that signature")
	case !settings.SendsSignature:
		return new(false), unsentCheck, errors.New("the Salt master signs with a master_sign.pem of its own, and makes a new one, which locks its minions out, if that file is gone")
	case !master.Alive || !own.signed(s.opts.Hash):
		return new(false), found, nil // Another finding says why.
	case master.Started.IsZero():
		return nil, unseenCheck, errkind.WithFix("remove ipc_mode from its config, and restart it and the frontend",
			"nobody knows when the Salt master started, and so whether it has read the signature of its key")
	}
	if info, err := os.Stat(own.Signatures[0]); err == nil && info.ModTime().After(master.Started) {
		return new(false), restartCheck, errors.New("the signature of the Salt master's key was written after the master started, so it does not send that one")
	}
	if settings.SigningSince.After(master.Started) {
		return nil, unseenCheck, errors.New("the file that has the Salt master sign was changed after the master started, so it may not be signing")
	}
	return new(true), found, nil
}

// command is what an admin runs for this master.
func (s *Signer) command(verb string) string {
	return display.Shell("fleetpki", "master", verb, s.opts.Name)
}
