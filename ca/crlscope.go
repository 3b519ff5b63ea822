package ca

import (
	"bytes"
	"crypto/x509"
	"encoding/asn1"
	"fmt"
	"slices"
)

var (
	oidIssuingPoint       = asn1.ObjectIdentifier{2, 5, 29, 28}
	oidDistributionPoints = asn1.ObjectIdentifier{2, 5, 29, 31}
)

// CheckScope refuses a CRL that OpenSSL would not take for the CAs of the chain that its
// issuer signed. Its errors complete the sentence "The CRL ...".
func (c *Chain) CheckScope(crl *x509.RevocationList) error {
	return c.checkScope(crl, c.IssuerOfCRL(crl))
}

func (c *Chain) checkScope(crl *x509.RevocationList, issuer *x509.Certificate) error {
	for _, extension := range crl.Extensions {
		if !extension.Id.Equal(oidIssuingPoint) {
			if extension.Critical && !extension.Id.Equal(oidAuthorityKeyID) {
				return fmt.Errorf("has the critical extension %s, which agents do not know; have its CA sign one without it", extension.Id)
			}
			continue
		}
		for _, cert := range c.certs {
			if c.parents[cert] == issuer && !covers(extension.Value, cert) {
				return fmt.Errorf("has an issuing distribution point that leaves out %q, so agents would find no CRL for that CA; have its CA sign one without that extension", cert.Subject.CommonName)
			}
		}
	}
	return nil
}

// covers reports whether a CRL with an issuing distribution point (RFC 5280, section 5.2.5) says all about a CA.
func covers(issuingPoint []byte, ca *x509.Certificate) bool {
	const pointName, onlyCAs = 0, 2
	var fields []asn1.RawValue
	if _, err := asn1.Unmarshal(issuingPoint, &fields); err != nil {
		return false
	}
	for _, field := range fields {
		if field.Tag == onlyCAs {
			continue
		}
		var names []asn1.RawValue
		_, err := asn1.UnmarshalWithParams(field.Bytes, &names, "tag:0")
		named := func(name asn1.RawValue) bool {
			return bytes.Contains(extensionValue(ca, oidDistributionPoints), name.FullBytes)
		}
		if field.Tag != pointName || err != nil || !slices.ContainsFunc(names, named) {
			return false
		}
	}
	return true
}
