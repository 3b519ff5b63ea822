package puppetdoctor

import (
	"crypto/x509"
	"fmt"
	"net"
	"slices"
	"strings"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/cli/doctor"
)

func (e *exam) checkServerCertificate(s *server) *doctor.Finding {
	leaf, path := s.leaf(), e.serverPath(s)
	if !e.bundle.anchors(path) {
		return e.untrusted(s, path)
	}
	if revoked := revokedIn(path, e.authority.crls, e.host.crls); revoked != nil {
		return fault("server-revoked", fmt.Sprintf("%s uses the revoked certificate %X of %s; agents with an older CRL notice nothing", s.address, revoked.SerialNumber, revoked.Subject)+
			saysVerifyFailed("certificate revoked", revoked), e.replaceCertificate(s, reissue(leaf))...)
	}
	if e.expired(leaf) {
		return fault("server-expiry", fmt.Sprintf("the certificate of %s expired on %s", s.address, date(leaf.NotAfter))+
			saysVerifyFailed("certificate has expired", leaf), e.replaceCertificate(s, reissue(leaf, altNamesFlag(leaf)...))...)
	}
	host, _, _ := net.SplitHostPort(s.address) // It has been dialled, so it is well formed.
	dialled := []string{host}
	if s == e.server {
		dialled = append(dialled, e.AltNames...)
	}
	if lacking := slices.DeleteFunc(dialled, func(name string) bool { return names(leaf, name) }); len(lacking) > 0 {
		expected := append([]string{leaf.Subject.CommonName}, ca.AltNames{DNS: leaf.DNSNames, IPs: leaf.IPAddresses}.Labelled()...)
		return fault("server-name", fmt.Sprintf("the certificate of %s does not name %s", s.address, strings.Join(lacking, ", "))+
			says("Server hostname '%s' did not match server certificate; expected one of %s", lacking[0], strings.Join(expected, ", ")),
			slices.Concat([]string{"Dial one of its names, or add this one (a frontend takes its names from `fleetpki token create --alt-name`):"},
				reissue(leaf, altNamesFlag(leaf, lacking...)...))...)
	}
	return sound("server-certificate", "that of %s is from %s, and lasts until %s", s.address, leaf.Issuer, date(leaf.NotAfter))
}

// names follows Ruby, which falls back on the common name if there are no alt names.
func names(leaf *x509.Certificate, name string) bool {
	if len(leaf.DNSNames) == 0 && len(leaf.IPAddresses) == 0 {
		return strings.EqualFold(leaf.Subject.CommonName, name)
	}
	return leaf.VerifyHostname(name) == nil
}

// altNamesFlag asks for the names that leaf has, and more.
func altNamesFlag(leaf *x509.Certificate, more ...string) []string {
	var all []string
	for _, name := range slices.Concat(ca.AltNames{DNS: leaf.DNSNames, IPs: leaf.IPAddresses}.Plain(), more) {
		if net.ParseIP(name) != nil {
			all = append(all, "IP:"+name)
		} else if ca.CheckAltName(name) == nil {
			all = append(all, name)
		}
	}
	if all == nil {
		return nil
	}
	return []string{"--dns_alt_names", strings.Join(all, ",")}
}

// replaceCertificate returns steps, unless a sound certificate only waits for a reload.
func (e *exam) replaceCertificate(s *server, steps []string) []string {
	path := e.hostPath()
	if s == e.server && e.onServer() && !e.onAnotherCA() && e.bundle.anchors(path) &&
		!path[0].Equal(s.leaf()) && current(path[0], e.now) && revokedIn(path, e.authority.crls, e.host.crls) == nil {
		return []string{"The server has not loaded the newer " + e.host.certFile() + ": " + reload}
	}
	return steps
}

// untrusted tells apart the causes for which the agent has one message.
func (e *exam) untrusted(s *server, path []*x509.Certificate) *doctor.Finding {
	last := top(path)
	if e.host.bundle == nil && s == e.caServer && !s.bundle.related(s.chain) {
		return strayCAService(s)
	}
	if !e.bundle.anchors(pathOf(s.leaf(), e.now, e.bundle, s.chain, e.authority.bundle)) {
		namesake := func(held *x509.Certificate) bool { return ca.SameName(held.RawSubject, last.RawIssuer) }
		if e.authority.bundle != nil || len(path) > 1 || isRoot(last) || s.bundle.related(s.chain) ||
			last.Issuer.CommonName == "Puppet CA: "+last.Subject.CommonName || slices.ContainsFunc(e.bundle, namesake) {
			return e.ownCA(s, path)
		}
		return fault("server-chain", fmt.Sprintf("%s does not send its issuer, %s: an intermediate that this host has yet to learn of, or a CA of the server's own", s.address, last.Issuer)+
			saysUntrusted(path), "To tell which, pass --ca-server CA_HOST:PORT", appendIssuer(s))
	}
	return fault("server-chain", fmt.Sprintf("%s does not send its intermediate, %s, and this host's bundle lacks it too", s.address, last.Issuer)+
		saysUntrusted(path), appendIssuer(s))
}

func appendIssuer(s *server) string {
	return fmt.Sprintf("On the server, append the intermediate from the CA's bundle to certs/%s.pem, then: %s",
		certname(s.leaf()), reload)
}

func (e *exam) ownCA(s *server, path []*x509.Certificate) *doctor.Finding {
	steps := e.replaceCertificate(s, []string{
		turnCAOff,
		"Give it a certificate of the fleet's CA: start `fleetpki frontend --puppet-ssldir DIR` beside it, " +
			"or set its ca_server and run: puppet ssl clean --localca && " + enrol,
		"Then: systemctl restart puppetserver",
	})
	if e.CAServer == "" && s.bundle != nil && !e.onServer() {
		steps = append(steps, "If that server is meant to be the CA, this host is the one that is wrong: run this again with it as --ca-server.")
	}
	return fault("own-ca", fmt.Sprintf("%s has a certificate from its own CA, %s, not from the fleet's. A Puppet Server makes one when it first starts with its CA on",
		s.address, s.leaf().Issuer)+saysUntrusted(path), steps...)
}
