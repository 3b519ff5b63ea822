package ca

import (
	"crypto"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"time"
)

// NewRoot makes a self-signed CA.
func NewRoot(name string, key crypto.Signer, now time.Time, ttl time.Duration) (*Issuer, error) {
	template := caTemplate(name, key.Public())
	cert, err := newIssuer(template, key).sign(template, now, ttl)
	if err != nil {
		return nil, err
	}
	return newIssuer(cert, key), nil
}

// NewIntermediate makes a CA under i that can sign leaves and no further CAs.
func (i *Issuer) NewIntermediate(name string, key crypto.Signer, now time.Time, ttl time.Duration) (*Issuer, error) {
	cert, err := i.SignIntermediate(name, key.Public(), now, ttl)
	if err != nil {
		return nil, err
	}
	return newIssuer(cert, key), nil
}

// SignIntermediate is NewIntermediate for a key that is elsewhere.
func (i *Issuer) SignIntermediate(name string, key crypto.PublicKey, now time.Time, ttl time.Duration) (*x509.Certificate, error) {
	return i.SignReplacement(i.cert, name, key, now, ttl)
}

// SignReplacement is SignIntermediate for a CA that is to take the place of old. It keeps the name constraints of old.
func (i *Issuer) SignReplacement(old *x509.Certificate, name string, key crypto.PublicKey, now time.Time, ttl time.Duration) (*x509.Certificate, error) {
	if i.cert.MaxPathLenZero {
		return nil, fmt.Errorf("%w: clients would refuse a CA under %q; sign with the root", ErrNotAllowed, i.cert.Subject.CommonName)
	}
	template := caTemplate(name, key)
	template.MaxPathLenZero = true
	template.ExtraExtensions = extensionsOf(old, oidNameConstraints)
	if err := i.path.fit(template); err != nil {
		return nil, err
	}
	return i.sign(template, now, ttl)
}

func caTemplate(name string, key crypto.PublicKey) *x509.Certificate {
	return &x509.Certificate{
		Subject:               pkix.Name{CommonName: name},
		PublicKey:             key,
		KeyUsage:              x509.KeyUsageCertSign | x509.KeyUsageCRLSign | x509.KeyUsageDigitalSignature,
		BasicConstraintsValid: true,
		IsCA:                  true,
	}
}
