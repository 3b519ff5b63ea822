package ca

import (
	"bytes"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/x509"
	"encoding/asn1"
	"encoding/hex"
	"errors"
	"fmt"
	"math/big"
	"slices"
	"time"
)

// Chain is a CA bundle in which every certificate leads to one root.
type Chain struct {
	certs []*x509.Certificate
	root  *x509.Certificate
	// parents spares checking the bundle's own signatures again. A root has nil.
	parents map[*x509.Certificate]*x509.Certificate
}

// ParseChain reads a PEM bundle in any order, and refuses one that is not whole.
func ParseChain(bundle []byte) (*Chain, error) {
	certs, err := ParseCertificates(bundle)
	if err != nil {
		return nil, err
	}
	c := &Chain{certs: certs, parents: map[*x509.Certificate]*x509.Certificate{}}
	for _, cert := range certs {
		if !IsCA(cert) {
			return nil, fmt.Errorf("the bundle holds %q, which is not a CA; remove it", cert.Subject.CommonName)
		}
		c.parents[cert] = c.parentOf(cert)
	}
	for _, cert := range certs {
		path := c.Path(cert)
		switch top := path[len(path)-1]; {
		case !IsRoot(top):
			return nil, c.whyNoIssuer(top)
		case c.root == nil:
			c.root = c.latest(top)
		case KeyHash(c.root) != KeyHash(top):
			return nil, fmt.Errorf("the bundle has two roots, %q and %q; keep the one that the fleet depends on", c.root.Subject.CommonName, top.Subject.CommonName)
		}
	}
	return c, nil
}

// parentOf returns the CA with another key or name that issued cert, or nil.
func (c *Chain) parentOf(cert *x509.Certificate) *x509.Certificate {
	if parent, known := c.parents[cert]; known {
		return parent
	}
	return c.find(func(ca *x509.Certificate) bool {
		return (KeyHash(ca) != KeyHash(cert) || !SameName(ca.RawSubject, cert.RawSubject)) && IssuedBy(cert, ca)
	})
}

func (c *Chain) whyNoIssuer(cert *x509.Certificate) error {
	namesake := c.find(func(ca *x509.Certificate) bool { return ca != cert && SameName(cert.RawIssuer, ca.RawSubject) })
	if namesake != nil && PointsAt(cert, namesake) {
		if err := checkSignature(namesake, cert.SignatureAlgorithm, cert.Raw); err != nil {
			return fmt.Errorf("the bundle's %q does not verify the signature on %q (%w); append the CA that did sign it, or have it signed again with SHA-256",
				namesake.Subject.CommonName, cert.Subject.CommonName, err)
		}
	}
	return fmt.Errorf("the bundle lacks %q, the issuer of %q; append that certificate", cert.Issuer.CommonName, cert.Subject.CommonName)
}

// Certificates returns the CAs in the order of the bundle.
func (c *Chain) Certificates() []*x509.Certificate { return c.certs }

// Root returns the self-signed CA.
func (c *Chain) Root() *x509.Certificate { return c.root }

// Find returns the CA with this IssuerID, or nil.
func (c *Chain) Find(id string) *x509.Certificate {
	return c.find(func(ca *x509.Certificate) bool { return IssuerID(ca) == id })
}

// IssuerOf returns the CA whose key signed cert, or nil. It does not look at dates.
func (c *Chain) IssuerOf(cert *x509.Certificate) *x509.Certificate {
	return c.find(func(ca *x509.Certificate) bool { return IssuedBy(cert, ca) })
}

// IssuerOfCRL returns the CA whose key signed crl, or nil.
func (c *Chain) IssuerOfCRL(crl *x509.RevocationList) *x509.Certificate {
	return c.find(func(ca *x509.Certificate) bool { return CRLSignedBy(crl, ca) })
}

func (c *Chain) find(match func(*x509.Certificate) bool) *x509.Certificate {
	if i := slices.IndexFunc(c.certs, match); i >= 0 {
		return c.latest(c.certs[i])
	}
	return nil
}

