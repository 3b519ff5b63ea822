package puppetdoctor

import (
	"cmp"
	"crypto/x509"
	"fmt"
	"slices"
	"time"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/cli/doctor"
)

const completeBundle = "On the CA, append the root to ca_crt.pem in its cadir, then: " + reload

func (e *exam) checkBundle() *doctor.Finding {
	where, fix := e.host.bundleFile(), []string{e.host.replaceBundle()}
	if e.host.bundle == nil {
		where, fix = "the bundle of "+e.caServer.address, []string{completeBundle}
	} else if e.authority.bundle != nil && !slices.ContainsFunc(e.authority.bundle, isRoot) {
		fix = slices.Insert(fix, 0, completeBundle)
	}
	paths := [][]*x509.Certificate{e.hostPath(), pathOf(e.server.leaf(), e.now, e.bundle)}
	if !slices.ContainsFunc(e.bundle, isRoot) {
		paths = append(paths, pathOf(e.bundle[0], e.now, e.bundle))
	}
	for _, path := range paths {
		if len(path) > 0 && e.bundle.holdsKeyOf(top(path)) && !isRoot(top(path)) {
			return fault("bundle", fmt.Sprintf("%s lacks the root, %s", where, top(path).Issuer)+
				says("The issuer '%s' of certificate '%s' is missing", top(path).Issuer, top(path).Subject), fix...)
		}
		if len(path) > 1 && isRoot(top(path)) && ca.FalselySigned(top(path)) {
			if slices.ContainsFunc(e.authority.bundle, top(path).Equal) {
				fix = []string{"On the CA: fleetpki ca extend (Puppet Server: put ca_crt.pem back from a copy)"}
				if e.host.bundle != nil {
					fix = append(fix, e.host.replaceBundle())
				}
			}
			return fault("bundle", "the root in "+where+" is damaged"+says("Invalid signature for certificate '%s'", top(path).Subject), fix...)
		}
	}
	if e.SSLDir == "" && !e.onAnotherCA() {
		return sound("bundle", "%s leads to a root, and a new agent would take its word; pass --ssldir to judge by a host's own files", where)
	}
	if !e.onAnotherCA() {
		return sound("bundle", "%s leads to a root", where)
	}
	if path := pathOf(e.server.leaf(), e.now, e.caServer.bundle, e.server.chain); path != nil && !e.caServer.bundle.anchors(path) {
		return e.ownCA(e.server, path)
	}
	return fault("bundle", fmt.Sprintf("%s is not the bundle of the CA at %s: this host enrolled elsewhere, or the CA was made anew", where, e.CAServer)+
		saysUntrusted(e.serverPath(e.caServer)), "If that CA is the right one: puppet ssl clean --localca", e.host.replaceBundle(), "Then: "+enrol)
}

// onAnotherCA reports whether this host's bundle differs from that of a CA that was named outright.
func (e *exam) onAnotherCA() bool {
	return e.CAServer != "" && e.caServer.bundle != nil && e.authority.bundle == nil
}

func saysUntrusted(path []*x509.Certificate) string {
	switch {
	case !isRoot(top(path)):
		return saysVerifyFailed("unable to get local issuer certificate", top(path))
	case len(path) == 1:
		return saysVerifyFailed("self-signed certificate", top(path))
	default:
		return saysVerifyFailed("self-signed certificate in certificate chain", top(path))
	}
}

// checkCADates passes over a CA that nothing here depends on, such as the old one of a rotation.
func (e *exam) checkCADates() *doctor.Finding {
	for _, path := range e.trustedPaths() {
		for i := 1; i < len(path); i++ {
			issuer := path[i]
			if !e.expired(issuer) {
				continue
			}
			var fix []string
			if extended := e.authority.bundle.issuerOf(path[i-1], e.now); extended == nil || e.expired(extended) {
				fix = append(fix, "On the CA, unless that has been done: fleetpki ca extend (Puppet Server: sign the CA's certificate again with the same key and subject)")
			}
			if e.host.bundle.holdsKeyOf(issuer) {
				fix = append(fix, e.host.replaceBundle())
			}
			return fault("ca-expiry", fmt.Sprintf("the certificate of the CA %s expired on %s", issuer.Subject, date(issuer.NotAfter))+
				says("The certificate '%s' has expired, verify time is synchronized", issuer.Subject),
				append(fix, "Compilers need the extended CA too, in ca.pem and after their own certificate, then: "+reload)...)
		}
	}
	return nil
}

// checkStrength finds what current versions of OpenSSL refuse in a path that is otherwise sound.
func (e *exam) checkStrength() *doctor.Finding {
	for _, path := range e.trustedPaths() {
		for i, cert := range path {
			var flaw string
			fix := "On the CA, this names the way out: fleetpki doctor"
			switch {
			case ca.WeakKey(cert):
				flaw = "has a key of type " + string(ca.KeyTypeOf(cert.PublicKey)) + ", which current agents refuse as too weak"
			case i < len(path)-1 && ca.SignedWithSHA1(cert):
				flaw = "is signed with SHA-1, which current agents refuse below the root"
			case slices.Contains(e.crlIssuers(path), cert) && !ca.SignsCRLs(cert):
				flaw = "may not sign CRLs, so agents refuse its CRL: key usage does not include CRL signing"
			default:
				continue
			}
			if i == 0 {
				fix = "Enrol that host afresh: puppet ssl clean && " + enrol
			}
			return fault("ca-weak", fmt.Sprintf("the certificate of %s %s", cert.Subject, flaw), fix)
		}
	}
	return nil
}

