package ca

import (
	"crypto"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"fmt"
	"math/big"
	"net/url"
	"time"
	"unicode/utf8"

	"github.com/smallstep/certificates/cas/apiv1"
	"github.com/smallstep/certificates/cas/softcas"
)

// Backdate is how long before its signing a certificate or CRL becomes valid.
// Agents tolerate no clock skew of their own accord.
const Backdate = 24 * time.Hour

// SignedAt returns when a certificate that is valid from notBefore was signed.
func SignedAt(notBefore time.Time) time.Time { return notBefore.Add(Backdate) }

// Usage is what a leaf certificate may be used for.
type Usage int

const (
	// Node is Puppet's profile: client and server at once, with its name as an alt name.
	Node Usage = iota
	// Client can only call.
	Client
	// Server can only answer.
	Server
)

var (
	oidExtKeyUsage = asn1.ObjectIdentifier{2, 5, 29, 37}
	oidServerAuth  = asn1.ObjectIdentifier{1, 3, 6, 1, 5, 5, 7, 3, 1}
	oidClientAuth  = asn1.ObjectIdentifier{1, 3, 6, 1, 5, 5, 7, 3, 2}

	purposes = map[Usage][]asn1.ObjectIdentifier{
		Node:   {oidServerAuth, oidClientAuth},
		Client: {oidClientAuth},
		Server: {oidServerAuth},
	}
)

// Issuer is a CA certificate with its key. It is safe for concurrent use if the key is.
type Issuer struct {
	cert *x509.Certificate
	key  crypto.Signer
	// path begins with cert, and has the CAs above it if they are known.
	path constraints
}

// NewIssuer pairs a CA certificate with its key, which may live in a PKCS#11 token.
func NewIssuer(cert *x509.Certificate, key crypto.Signer) (*Issuer, error) {
	if !SameKey(cert.PublicKey, key.Public()) {
		return nil, fmt.Errorf("the key does not belong to the CA %q; supply the key that the CA was made with", cert.Subject.CommonName)
	}
	return newIssuer(cert, key), nil
}

func newIssuer(cert *x509.Certificate, key crypto.Signer) *Issuer {
	return &Issuer{cert, key, constraints{cert}}
}

// Within returns an Issuer that keeps to the name constraints of the CAs above it in chain, and not only to its own.
func (i *Issuer) Within(chain *Chain) *Issuer { return &Issuer{i.cert, i.key, chain.Path(i.cert)} }

// Certificate returns the CA's own certificate.
func (i *Issuer) Certificate() *x509.Certificate { return i.cert }

// Issue signs a leaf certificate that lasts for ttl from now, or until the CA ends.
// A name outside the CA's name constraints is an ErrNotAllowed.
func (i *Issuer) Issue(s Subject, usage Usage, now time.Time, ttl time.Duration) (*x509.Certificate, error) {
	template, err := leafTemplate(s, usage, i.path)
	if err != nil {
		return nil, err
	}
	return i.sign(template, now, ttl)
}

// CheckNames returns the error that Issue would have for the names of a host under this CA of the chain.
func (c *Chain) CheckNames(issuer *x509.Certificate, host Subject) error {
	// Every admission asks this twice, and hardly any CA has constraints.
	path := constraints(c.Path(issuer))
	if path.none() && utf8.ValidString(host.Name) {
		return nil
	}
	_, err := leafTemplate(host, Node, path)
	return err
}

