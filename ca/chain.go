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
}

// ParseChain reads a PEM bundle in any order, and refuses one that is not whole.
func ParseChain(bundle []byte) (*Chain, error) {
	certs, err := ParseCertificates(bundle)
	if err != nil {
		return nil, err
	}
	c := &Chain{certs: certs}
	for _, cert := range certs {
		switch {
		case !cert.IsCA:
			return nil, fmt.Errorf("the bundle holds %q, which is not a CA; remove it", cert.Subject.CommonName)
		case !isSelfSigned(cert):
		case c.root == nil:
			c.root = cert
		case !SameKey(c.root.PublicKey, cert.PublicKey):
			return nil, fmt.Errorf("the bundle has two roots, %q and %q; keep the one that the fleet hangs on", c.root.Subject.CommonName, cert.Subject.CommonName)
		}
	}
	for _, cert := range certs {
		if path := c.Path(cert); !isSelfSigned(path[len(path)-1]) {
			top := path[len(path)-1]
			return nil, fmt.Errorf("the bundle lacks %q, the issuer of %q; append that certificate", top.Issuer.CommonName, top.Subject.CommonName)
		}
	}
	return c, nil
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
	return c.find(func(ca *x509.Certificate) bool {
		return ca.CheckSignature(crl.SignatureAlgorithm, crl.RawTBSRevocationList, crl.Signature) == nil
	})
}

func (c *Chain) find(match func(*x509.Certificate) bool) *x509.Certificate {
	if i := slices.IndexFunc(c.certs, match); i >= 0 {
		return c.certs[i]
	}
	return nil
}

// Path returns cert and then its issuers, as far up as the chain has them.
func (c *Chain) Path(cert *x509.Certificate) []*x509.Certificate {
	path := []*x509.Certificate{cert}
	for !isSelfSigned(cert) && len(path) <= len(c.certs) {
		if cert = c.IssuerOf(cert); cert == nil {
			break
		}
		path = append(path, cert)
	}
	return path
}

// IssuedBy reports whether ca's key signed cert. It takes SHA-1, unlike
// CheckSignatureFrom: old Puppet CAs signed with it.
func IssuedBy(cert, ca *x509.Certificate) bool {
	return bytes.Equal(cert.RawIssuer, ca.RawSubject) &&
		ca.CheckSignature(cert.SignatureAlgorithm, cert.RawTBSCertificate, cert.Signature) == nil
}

func isSelfSigned(cert *x509.Certificate) bool { return IssuedBy(cert, cert) }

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