func (e *exam) expired(cert *x509.Certificate) bool {
	return e.datesCount && e.now.After(cert.NotAfter)
}

// checkCAService finds a second CA on a server whose own certificate is right.
func (e *exam) checkCAService() *doctor.Finding {
	if s := e.server; s.usable && s.bundle != nil && !e.bundle.related(s.bundle) {
		return strayCAService(s)
	}
	return nil
}

func strayCAService(s *server) *doctor.Finding {
	return fault("ca-service", fmt.Sprintf("%s still runs a CA of its own, %s, which enrols agents wrongly and overwrites crl.pem at each start", s.address, s.bundle[0].Subject)+
		says(alertUnknown), turnCAOff, mirrorCRLs, "Then: systemctl restart puppetserver")
}

// agentCRLs are those in the ssldir, or else those that the agent would fetch.
func (e *exam) agentCRLs() crlSet {
	if e.host.crls != nil {
		return e.host.crls
	}
	return e.authority.crls
}

// crlIssuers returns the CAs of a path whose CRL the agent needs.
func (e *exam) crlIssuers(path []*x509.Certificate) []*x509.Certificate {
	switch e.Revocation {
	case RevocationOff:
		return nil
	case RevocationLeaf:
		return path[1:min(2, len(path))]
	default:
		return path[1:]
	}
}

// crlFlaw says what keeps a set of CRLs from covering issuer, or returns "".
func (e *exam) crlFlaw(crls crlSet, issuer *x509.Certificate) (flaw string, missing bool) {
	switch crl := crls.of(issuer); {
	case crl == nil:
		return "has no CRL of " + issuer.Subject.String(), true
	case e.datesCount && !crl.NextUpdate.IsZero() && e.now.After(crl.NextUpdate):
		return fmt.Sprintf("has a CRL of %s that expired on %s", issuer.Subject, date(crl.NextUpdate)), false
	default:
		return "", false
	}
}

func (e *exam) checkCRLs() (finding *doctor.Finding) {
	if e.onServer() && e.SSLDir != "" && e.host.leaf() != nil {
		if f := e.checkCompilerCRLs(); f != nil {
			return f
		}
	}
	var ending *doctor.Finding
	for _, path := range e.trustedPaths() {
		if path[0] == e.host.leaf() && e.issuerRetired(path[0]) {
			continue // No CRL will come, and checkIdentity names the cause.
		}
		for _, issuer := range e.crlIssuers(path) {
			if f := e.checkCRLOf(issuer, path[0]); f != nil {
				return f
			}
			if f := e.checkCRLKeptUp(issuer); f != nil {
				ending = f
			}
			if e.agentCRLs() != nil {
				finding = sound("crl", "each CA in use has a current CRL")
			} else if e.caServer.usable {
				return unknown("crl", "this host has no crl.pem, and "+e.caServer.address+" serves none, so nothing shows what is revoked",
					"If agents set ca_server or ca_port, pass it here too: --ca-server CA_HOST:PORT", "Otherwise set that, and on the host: "+enrol)
			}
		}
	}
	return cmp.Or(ending, finding)
}

// checkCRLKeptUp finds a copy that is about to end although the CA has long had a later one.
func (e *exam) checkCRLKeptUp(issuer *x509.Certificate) *doctor.Finding {
	const horizon = 30 * 24 * time.Hour
	held, served := e.host.crls.of(issuer), e.authority.crls.of(issuer)
	if !e.datesCount || held == nil || served == nil || held.NextUpdate.IsZero() || held.NextUpdate.Sub(e.now) >= min(horizon, served.NextUpdate.Sub(e.now)/4) {
		return nil
	}
	return fault("crl-expiry", fmt.Sprintf("%s has a CRL of %s that ends on %s, and the agent stops then", e.host.crlFile(), issuer.Subject, date(held.NextUpdate)),
		"On this host, and each like it, now and from a timer: fleetpki renew puppet")
}

// checkCompilerCRLs follows Puppet Server, which needs the CRL of each client's issuer and of no other.
func (e *exam) checkCompilerCRLs() *doctor.Finding {
	for _, issuer := range e.bundle {
		if e.expired(issuer) || isRoot(issuer) && !ca.IssuedBy(e.host.leaf(), issuer) {
			continue
		}
		if flaw, _ := e.crlFlaw(e.host.crls, issuer); flaw != "" {
			return fault("compiler-crl", fmt.Sprintf("%s %s, so this compiler refuses every agent of that CA", e.host.crlFile(), flaw)+says(alertUnknown),
				mirrorCRLs, "If it goes wrong again at each start, the compiler's own CA is on. "+turnCAOff)
		}
	}
	return nil
}

