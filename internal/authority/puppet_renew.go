package authority

import (
	"context"
	"crypto/x509"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/signer"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
)

// retryWindow is how long a renewal that its agent never received is given out again.
const retryWindow = 24 * time.Hour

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
	c.Peer, c.Grant = peer, peer.Issuance.GetGrant()
	cert, err := a.renewHost(ctx, c)
	if errkind.Of(err) == errkind.Conflict {
		return nil, a.commit.Refuse(ctx, c, pb.Kind_KIND_PUPPET, shown.Subject.CommonName, err)
	}
	return cert, err
}

func (a *Authority) renewHost(ctx context.Context, c Caller) (*x509.Certificate, error) {
	shown := c.Peer.Certificate
	var current *x509.Certificate
	if err := a.db.View(ctx, func(v *state.View) (err error) {
		current, err = renewable(v, c.Peer)
		return err
	}); err != nil {
		return nil, err
	}
	if !current.Equal(shown) && a.clock.Earliest().Sub(current.NotBefore.Add(ca.Backdate)) < retryWindow && a.now().Before(current.NotAfter) {
		return current, nil
	}
	chosen := c.Peer.Issuance.GetChosenTtl()
	d, err := a.signer.SignHost(ca.SubjectOf(shown), a.lifetime(true, chosen.AsDuration()))
	if err != nil {
		return nil, err
	}
	d.Issuance.ForFrontend, d.Issuance.ChosenTtl = c.Peer.Issuance.GetForFrontend(), chosen
	renewed := d.Cert
	if _, err := a.commit.Change(ctx, c, func(tx *state.Tx) error {
		latest, err := renewable(&tx.View, c.Peer)
		if err != nil || !latest.Equal(current) {
			renewed = latest // A renewal that ran beside this one serves both.
			return err
		}
		return recordRenewal(tx, d, "")
	}); err != nil {
		return nil, err
	}
	return renewed, nil
}

func recordRenewal(tx *state.Tx, d signer.Unrecorded, detail string) error {
	grant := d.Issuance.GetGrant()
	if err := checkPace(tx, grant); err != nil {
		return err
	}
	d.RecordHost(tx, tx.Host(grant.GetName()).GetRequestDigest(), pb.Action_ACTION_RENEWED, detail)
	return nil
}

// renewable returns the current certificate of the peer's name, if the peer may
// renew it. A name that was cleaned must not renew itself back into existence.
func renewable(v *state.View, peer state.Peer) (*x509.Certificate, error) {
	name := peer.Certificate.Subject.CommonName
	host := v.Host(name)
	if grant := peer.Issuance.GetGrant(); grant.GetRole() != pb.Role_ROLE_AGENT || grant.GetName() != name || state.HostState(host) != pb.State_STATE_SIGNED {
		return nil, errkind.Conflict.Errorf("%q is not on record as a signed host, so it cannot be renewed; enrol it again", name)
	}
	if err := ca.CheckName(name); err != nil {
		return nil, errkind.Conflict.Errorf("this imported certificate cannot be renewed (%w); enrol the host under another certname", err)
	}
	current, err := x509.ParseCertificate(host.GetCertificate())
	if err != nil || !ca.SameKey(current.PublicKey, peer.Certificate.PublicKey) {
		return nil, errkind.Conflict.Errorf("%s has since been certified for another key, so this one cannot be renewed; enrol it again", name)
	}
	return current, nil
}
