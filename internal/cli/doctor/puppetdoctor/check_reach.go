package puppetdoctor

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/cli/doctor"
)

const (
	// pluginsPath is cheap, and every agent has to be allowed to ask for it.
	pluginsPath = "/puppet/v3/file_metadata/plugins?environment=production"
	// maxSkew is less than the two minutes that stop an agent of a CA that does not backdate.
	maxSkew = time.Minute
)

func (e *exam) checkReached(s *server) *doctor.Finding {
	_, notTLS := errors.AsType[tls.RecordHeaderError](s.err)
	switch {
	case notTLS:
		return notPuppet(s, "does not speak TLS"+says("wrong version number"))
	// crypto/tls has no type for this error.
	case s.err != nil && s.leaf() != nil && strings.HasPrefix(s.err.Error(), "tls: invalid signature by the server certificate"):
		return fault("server-key", s.address+" has a private key that does not match its certificate"+says("SSL_connect returned=1 errno=0 state=error: bad signature"),
			append([]string{"On the server, put the matching pair back, then: " + reload, "If that key is lost:"}, reissue(s.leaf())...)...)
	case isAlert(s.err) && s.leaf() != nil:
		return sound("connection", "%s answers, though only to clients with a certificate", s.address)
	case s.err != nil:
		return fault("connection", fmt.Sprintf("cannot reach %s: %s", s.address, s.bundleReply)+says("Request to https://%s/... failed", s.address),
			"Check the name and port: puppet config print server serverport ca_server ca_port",
			"Check the firewall, and on the server: systemctl status puppetserver")
	// A server with a certificate of Puppet's may be a broken compiler, so it gets the other checks first.
	case !s.isPuppet && !e.bundle.anchors(e.serverPath(s)) && !strings.HasPrefix(s.leaf().Issuer.CommonName, "Puppet"):
		return notPuppet(s, "answers none of Puppet's paths")
	default:
		return sound("connection", "%s answers as %s", s.address, s.leaf().Subject)
	}
}

func notPuppet(s *server, why string) *doctor.Finding {
	return fault("not-puppet", s.address+" is no Puppet server: it "+why,
		"Name the host and port that agents dial, usually 8140: puppet config print server serverport")
}

const fixClock = "On whichever host is wrong: timedatectl set-ntp true (Windows: w32tm /resync)"

// checkClock compares with each server that tells the time. It is unknown if none does.
func (e *exam) checkClock(ctx context.Context) (finding *doctor.Finding) {
	for _, s := range e.servers() {
		r := s.bundleReply
		if identity := e.host.identity(); s.usable && s.err != nil && identity != nil {
			r = s.get(ctx, pluginsPath, maxPEMSize, identity) // It answers only clients with a certificate.
		}
		switch {
		case !s.usable:
		case !r.dated:
			finding = cmp.Or(finding, unknown("clock", s.address+" has not told the time, so this host's clock was compared with none",
				"Pass a CA that does: --ca-server CA_HOST:PORT", "Or have the server, or the proxy before it, send a Date header."))
		case r.ahead > maxSkew:
			return fault("clock", fmt.Sprintf("this host's clock is %s behind that of %s", r.ahead.Round(time.Second), s.address)+
				says("is not yet valid, verify time is synchronized")+" of anything signed in that time", fixClock)
		case r.ahead < -maxSkew:
			return fault("clock", fmt.Sprintf("this host's clock is %s ahead of that of %s", -r.ahead.Round(time.Second), s.address)+
				says("has expired, verify time is synchronized")+" of anything that ends in that time", fixClock)
		default:
			finding = sound("clock", "this host and %s agree on the time", s.address)
		}
	}
	if future := e.checkFutureDates(); future != nil {
		return future
	}
	return finding
}

func (e *exam) checkFutureDates() *doctor.Finding {
	future := func(what string, from time.Time, message string) *doctor.Finding {
		return fault("clock", fmt.Sprintf("%s is valid only from %s, so this host's clock is behind, or the CA's was ahead", what, date(from))+message,
			fixClock, "If it was the CA, wait until then, or have that signed again.")
	}
	for _, path := range e.trustedPaths() {
		for _, cert := range path {
			if e.now.Before(cert.NotBefore) {
				message := says("The certificate '%s' is not yet valid, verify time is synchronized", cert.Subject)
				if cert != e.host.leaf() && !cert.IsCA {
					message = saysVerifyFailed("certificate is not yet valid", cert)
				}
				return future("the certificate of "+cert.Subject.String(), cert.NotBefore, message)
			}
		}
		for _, issuer := range e.crlIssuers(path) {
			if crl := e.agentCRLs().of(issuer); crl != nil && e.now.Before(crl.ThisUpdate) {
				return future("the CRL of "+issuer.Subject.String(), crl.ThisUpdate,
					says("The CRL issued by '%s' is not yet valid, verify time is synchronized", issuer.Subject))
			}
		}
	}
	return nil
}