func (e *exam) checkCRLOf(issuer, leaf *x509.Certificate) *doctor.Finding {
	var cause string
	var missing bool
	var fix []string
	if flaw, lacking := e.crlFlaw(e.authority.crls, issuer); flaw != "" && e.authority.bundle != nil {
		cause, missing = "the CA at "+e.authority.address+" "+flaw, lacking
		if e.authority.crls == nil {
			cause += " (" + e.authority.crlReply.String() + ")"
		}
		fix = append(fix, "Have the CA serve a current CRL of each CA in its bundle: fleetpki status says what it lacks (Puppet Server: put them all in ca_crl.pem in its cadir)")
	}
	if flaw, lacking := e.crlFlaw(e.host.crls, issuer); flaw != "" && e.host.crls != nil {
		cause, missing = e.host.crlFile()+" "+flaw, lacking
		fix = append(fix, e.host.refetchCRLs())
	}
	switch {
	case cause == "":
		return nil
	case !missing:
		return fault("crl-expiry", cause+says("The CRL issued by '%s' has expired, verify time is synchronized", issuer.Subject), fix...)
	case leaf == e.host.leaf() || isRoot(issuer):
		return fault("crl", cause+says("The CRL issued by '%s' is missing", issuer.Subject), fix...)
	default:
		return fault("crl", cause+saysVerifyFailed("unable to get certificate CRL", leaf), fix...)
	}
}

// maxPath ends the search in CAs that have signed one another.
const maxPath = 10

// pool is a set of certificates. Unlike a ca.Chain it may be broken in any way.
type pool []*x509.Certificate

func (p pool) first() *x509.Certificate {
	if len(p) == 0 {
		return nil
	}
	return p[0]
}

// isRoot takes a server's self-signed certificate too, but not one that merely has its issuer's name, as under the oldest CAs.
func isRoot(cert *x509.Certificate) bool {
	return ca.IsRoot(cert) && ca.PointsAt(cert, cert) && (ca.IsCA(cert) || ca.SignedBy(cert, cert))
}

func current(cert *x509.Certificate, now time.Time) bool {
	return !now.Before(cert.NotBefore) && !now.After(cert.NotAfter)
}

// issuerOf prefers a current certificate, since a bundle may hold a CA both expired and extended.
func (p pool) issuerOf(cert *x509.Certificate, now time.Time) (issuer *x509.Certificate) {
	for _, candidate := range p {
		if ca.IsCA(candidate) && ca.PointsAt(cert, candidate) && ca.IssuedBy(cert, candidate) && (issuer == nil || !current(issuer, now)) {
			issuer = candidate
		}
	}
	return issuer
}

func (p pool) holdsKeyOf(cert *x509.Certificate) bool {
	return slices.ContainsFunc(p, func(held *x509.Certificate) bool { return ca.SameKey(held.PublicKey, cert.PublicKey) })
}

// related reports whether two bundles are of one CA, at whatever stage of its life.
func (p pool) related(other pool) bool {
	for _, a := range p {
		if slices.ContainsFunc(other, func(b *x509.Certificate) bool {
			return ca.SameKey(a.PublicKey, b.PublicKey) || ca.IssuedBy(a, b) || ca.IssuedBy(b, a)
		}) {
			return true
		}
	}
	return false
}

// anchors reports whether a path ends at a root of p.
func (p pool) anchors(path []*x509.Certificate) bool {
	return len(path) > 0 && isRoot(top(path)) && p.holdsKeyOf(top(path))
}

func top(path []*x509.Certificate) *x509.Certificate { return path[len(path)-1] }

// pathOf returns cert and its issuers. Like OpenSSL, it takes each from the first pool that has one.
func pathOf(cert *x509.Certificate, now time.Time, pools ...pool) (path []*x509.Certificate) {
	for cert != nil && len(path) < maxPath {
		path = append(path, cert)
		if isRoot(cert) {
			break
		}
		cert = nil
		for _, p := range pools {
			if cert = p.issuerOf(top(path), now); cert != nil {
				break
			}
		}
	}
	return path
}

type crlSet []*x509.RevocationList

// of returns the newest CRL that issuer signed, or nil.
func (s crlSet) of(issuer *x509.Certificate) (newest *x509.RevocationList) {
	for _, crl := range s {
		if ca.CRLSignedBy(crl, issuer) && (newest == nil || crl.ThisUpdate.After(newest.ThisUpdate)) {
			newest = crl
		}
	}
	return newest
}

// revokedIn returns the first certificate of a path that a CRL of any set lists, or nil.
func revokedIn(path []*x509.Certificate, sets ...crlSet) *x509.Certificate {
	for i := 1; i < len(path); i++ {
		for _, set := range sets {
			if crl := set.of(path[i]); crl != nil && ca.Lists(crl, path[i-1]) {
				return path[i-1]
			}
		}
	}
	return nil
}