// latest returns the certificate of a CA that ends last, since a bundle may still have an expired one too.
func (c *Chain) latest(ca *x509.Certificate) *x509.Certificate {
	for _, other := range c.certs {
		if other.NotAfter.After(ca.NotAfter) && bytes.Equal(other.RawSubjectPublicKeyInfo, ca.RawSubjectPublicKeyInfo) &&
			SameName(other.RawSubject, ca.RawSubject) && SameName(other.RawIssuer, ca.RawIssuer) {
			ca = other
		}
	}
	return ca
}

// Path returns cert and then its issuers, as far up as the chain has them.
func (c *Chain) Path(cert *x509.Certificate) (path []*x509.Certificate) {
	for ; cert != nil && len(path) <= len(c.certs); cert = c.parentOf(cert) {
		path = append(path, cert)
	}
	return path
}

// KeyHash returns the SHA-256 of a certificate's public key. Unlike a
// fingerprint, it survives the certificate's renewal.
func KeyHash(cert *x509.Certificate) [sha256.Size]byte {
	return sha256.Sum256(cert.RawSubjectPublicKeyInfo)
}

// IssuerID returns a short name for a CA's key. Serials are unique only under one.
func IssuerID(ca *x509.Certificate) string {
	hash := KeyHash(ca)
	return hex.EncodeToString(hash[:16])
}

// ErrNoCRLSign means that a CA may sign certificates, but that OpenSSL takes no CRL from it.
var ErrNoCRLSign = errors.New("its key usage leaves out cRLSign")

// IssuedBy reports whether cert names ca as its issuer, and has its signature.
func IssuedBy(cert, ca *x509.Certificate) bool {
	return SameName(cert.RawIssuer, ca.RawSubject) && SignedBy(cert, ca)
}

// IsRoot reports whether cert names itself as its issuer. Trust in a root does not rest
// on its signature, which may be of any algorithm, however old; but see FalselySigned.
func IsRoot(cert *x509.Certificate) bool {
	return SameName(cert.RawIssuer, cert.RawSubject) && (PointsAt(cert, cert) || SignedBy(cert, cert))
}

// FalselySigned reports whether a root's signature can be checked, and is not its key's.
// OpenSSL passes over that unless it is asked to check, and Puppet's agents ask.
func FalselySigned(root *x509.Certificate) bool {
	return Unverifiable(root) == nil && !WeakKey(root) && !SignedBy(root, root)
}

// IsCA reports whether OpenSSL lets cert issue others. A root may do without basic constraints.
func IsCA(cert *x509.Certificate) bool {
	return cert.IsCA || !cert.BasicConstraintsValid && (cert.Version < 3 || cert.KeyUsage&x509.KeyUsageCertSign != 0) && IsRoot(cert)
}

// PointsAt reports whether the authority key identifier of cert fits ca. Puppet Server
// puts the serial of its CA there. Go ignores that, but OpenSSL and Java then take no other
// certificate of that CA, even for the same key.
func PointsAt(cert, ca *x509.Certificate) bool {
	var id struct {
		Key    []byte        `asn1:"optional,tag:0"`
		Issuer asn1.RawValue `asn1:"optional,tag:1"`
		Serial *big.Int      `asn1:"optional,tag:2"`
	}
	if _, err := asn1.Unmarshal(extensionValue(cert, oidAuthorityKeyID), &id); err != nil {
		return true
	}
	var issuer asn1.RawValue
	_, noIssuer := asn1.Unmarshal(id.Issuer.Bytes, &issuer)
	return (id.Key == nil || ca.SubjectKeyId == nil || bytes.Equal(id.Key, ca.SubjectKeyId)) &&
		(id.Serial == nil || id.Serial.Cmp(ca.SerialNumber) == 0) &&
		(noIssuer != nil || SameName(issuer.Bytes, ca.RawIssuer))
}

// VerifyPath checks a leaf, and the CAs that follow it in path, for a purpose at a time.
// The caller trusts the last. It takes what OpenSSL takes, and does not look at CRLs.
func VerifyPath(path []*x509.Certificate, purpose x509.ExtKeyUsage, now time.Time) error {
	if len(path) < 2 {
		return x509.UnknownAuthorityError{Cert: path[0]}
	}
	if SignedWithSHA1(path[0]) {
		return x509.InsecureAlgorithmError(x509.SHA1WithRSA)
	}
	if path[0].SerialNumber.Sign() < 0 {
		return errors.New("its serial is negative, so no CRL of fleetpki could revoke it")
	}
	for i, cert := range path[:len(path)-1] {
		if !IssuedBy(cert, path[i+1]) {
			return x509.UnknownAuthorityError{Cert: cert}
		}
	}
	return checkPath(path, purpose, now)
}

