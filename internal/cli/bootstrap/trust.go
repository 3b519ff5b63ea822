package bootstrap

import (
	"crypto/x509"
	"fmt"
	"slices"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
	"github.com/fleetpki/fleetpki/internal/link/statement"
)

// trust is a chain with the pinned CA in it, and a current CRL for each CA.
type trust struct {
	chain *ca.Chain
	// issuers are the CAs of the chain that the pin names. Under a shared root, there may be others.
	issuers []*x509.Certificate
	// crls are keyed by ca.IssuerID.
	crls map[string]*x509.RevocationList
}

// newTrust checks the served CRLs. One that the host knows already wins if it is
// newer, so that no server can take a revocation back.
func newTrust(chain *ca.Chain, issuers []*x509.Certificate, served []byte, known []*x509.RevocationList) (*trust, error) {
	crls, err := ca.ParseCRLs(served)
	if err != nil {
		return nil, fmt.Errorf("its CRLs cannot be read: %w", err)
	}
	t := &trust{chain, issuers, map[string]*x509.RevocationList{}}
	for _, crl := range crls {
		if err := t.add(crl); err != nil {
			return nil, fmt.Errorf("its CRL from %.100q %w", crl.Issuer.CommonName, err)
		}
	}
	for _, cert := range chain.Certificates() {
		if t.crls[ca.IssuerID(cert)] == nil {
			return nil, fmt.Errorf("it serves no CRL for %q; see `fleetpki status` on the authority", cert.Subject.CommonName)
		}
	}
	for _, crl := range known {
		if cert := t.revokedCA(crl); cert != nil {
			return nil, fmt.Errorf("its CA %.100q is revoked by a newer CRL that this host holds; check --server, or use another frontend", cert.Subject.CommonName)
		}
		_ = t.add(crl) // It may have expired, or be another fleet's.
	}
	return t, nil
}

// revokedCA returns a CA of the chain that crl revokes, unless its signer has a later list.
func (t *trust) revokedCA(crl *x509.RevocationList) *x509.Certificate {
	parent := t.chain.IssuerOfCRL(crl)
	if parent == nil || ca.CompareCRLs(crl, t.crls[ca.IssuerID(parent)]) <= 0 {
		return nil
	}
	return t.chain.RevokedCA(crl, parent)
}

func (t *trust) add(crl *x509.RevocationList) error {
	if err := t.chain.CheckCRL(crl, time.Now()); err != nil {
		return err
	}
	id := ca.IssuerID(t.chain.IssuerOfCRL(crl))
	if held := t.crls[id]; held == nil || ca.CompareCRLs(crl, held) > 0 {
		t.crls[id] = crl
	}
	return nil
}

// verify checks that cert is current, leads to the root and is not revoked.
// Its errors complete the sentence "The certificate ...".
func (t *trust) verify(cert *x509.Certificate, usage x509.ExtKeyUsage) error {
	return t.verifyUnder(t.issuers, cert, usage)
}

// verifyOwn is verify for what a verified server has sent for the host's key. A host that moves
// first in a rotation gets that from a CA which the succession does not yet name.
func (t *trust) verifyOwn(cert *x509.Certificate) error {
	return t.verifyUnder(t.chain.Certificates(), cert, x509.ExtKeyUsageClientAuth)
}

func (t *trust) verifyUnder(issuers []*x509.Certificate, cert *x509.Certificate, usage x509.ExtKeyUsage) error {
	issuer := t.chain.IssuerOf(cert)
	if !slices.Contains(issuers, issuer) {
		return fmt.Errorf("comes from %.100q, which is not a CA of this fleet", cert.Issuer.CommonName)
	}
	if err := ca.VerifyPath(t.chain.Path(cert), usage, time.Now()); err != nil {
		return fmt.Errorf("does not verify on this host's clock (%w)", err)
	}
	if ca.Lists(t.crls[ca.IssuerID(issuer)], cert) {
		return fmt.Errorf("is revoked (serial %X)", cert.SerialNumber)
	}
	return nil
}

func (t *trust) verifyServer(cert *x509.Certificate, host string) error {
	if err := t.verify(cert, x509.ExtKeyUsageServerAuth); err != nil {
		return fmt.Errorf("its certificate %w; check --server, or use another frontend", err)
	}
	if cert.VerifyHostname(host) != nil {
		return fmt.Errorf("its certificate is for %q, not %q; give --server one of those names", ca.SubjectOf(cert).AltNames.Plain(), host)
	}
	return nil
}

// orderedCRLs returns the CRLs in the order of the bundle, each once.
func (t *trust) orderedCRLs() []*x509.RevocationList {
	var crls []*x509.RevocationList
	for _, cert := range t.chain.Certificates() {
		if crl := t.crls[ca.IssuerID(cert)]; !slices.Contains(crls, crl) {
			crls = append(crls, crl)
		}
	}
	return crls
}

func (t *trust) encodeCRLs() (text []byte) {
	for _, crl := range t.orderedCRLs() {
		text = append(text, ca.EncodeCRL(crl.Raw)...)
	}
	return text
}

func (t *trust) holding() *pb.Holding {
	return statement.Holding(t.chain.Certificates(), func(id string) *x509.RevocationList { return t.crls[id] })
}

func (o Options) pinnedIssuers(chain *ca.Chain, succession []*x509.Certificate) []*x509.Certificate {
	return slices.DeleteFunc(slices.Clone(chain.Certificates()), func(cert *x509.Certificate) bool {
		return !slices.ContainsFunc(append([]peerid.Pin{o.Root}, o.held...), func(pin peerid.Pin) bool { return peerid.PinNames(pin, chain.Root(), cert, succession) })
	})
}

// errNotPinned leaves out the server's fingerprint, which would be pasted unchecked.
func (o Options) errNotPinned(chain *ca.Chain) error {
	if o.held != nil {
		return fmt.Errorf("its CA, %.100q, is not the one in this host's ssldir, nor its successor; check --server", chain.Certificates()[0].Subject.CommonName)
	}
	if ca.KeyHash(chain.Root()) == o.Root {
		return fmt.Errorf("the token or fingerprint names only the root %.100q, which other CAs may share; "+
			"on this fleet's authority, make a new token or run `fleetpki ca fingerprint` again", chain.Root().Subject.CommonName)
	}
	return fmt.Errorf("its CA, %.100q, does not have the expected fingerprint; check --server, "+
		"and that the token or the output of `fleetpki ca fingerprint` comes from this fleet's authority", chain.Certificates()[0].Subject.CommonName)
}
