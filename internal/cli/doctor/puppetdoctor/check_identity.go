package puppetdoctor

import (
	"context"
	"crypto"
	"crypto/x509"
	"fmt"
	"net/http"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/cli/doctor"
)

func (e *exam) checkIdentity(ctx context.Context) *doctor.Finding {
	h := e.host
	if h.name == "" {
		if e.SSLDir == "" {
			return nil
		}
		return fault("enrolment", e.SSLDir+" holds no key or certificate, so this host has never enrolled", "On the host: "+enrol)
	}
	var unanswered *doctor.Finding
	r := e.askCA(ctx, "certificate/")
	atCA := pool(parsed(r, ca.ParseCertificates)).first()
	if atCA == nil && e.authority.usable && r.status != http.StatusNotFound {
		unanswered = unknown("host-certificate", fmt.Sprintf("the CA at %s does not say which certificate it has for %s: %s", e.authority.address, h.name, r),
			"On the CA: fleetpki status (Puppet Server: see that auth.conf allows everyone "+caPrefix+"certificate/)")
	}
	cert := h.leaf()
	if cert == nil && unanswered != nil {
		return unanswered
	}
	if cert == nil {
		if cert = atCA; cert == nil {
			return e.checkRequest(ctx)
		}
	}
	mismatch := says("The certificate for '%s' does not match its private key", cert.Subject)
	path := pathOf(cert, e.now, e.bundle, h.chain, e.authority.bundle, e.server.chain)
	switch {
	case e.SSLDir != "" && h.key == nil && h.leaf() != nil:
		return fault("host-key", h.keyFile()+" is gone"+says("The private key is missing from '%s'", h.keyFile()), enrolAfresh(h.name)...)
	case e.SSLDir != "" && h.leaf() == nil && !e.holdsKey(cert.PublicKey):
		return fault("host-key", "the CA has a certificate of "+h.name+" for another key, as happens when a host is rebuilt"+mismatch, enrolAfresh(h.name)...)
	case e.SSLDir != "" && !e.holdsKey(cert.PublicKey):
		return fault("host-key", h.certFile()+" is for another key than "+h.keyFile()+mismatch, enrolAfresh(h.name)...)
	case e.authority.bundle != nil && !e.bundle.anchors(path):
		return fault("host-issuer", fmt.Sprintf("the certificate of %s is from %s, which is not, or no longer, a CA of this fleet", h.name, cert.Issuer)+
			says("The issuer '%s' of certificate '%s' cannot be found locally", cert.Issuer, cert.Subject), enrolAfresh(h.name)...)
	case e.issuerRetired(cert):
		return fault("host-issuer", fmt.Sprintf("the certificate of %s is from %s, which the CA has retired", h.name, cert.Issuer)+
			says(alertUnknown)+fmt.Sprintf(`, or with a new CRL, "The CRL issued by '%s' is missing"`, cert.Issuer),
			append([]string{h.replaceBundle()}, enrolAfresh(h.name)...)...)
	case revokedIn(path, e.authority.crls, h.crls) != nil:
		return fault("host-revoked", "the certificate of "+h.name+" is revoked"+says(alertUnknown)+
			fmt.Sprintf(`, or with a new CRL, "Certificate '%s' is revoked"`, cert.Subject), append([]string{"If the host should be let back in:"}, enrolAfresh(h.name)...)...)
	case e.expired(cert):
		return fault("host-expiry", fmt.Sprintf("the certificate of %s expired on %s", h.name, date(cert.NotAfter))+
			says("The certificate '%s' has expired, verify time is synchronized", cert.Subject), enrolAfresh(h.name)...)
	case atCA != nil && !ca.SameKey(atCA.PublicKey, cert.PublicKey):
		return fault("host-key", "the CA's certificate of "+h.name+" is for another key than this host's, so two hosts may share the name"+mismatch+" once it fetches that one",
			append([]string{"If this is the host that should have the name:"}, enrolAfresh(h.name)...)...)
	case e.SSLDir != "" && h.leaf() == nil:
		return fault("enrolment", "the CA has signed the request of "+h.name+", and the host has yet to fetch the certificate", "On the host: "+enrol)
	case unanswered != nil:
		return unanswered
	default:
		return sound("host-certificate", "that of %s lasts until %s", h.name, date(cert.NotAfter))
	}
}

// issuerRetired reports whether the CA has dropped the issuer of cert, and its CRL, while this host still trusts it.
func (e *exam) issuerRetired(cert *x509.Certificate) bool {
	issuer := e.bundle.issuerOf(cert, e.now)
	return issuer != nil && e.authority.crls != nil && !e.authority.bundle.holdsKeyOf(issuer) && e.authority.crls.of(issuer) == nil
}

func (e *exam) holdsKey(key crypto.PublicKey) bool {
	return e.host.key != nil && ca.SameKey(e.host.key.Public(), key)
}

// askCA asks about this host. The reply is empty if there is no CA whose word counts.
func (e *exam) askCA(ctx context.Context, endpoint string) reply {
	if !e.authority.usable {
		return reply{}
	}
	return e.authority.get(ctx, caPrefix+endpoint+e.host.name, maxPEMSize, nil)
}

// checkRequest finds out why a host has no certificate.
func (e *exam) checkRequest(ctx context.Context) *doctor.Finding {
	if !e.authority.usable {
		return nil // The CA's own fault has been reported.
	}
	name, r := e.host.name, e.askCA(ctx, "certificate_request/")
	if r.status == http.StatusNotFound {
		return fault("enrolment", "the CA has neither a certificate nor a request of "+name,
			"Check the name: puppet config print certname", "On the host: "+enrol)
	}
	request, signed, err := ca.ParseWaitingRequest(name, r.body, e.host.request())
	if r.status != http.StatusOK || err != nil {
		return fault("enrolment", fmt.Sprintf("%s has no certificate, and the CA shows no sound request of it: %s", name, r),
			"On the CA: fleetpki show "+name+" (Puppet Server: puppetserver ca list)")
	}
	if e.SSLDir != "" && !e.holdsKey(request.PublicKey) {
		return fault("host-key", "the request of "+name+" that waits at the CA is for another key than this host's; do not sign it", enrolAfresh(name)...)
	}
	// A fingerprint vouches for a request only if this host is known to have signed it.
	fingerprint := `"FINGERPRINT that puppet agent --fingerprint shows on the host"`
	if e.SSLDir != "" && signed {
		fingerprint = ca.Fingerprint(request.DER)
	}
	return fault("enrolment", "the request of "+name+" waits to be signed"+says("Certificate for %s has not been signed yet", name),
		"On the CA: fleetpki sign "+name+" --fingerprint "+fingerprint,
		"(Puppet Server: puppetserver ca sign --certname "+name+")", "On the host: "+enrol)
}