// checkPath is VerifyPath without the signatures.
func checkPath(path []*x509.Certificate, purpose x509.ExtKeyUsage, now time.Time) error {
	for i, cert := range path {
		err := CheckUse(cert, purpose, now)
		if err == nil && i > 0 {
			err = checkParent(cert, i-1, i == len(path)-1)
		}
		if err == nil {
			err = constraints(path[i+1:]).check(cert)
		}
		if err != nil && i > 0 {
			return fmt.Errorf("the CA %q: %w", cert.Subject.CommonName, err)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// CheckUse checks what one certificate says of itself: its dates, its purposes and its critical extensions.
func CheckUse(cert *x509.Certificate, purpose x509.ExtKeyUsage, now time.Time) error {
	invalid := func(reason x509.InvalidReason, detail string) error {
		return x509.CertificateInvalidError{Cert: cert, Reason: reason, Detail: detail}
	}
	limited := len(cert.ExtKeyUsage)+len(cert.UnknownExtKeyUsage) > 0 && !slices.Contains(cert.ExtKeyUsage, x509.ExtKeyUsageAny)
	switch {
	case now.Before(cert.NotBefore):
		return invalid(x509.Expired, "it begins at "+cert.NotBefore.Format(time.RFC3339))
	case now.After(cert.NotAfter):
		return invalid(x509.Expired, "it ended at "+cert.NotAfter.Format(time.RFC3339))
	case limited && purpose != x509.ExtKeyUsageAny && !slices.Contains(cert.ExtKeyUsage, purpose):
		return invalid(x509.IncompatibleUsage, "")
	}
	for _, oid := range cert.UnhandledCriticalExtensions {
		if !oid.Equal(oidNameConstraints) {
			return fmt.Errorf("it has the critical extension %s, which clients do not know", oid)
		}
	}
	return nil
}

// checkParent checks a CA that has so many other CAs between itself and the leaf.
func checkParent(ca *x509.Certificate, between int, last bool) error {
	switch {
	case !ca.IsCA && (!last || !IsCA(ca)), ca.KeyUsage != 0 && ca.KeyUsage&x509.KeyUsageCertSign == 0:
		return x509.CertificateInvalidError{Cert: ca, Reason: x509.NotAuthorizedToSign}
	case (ca.MaxPathLen > 0 || ca.MaxPathLenZero) && between > ca.MaxPathLen:
		return x509.CertificateInvalidError{Cert: ca, Reason: x509.TooManyIntermediates}
	default:
		return nil
	}
}

// CheckIssuer says why clients would refuse what a CA of the chain issues to
// server, or to a caller. Nothing is signed for it.
func (c *Chain) CheckIssuer(issuer *x509.Certificate, server Subject, now time.Time) error {
	path := c.Path(issuer)
	if _, err := schemeOf(issuer); err != nil {
		return err
	}
	leaf, err := leafTemplate(server, Server, path)
	if err != nil {
		return err
	}
	leaf.NotAfter = now
	for _, purpose := range []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth} {
		if err := checkPath(append([]*x509.Certificate{leaf}, path...), purpose, now); err != nil {
			return err
		}
	}
	if !SignsCRLs(issuer) && !IsRoot(issuer) {
		return ErrNoCRLSign
	}
	return nil
}

// SignsCRLs reports whether OpenSSL takes a CRL from a CA.
func SignsCRLs(ca *x509.Certificate) bool {
	return ca.KeyUsage == 0 || ca.KeyUsage&x509.KeyUsageCRLSign != 0
}

// WeakKey reports whether current clients refuse every path through a CA, for the size of its key.
func WeakKey(ca *x509.Certificate) bool {
	key, isRSA := publicKey(ca).(*rsa.PublicKey)
	return isRSA && key.N.BitLen() < minRSABits
}
