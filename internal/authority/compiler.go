package authority

import (
	"bytes"
	"context"
	"crypto"
	"crypto/x509"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
)

// CertifyCompiler returns a host certificate under a frontend's own name, for
// the compiler beside it. The frontend's token is what authorizes that name.
func (a *Authority) CertifyCompiler(ctx context.Context, c Caller, csr []byte) (*x509.Certificate, error) {
	if err := c.Require(pb.Role_ROLE_FRONTEND); err != nil {
		return nil, err
	}
	request, err := ca.ParseKeyRequest(csr)
	if err != nil {
		return nil, errkind.Invalid.Wrap(err)
	}
	cert, err := a.certifyCompiler(ctx, c, request.PublicKey)
	if errkind.Of(err) == errkind.Conflict {
		return nil, a.commit.Refuse(ctx, c, pb.Kind_KIND_PUPPET, c.Grant.GetName(), err)
	}
	return cert, err
}

func (a *Authority) certifyCompiler(ctx context.Context, c Caller, key crypto.PublicKey) (*x509.Certificate, error) {
	name := c.Grant.GetName()
	var host *pb.Host
	var handedOn *pb.Issuance
	if err := a.db.View(ctx, func(v *state.View) error {
		host, handedOn = v.Host(name), handedOnCompiler(v, name)
		return nil
	}); err != nil {
		return nil, err
	}
	current, err := compilerCertificate(host, key)
	if err != nil || current != nil && !ca.RenewalDue(current, a.Trust().Issuers[0], a.now()) {
		return current, err
	}
	subject := ca.Subject{Name: name, PublicKey: key}
	if current != nil {
		subject = ca.SubjectOf(current)
	} else if former, err := x509.ParseCertificate(handedOn.GetHandedOn()); err == nil && ca.SameKey(former.PublicKey, key) {
		subject = ca.SubjectOf(former)
	}
	subject.AltNames = ca.SortAltNames(slices.Concat(subject.AltNames.Plain(), a.Trust().ServerNames(c.Grant).Besides(name).Plain()))
	d, err := a.signer.SignHost(subject, a.settings().CertTTL)
	if err != nil {
		return nil, err
	}
	d.Issuance.ForFrontend = true
	if _, err := a.commit.Change(ctx, c, func(tx *state.Tx) error {
		latest := tx.Host(name)
		if latest.GetRevoked() || !bytes.Equal(latest.GetCertificate(), host.GetCertificate()) {
			return errkind.Unavailable.Errorf("the certificate of %s changed just now; try again", name)
		}
		if taken := handedOnCompiler(&tx.View, name); taken != nil {
			taken.HandedOn = nil
			tx.PutIssuance(taken)
		}
		if current != nil {
			return recordRenewal(tx, d, "for its compiler")
		}
		// Anyone can leave a request under a name; that must not lock the compiler out.
		if latest.GetRequest() != nil {
			tx.Log(state.HostEvent(pb.Action_ACTION_REJECTED, latest, "the name is a frontend's"))
		}
		d.RecordHost(tx, nil, pb.Action_ACTION_SIGNED, "for its compiler")
		return nil
	}); err != nil {
		return nil, err
	}
	return d.Cert, nil
}

// compilerCertificate returns the certificate that a name has for key, or nil if it has none at all.
func compilerCertificate(host *pb.Host, key crypto.PublicKey) (*x509.Certificate, error) {
	switch state.HostState(host) {
	case pb.State_STATE_REVOKED:
		return nil, errkind.Conflict.Errorf("the certificate of %s is revoked; to give the compiler a new key and certificate, run `fleetpki clean --kind puppet %[1]s`", host.GetName())
	case pb.State_STATE_SIGNED:
		cert, err := x509.ParseCertificate(host.GetCertificate())
		if err != nil || !ca.SameKey(cert.PublicKey, key) {
			return nil, errkind.Conflict.Errorf("%s is certified for another key than the one in the compiler's ssldir; put that key back, or run `fleetpki clean --kind puppet %[1]s`", host.GetName())
		}
		return cert, nil
	default:
		return nil, nil
	}
}

// handedOnCompiler returns the record of the certificate that a replaced frontend left to the next, or nil.
func handedOnCompiler(v *state.View, name string) *pb.Issuance {
	for _, issuance := range v.IssuedTo(pb.Role_ROLE_AGENT, name) {
		if issuance.GetHandedOn() != nil {
			return issuance
		}
	}
	return nil
}

// freeCompiler revokes the certificates of a frontend's compiler and frees its
// name, if a frontend obtained them. The next frontend then obtains new ones.
// A certificate that the compiler had by itself is left alone. served is the name's latest, ended or not.
func freeCompiler(tx *state.Tx, name string, served *pb.Issuance, reason int32) {
	if served.GetForFrontend() || slices.ContainsFunc(tx.LiveCertificates(pb.Role_ROLE_AGENT, name, tx.Earliest()), (*pb.Issuance).GetForFrontend) {
		tx.FreeHost(name, reason)
	}
}

// succeedFrontend clears what earlier frontends left under the name of one that joins.
func (a *Authority) succeedFrontend(tx *state.Tx, name string, replaces bool) {
	tx.RevokeLost(pb.Role_ROLE_FRONTEND, name, state.ReasonSuperseded)
	tx.ForgetHandOver(name)
	if tx.Master(name) != nil {
		tx.PutMaster(&pb.Master{Frontend: name})
	}
	host := tx.Host(name)
	var issuance *pb.Issuance
	if cert, err := x509.ParseCertificate(host.GetCertificate()); err == nil {
		issuance = a.issuanceOf(&tx.View, cert)
	}
	switch {
	case host.GetRevoked():
		// Revoking a frontend keeps its compiler's name taken, or autosign could give it to the thief.
		if issuance.GetForFrontend() && !a.isMember(&tx.View, pb.Role_ROLE_FRONTEND, name) {
			tx.FreeHost(name, state.ReasonSuperseded)
		}
	case replaces:
		if issuance.GetForFrontend() {
			issuance.HandedOn = host.GetCertificate()
			tx.PutIssuance(issuance)
		}
		freeCompiler(tx, name, issuance, state.ReasonSuperseded)
	}
}
