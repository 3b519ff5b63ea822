package offline

import (
	"crypto/x509"
	"fmt"
	"slices"
	"time"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/offline/cadir"
)

// extendExpired signs the expired CAs above the hosts again, if the operator agrees.
// Only their end changes, since the hosts' certificates may name their serials.
func (m *puppetImporter) extendExpired() error {
	source := m.source
	expired := slices.DeleteFunc(source.Chain.Path(source.Signer), func(cert *x509.Certificate) bool { return m.now.Before(cert.NotAfter) })
	if len(expired) == 0 {
		return nil
	}
	root, key := source.Chain.Root(), m.rootKey
	if ca.SameKey(root.PublicKey, source.Key.Public()) {
		key = source.Key
	}
	// An expired issuer can sign nothing, so the advice begins at the top.
	slices.Reverse(expired)
	for _, cert := range expired {
		if ca.KeyHash(cert) != ca.KeyHash(root) && !ca.IssuedBy(cert, root) {
			return fmt.Errorf("%s; %s", expiryOf(cert), signAgainAdvice(cert, source.Chain))
		}
	}
	if key == nil {
		return &RetryError{Flag: "extend", Reason: fmt.Sprintf("%s, and the source has no usable key of the root; %s; or add the root's key to the source, unencrypted, as %s",
			expiryOf(expired[0]), signAgainAdvice(expired[0], source.Chain), cadir.RootKeyFile)}
	}
	if !m.opts.Extend {
		return &RetryError{Flag: "extend", Reason: expiryOf(expired[0]) + "; agree that the import signs it again, which keeps the hosts' certificates valid"}
	}
	issuer, err := ca.NewIssuer(root, key)
	if err != nil {
		return err
	}
	// A root that is still valid stays as the hosts have it.
	ttl := root.NotAfter.Sub(m.now)
	if ttl <= 0 {
		ttl = intermediateTTL
	}
	issuer, extended, err := issuer.Extend(expired, m.now, ttl)
	if err != nil {
		return err
	}
	for _, cert := range expired {
		m.note("extended", cadir.BundleFile, fmt.Sprintf("the CA %q expired on %s", cert.Subject.CommonName, cert.NotAfter.Format(time.DateOnly)),
			fmt.Sprintf("signed again until %s; a host cannot fetch that with its expired copy, so put %s in place of each host's certs/ca.pem", m.now.Add(ttl).UTC().Format(time.DateOnly), m.next.dir.Bundle()))
	}
	return source.Replace(append(extended, issuer.Certificate()))
}

func expiryOf(cert *x509.Certificate) string {
	return fmt.Sprintf("the CA %q expired on %s, so no agent or admin could connect", cert.Subject.CommonName, cert.NotAfter.Format(time.DateOnly))
}

// signAgainAdvice is for whoever holds the key above cert. OpenSSL signs a certificate
// that is not self-signed only by way of a request, which loses the key identifier.
func signAgainAdvice(cert *x509.Certificate, chain *ca.Chain) string {
	command := "openssl x509 -in EXPIRED.pem -signkey ITS.key"
	if ca.KeyHash(cert) != ca.KeyHash(chain.Root()) {
		command += " -x509toreq -copy_extensions copyall | openssl x509 -req -copy_extensions copyall -CA ISSUER.pem -CAkey ISSUER.key"
		if len(cert.SubjectKeyId) > 0 {
			command += fmt.Sprintf(" -extfile <(echo subjectKeyIdentifier=%X)", cert.SubjectKeyId)
		}
	}
	return fmt.Sprintf("have it signed again with the same serial, key identifier and extensions, as `%s -set_serial %#x -days 3650` does, and put that in its place in %s",
		command, cert.SerialNumber, cadir.BundleFile)
}
