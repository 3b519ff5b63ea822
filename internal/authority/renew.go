package authority

import (
	"context"
	"crypto/x509"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/admission"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/statement"
	"github.com/fleetpki/fleetpki/internal/state"
)

// DefaultRenewalGrace is for how long after its certificate has ended a host can still renew by its key.
const DefaultRenewalGrace = 30 * 24 * time.Hour

// RenewHost issues an agent's certificate again, with the same key and
// extensions. The old one stays valid. The transport has seen the agent use it.
func (a *Authority) RenewHost(ctx context.Context, c Caller, der []byte) (*x509.Certificate, error) {
	if a.settings().NoRenewal {
		return nil, errkind.NotFound.Errorf("renewal is off on this authority")
	}
	shown, err := x509.ParseCertificate(der)
	if err != nil {
		return nil, errkind.Invalid.Errorf("the certificate to renew cannot be decoded")
	}
	// Unauthenticated would read as a fault of the frontend that forwards this.
	peer, err := a.db.Recognize(ctx, shown)
	if errkind.Of(err) == errkind.Unauthenticated {
		return nil, errkind.Conflict.Wrap(err)
	}
	if err != nil {
		return nil, err
	}
	a.presence.Note(peer)
	c.Peer, c.Grant = peer, peer.Issuance.GetGrant()
	decision, err := a.gate.Certify(ctx, c, admission.Renewing(shown), admission.Renewal{Peer: peer})
	return decision.Certificate, a.commit.NoteConflict(ctx, c, pb.Kind_KIND_PUPPET, shown.Subject.CommonName, err)
}

// CheckIn takes a statement that a host's key has signed. It records what the host holds, and returns the
// certificate that the host is to have. Refusals are Conflicts, which a frontend passes on as they are.
func (a *Authority) CheckIn(ctx context.Context, c Caller, r *pb.CheckInRequest) (*pb.CheckInResponse, error) {
	said, err := statement.ReadCheckIn(r)
	if err != nil {
		return nil, err
	}
	// Anyone may call, so only a statement that holds takes the write lock.
	cert, awaitsUse, err := a.verifyCheckIn(ctx, r, said)
	if err != nil {
		return nil, err
	}
	newKey, err := statement.NewKey(said)
	if err != nil {
		return nil, err
	}
	name, reply := said.GetName(), &pb.CheckInResponse{Certificate: cert.Raw}
	c.Grant = &pb.Grant{Role: pb.Role_ROLE_AGENT, Name: name}
	if awaitsUse && said.GetHolding() != nil {
		if err := a.signer.ChangeAndRefresh(ctx, c, func(tx *state.Tx) error { return admission.FinishRekey(tx, name, said.GetKeyIdentity()) }); err != nil {
			return nil, a.commit.NoteConflict(ctx, c, pb.Kind_KIND_PUPPET, name, err)
		}
		awaitsUse, reply.Rekeyed = false, true
	}
	if err := a.presence.CheckIn(ctx, c.Frontend, said); err != nil {
		return nil, err
	}
	if !awaitsUse {
		decision, err := a.gate.Certify(ctx, c, admission.Renewing(cert), admission.CheckIn{Within: said.GetWithin().AsDuration(), NewKey: newKey})
		switch err = a.commit.NoteConflict(ctx, c, pb.Kind_KIND_PUPPET, name, err); errkind.Of(err) {
		case errkind.Conflict, errkind.Invalid, errkind.Exhausted:
			reply.Refusal = err.Error() // The host can still refresh its CRLs.
		default:
			if err != nil {
				return nil, err
			}
			reply.Certificate, reply.Limit = decision.Certificate.Raw, decision.Limit
		}
	}
	trust, err := a.db.CurrentTrust(ctx)
	if err != nil {
		return nil, err
	}
	reply.Current = statement.Holding(trust.Chain.Certificates(), func(id string) *x509.RevocationList { return trust.Lists[id].RevocationList })
	return reply, nil
}

// verifyCheckIn returns the certificate of the key that has signed: the host's own, or one that a rekey has left waiting.
func (a *Authority) verifyCheckIn(ctx context.Context, r *pb.CheckInRequest, said *pb.CheckIn) (cert *x509.Certificate, awaitsUse bool, err error) {
	name := said.GetName()
	var host *pb.Host
	var lost bool
	if err := a.db.View(ctx, func(v *state.View) error {
		host, lost = v.Host(name), len(v.LostCertificates(pb.Role_ROLE_AGENT, name)) > 0
		if awaitsUse = state.HostIdentity(host) != said.GetKeyIdentity(); awaitsUse {
			cert = admission.AwaitingUse(v, name, said.GetKeyIdentity())
		} else {
			cert, _ = x509.ParseCertificate(host.GetCertificate())
		}
		return nil
	}); err != nil {
		return nil, false, err
	}
	refusal := errkind.Conflict.Errorf
	switch now := a.now(); {
	case lost && (cert == nil || host.GetRevoked()):
		err = refusal("a restore has lost a certificate of %s, as that of a rekey; have an admin run `fleetpki settle`, which lists it and says how to put it on record", name)
	case host.GetRevoked():
		err = refusal("the certificate of %s is revoked; to let it enrol again, run `fleetpki clean --kind puppet %[1]s`", name)
	case state.HostState(host) != pb.State_STATE_SIGNED:
		err = refusal("%s is not on record as a signed host; enrol it with `fleetpki bootstrap puppet`", name)
	case cert == nil:
		err = refusal("%s is certified for another key; if this is that host, run `fleetpki revoke --reason key-compromise %[1]s`, since somebody else may hold its name, and then clean it and enrol it again with a new key", name)
	case !statement.CheckIn(r).Verify(cert.PublicKey, r.GetSignature()):
		err = refusal("the statement is not signed by the key of %s; run `fleetpki renew puppet` on that host", name)
	case now.Sub(said.GetTime().AsTime()).Abs() > ca.Backdate:
		err = refusal("the host's clock is more than a day away from the authority's, which shows %s; set the one that is wrong", now.UTC().Format(time.RFC3339))
	}
	return cert, awaitsUse, err
}

// renewalGrace is for how long a host whose certificate has ended can still come back.
func (a *Authority) renewalGrace() time.Duration {
	if a.settings().NoRenewal {
		return 0
	}
	return a.settings().RenewalGrace
}
