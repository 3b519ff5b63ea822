package ca

import (
	"bytes"
	"crypto/sha256"
	"crypto/x509"
	"encoding/hex"
	"fmt"
	"slices"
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
