package state

import (
	"bytes"
	"crypto/x509"
	"slices"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
)

// checkInvariants checks what every use case is meant to keep true.
func (v *View) checkInvariants(crls *pb.CRLSet, now time.Time) error {
	for key, value := range v.r.Scan(hostPrefix, "") {
		if err := v.checkHost(decode[pb.Host](v, key, value), now); err != nil {
			return err
		}
	}
	for key, value := range v.r.Scan(minionPrefix, "") {
		minion := decode[pb.Minion](v, key, value)
		accepted := slices.DeleteFunc(minion.GetKeys(), func(k *pb.SaltKey) bool { return k.GetState() != pb.State_STATE_ACCEPTED })
		if len(accepted) > 1 {
			return faultf(0, "the minion %q has %d accepted keys", minion.GetId(), len(accepted))
		}
	}
	trust, err := newTrust(v.Chain(), crls, nil)
	if err != nil {
		return faultf(0, "the CA chain cannot be served: %v", err)
	}
	for _, cert := range trust.Chain.Certificates() {
		id := ca.IssuerID(cert)
		if err := v.checkCRL(trust.Chain, cert, trust.Lists[id], slices.Contains(trust.issuerIDs(), id), now); err != nil {
			return err
		}
	}
	return nil
}

// checkHost sees that the certificate that is served for a name can be revoked by that name.
func (v *View) checkHost(host *pb.Host, now time.Time) error {
	if host.GetCertificate() == nil {
		return nil
	}
	cert, err := x509.ParseCertificate(host.GetCertificate())
	if err != nil {
		return faultf(0, "the certificate of %q cannot be decoded", host.GetName())
	}
	issued := v.IssuedTo(pb.Role_ROLE_AGENT, host.GetName())
	i := slices.IndexFunc(issued, func(i *pb.Issuance) bool { return bytes.Equal(i.GetSerial(), cert.SerialNumber.Bytes()) })
	switch {
	case i < 0:
		return faultf(0, "the certificate of %q is not on record, so it cannot be revoked", host.GetName())
	case host.GetRevoked() && IsLive(issued[i], now):
		return faultf(0, "%q is listed as revoked, but its certificate is not", host.GetName())
	case !host.GetRevoked() && issued[i].GetRevocation() != nil:
		return faultf(0, "%q is listed as signed, but its certificate is revoked", host.GetName())
	}
	return nil
}

func (v *View) checkCRL(chain *ca.Chain, cert *x509.Certificate, held *List, ours bool, now time.Time) error {
	id, name := ca.IssuerID(cert), cert.Subject.CommonName
	list, err := ca.ParseCRL(held.Raw)
	if err != nil || !cert.Equal(chain.IssuerOfCRL(list)) {
		return faultf(0, "the CRL of %q does not carry its signature", name)
	}
	// A list is signed just after a revocation, so for a moment it may lawfully lag.
	if !ours || held.Revision < v.LastRevocation(id) {
		return nil
	}
	listed := make(map[string]bool, len(list.RevokedCertificateEntries))
	for _, entry := range list.RevokedCertificateEntries {
		listed[string(entry.SerialNumber.Bytes())] = true
	}
	for r := range v.Revocations(id) {
		expired := !r.NotAfter.IsZero() && now.After(r.NotAfter)
		if serial := r.Serial.Bytes(); !expired && !listed[string(serial)] {
			return faultf(0, "the CRL of %q lacks the revoked serial %X", name, serial)
		}
	}
	return nil
}