func (e *exam) checkCAAnswers() *doctor.Finding {
	s, enrolled := e.caServer, e.host.bundle != nil && e.host.leaf() != nil
	switch {
	case !s.usable || s.bundle != nil:
		return nil
	case s.bundleReply.status >= http.StatusInternalServerError:
		return fault("ca-server", fmt.Sprintf("the CA at %s is not working: %s", s.address, s.bundleReply), "On the CA: fleetpki status (Puppet Server: systemctl status puppetserver)")
	case e.CAServer == "" && e.host.problem != nil:
		return nil // Whether this host needs a CA here is unknown until its ssldir can be read.
	case e.CAServer == "" && enrolled:
		return sound("ca-server", "%s is a compiler without a CA; pass --ca-server to learn of recent revocations too", s.address)
	case !s.isPuppet && s.err == nil:
		return notPuppet(s, "answers none of Puppet's paths")
	}
	cause := fmt.Sprintf("%s serves no CA (%s), so no agent can enrol there", s.address, s.bundleReply)
	if e.SSLDir != "" && !enrolled {
		cause += ", and " + e.SSLDir + " is not the ssldir of an enrolled host"
	}
	return fault("ca-server", cause+says("CA certificate is missing from the server"),
		"On the agent: puppet config set ca_server CA_HOST --section main (and ca_port, if that is not 8140)",
		"If agents have that setting, pass it here too: --ca-server CA_HOST:PORT")
}

// checkAccess sends a request, because under TLS 1.3 a refused client sees a sound handshake.
func (e *exam) checkAccess(ctx context.Context) *doctor.Finding {
	s, identity := e.server, e.host.identity()
	r := s.get(ctx, pluginsPath, maxPEMSize, identity)
	switch {
	case r.status >= http.StatusBadGateway:
		return fault("compiler", fmt.Sprintf("the compiler behind %s is not answering: %s", s.address, r), "On the server: systemctl status puppetserver")
	case r.err == nil && !r.puppet && !s.isPuppet:
		return notPuppet(s, "has a certificate of the fleet's CA, but answers none of Puppet's paths")
	case identity == nil:
		return nil
	case r.err != nil && r.chain != nil, r.status == http.StatusBadRequest && !r.puppet:
		cause := fmt.Sprintf("%s refuses the certificate of %s (%s): its crl.pem has expired, lacks the CRL of %s or is another CA's, or its ca.pem lacks that CA",
			s.address, e.host.name, r, e.host.leaf().Issuer)
		steps := []string{mirrorCRLs, "To tell which, on the compiler: fleetpki doctor puppet --server " + display.Shell(s.address) + ` --ssldir "$(puppet config print ssldir)"`}
		if e.authority.crls == nil {
			cause += ", or this host is revoked"
			steps = append(steps, "To learn whether this host is revoked, pass --ca-server CA_HOST:PORT")
		}
		return fault("access", cause+says(alertUnknown), steps...)
	case r.err != nil:
		return fault("connection", fmt.Sprintf("%s stopped answering: %s", s.address, r), "On the server: systemctl status puppetserver")
	case r.status == http.StatusForbidden, r.status == http.StatusUnauthorized:
		return fault("access", fmt.Sprintf("%s does not take %s for an agent: %s", s.address, e.host.name, r)+says("Forbidden request"),
			"Behind a frontend or web server, set allow-header-cert-info: true in the compiler's auth.conf; without one, false. Then: "+reload,
			"On the CA, see that the host is not revoked: fleetpki show "+e.host.name)
	// Puppet itself answers 404 only after it has let the client in.
	case r.status == http.StatusOK, r.status == http.StatusNotFound && r.puppet:
		return sound("access", "%s accepts the certificate of %s", s.address, e.host.name)
	case r.status == http.StatusNotFound && s.bundle != nil:
		return nil // It is a CA alone, with no compiler to have access to.
	default:
		return unknown("access", fmt.Sprintf("the answer of %s does not show whether it accepts the certificate of %s: %s", s.address, e.host.name, r),
			"On the server, look for this request in the log of Puppet Server, and of any proxy before it: "+pluginsPath)
	}
}