func leafTemplate(s Subject, usage Usage, cas constraints) (*x509.Certificate, error) {
	names := s.AltNames
	if usage == Node {
		names = names.with(s.Name)
	}
	// Go cannot make this extension critical, as Puppet does.
	purpose, err := asn1.Marshal(purposes[usage])
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		Subject:               pkix.Name{CommonName: s.Name},
		PublicKey:             s.PublicKey,
		DNSNames:              names.DNS,
		IPAddresses:           names.IPs,
		KeyUsage:              x509.KeyUsageDigitalSignature,
		BasicConstraintsValid: true,
		ExtraExtensions:       []pkix.Extension{{Id: oidExtKeyUsage, Critical: true, Value: purpose}},
	}
	if _, isRSA := s.PublicKey.(*rsa.PublicKey); usage == Node || isRSA && usage == Server {
		template.KeyUsage |= x509.KeyUsageKeyEncipherment
	}
	if s.OCSPURL != "" {
		template.OCSPServer = []string{s.OCSPURL}
	}
	if s.CRLURL != "" {
		template.CRLDistributionPoints = []string{s.CRLURL}
	}
	if s.URI != nil {
		template.URIs = []*url.URL{cas.uriFor(s.URI)}
	}
	for _, extension := range s.Extensions {
		encoded, err := extension.encode()
		if err != nil {
			return nil, err
		}
		template.ExtraExtensions = append(template.ExtraExtensions, encoded)
	}
	return template, cas.fit(template)
}

// fit gives a template the subject that the constraints call for, and checks its names.
func (cas constraints) fit(template *x509.Certificate) (err error) {
	if template.RawSubject, err = cas.subjectFor(template.Subject.CommonName); err != nil {
		return err
	}
	if err := cas.check(template); err != nil {
		return fmt.Errorf("%w: %w", ErrNotAllowed, err)
	}
	return nil
}

// sign completes a template with a serial, a validity and a key identifier.
func (i *Issuer) sign(template *x509.Certificate, now time.Time, ttl time.Duration) (*x509.Certificate, error) {
	if ttl <= 0 {
		return nil, fmt.Errorf("%w: a lifetime of %s has already ended; give a positive one", ErrNotAllowed, ttl)
	}
	template.NotBefore, template.NotAfter = now.Add(-Backdate), now.Add(ttl)
	if template != i.cert {
		if !now.Before(i.cert.NotAfter) {
			return nil, fmt.Errorf("the CA %q expired on %s and can sign nothing; renew its certificate", i.cert.Subject.CommonName, i.cert.NotAfter.Format(time.DateOnly))
		}
		if template.NotAfter.After(i.cert.NotAfter) {
			template.NotAfter = i.cert.NotAfter
		}
		// Java finds a root of version 1 only for a certificate that lies within that root's dates.
		if i.cert.Version < 3 && template.NotBefore.Before(i.cert.NotBefore) {
			template.NotBefore = i.cert.NotBefore
		}
	}
	s, err := i.scheme()
	if err != nil {
		return nil, err
	}
	spki, err := x509.MarshalPKIXPublicKey(template.PublicKey)
	if err != nil {
		return nil, err
	}
	template.SerialNumber, template.SignatureAlgorithm, template.SubjectKeyId = randomSerial(), s.algorithm, keyIdentifier(spki)
	cas := softcas.SoftCAS{CertificateChain: []*x509.Certificate{i.cert}, Signer: i.key}
	signed, err := cas.CreateCertificate(&apiv1.CreateCertificateRequest{Template: template, Lifetime: ttl})
	if err != nil {
		return nil, fmt.Errorf("sign with the CA %q: %w", i.cert.Subject.CommonName, err)
	}
	return signed.Certificate, nil
}

// keyIdentifier is method 4 of RFC 7093, cut to the usual 160 bits.
func keyIdentifier(spki []byte) []byte {
	sum := sha256.Sum256(spki)
	return sum[:20]
}

func randomSerial() *big.Int {
	var serial [16]byte
	for serial[0] == 0 {
		_, _ = rand.Read(serial[:]) // It never returns an error.
	}
	return new(big.Int).SetBytes(serial[:])
}

// RenewalDue reports whether cert comes from another CA than issuer, which signs
// now; or has passed the middle of its life, and a new one would last longer.
// The second half is the margin for outages.
func RenewalDue(cert, issuer *x509.Certificate, now time.Time) bool {
	if !IssuedBy(cert, issuer) {
		return true
	}
	signed := SignedAt(cert.NotBefore)
	return now.After(signed.Add(cert.NotAfter.Sub(signed)/2)) && issuer.NotAfter.After(cert.NotAfter)
}
