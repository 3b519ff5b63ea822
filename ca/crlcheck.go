package ca

import (
	"bytes"
	"cmp"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/crypto/cryptobyte"
	tags "golang.org/x/crypto/cryptobyte/asn1"
)

// crlSkew is how far in their future agents let a CRL begin.
const crlSkew = 5 * time.Minute

var oidDeltaCRL = asn1.ObjectIdentifier{2, 5, 29, 27}

// CheckCRL refuses a CRL from elsewhere that would stop the fleet if it were
// served with this chain. Its errors complete the sentence "The CRL ...".
func (c *Chain) CheckCRL(crl *x509.RevocationList, now time.Time) error {
	issuer := c.IssuerOfCRL(crl)
	switch {
	case issuer == nil:
		return errors.New("was not signed by a CA of the chain; leave it out")
	case slices.ContainsFunc(crl.Extensions, func(e pkix.Extension) bool { return e.Id.Equal(oidDeltaCRL) }):
		return errors.New("is a delta CRL; send a full one")
	case crl.ThisUpdate.After(now.Add(crlSkew)):
		return fmt.Errorf("is not valid until %s; check the clocks, or send it then", crl.ThisUpdate.Format(time.RFC3339))
	case !crl.NextUpdate.After(now):
		return errors.New("has expired or has no end date; have its CA sign a new one")
	}
	if cert := c.RevokedCA(crl, issuer); cert != nil {
		return fmt.Errorf("revokes %q, a CA of this chain; replace that CA first", cert.Subject.CommonName)
	}
	return c.checkScope(crl, issuer)
}

// RevokedCA returns a CA of the chain that crl revokes, or nil. issuer is the CA that signed crl.
func (c *Chain) RevokedCA(crl *x509.RevocationList, issuer *x509.Certificate) *x509.Certificate {
	return c.find(func(ca *x509.Certificate) bool { return Lists(crl, ca) && IssuedBy(ca, issuer) })
}

// Lists reports whether crl has the serial of cert. The caller sees that both have one issuer.
func Lists(crl *x509.RevocationList, cert *x509.Certificate) bool {
	return slices.ContainsFunc(crl.RevokedCertificateEntries, func(entry x509.RevocationListEntry) bool {
		return entry.SerialNumber.Cmp(cert.SerialNumber) == 0
	})
}

// CompareCRLs orders two lists of one CA by age: by number, or by date where one has no number.
// Of two with one date, that with a number is the later; see RevokeCAs.
func CompareCRLs(a, b *x509.RevocationList) int {
	switch byDate := a.ThisUpdate.Compare(b.ThisUpdate); {
	case a.Number != nil && b.Number != nil:
		return a.Number.Cmp(b.Number)
	case a.Number != nil:
		return cmp.Or(byDate, 1)
	case b.Number != nil:
		return cmp.Or(byDate, -1)
	default:
		return byDate
	}
}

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

var errMalformedCRL = errors.New("malformed CRL")

// OutlineCRL reads the issuer, number and dates of a CRL, and counts its entries
// without decoding them, which for a long list costs as much as signing it.
func OutlineCRL(der []byte) (outline *x509.RevocationList, entries int, err error) {
	kept, signature, listed, ok := splitCRL(der)
	for ; ok && !listed.Empty(); entries++ {
		ok = listed.SkipASN1(tags.SEQUENCE)
	}
	if !ok {
		return nil, 0, errMalformedCRL
	}
	var short cryptobyte.Builder
	short.AddASN1(tags.SEQUENCE, func(b *cryptobyte.Builder) {
		b.AddASN1(tags.SEQUENCE, func(b *cryptobyte.Builder) { b.AddBytes(kept) })
		b.AddBytes(signature)
	})
	shortDER, err := short.Bytes()
	if err != nil {
		return nil, 0, err
	}
	parsed, err := ParseCRL(shortDER)
	if err != nil {
		return nil, 0, err
	}
	return &x509.RevocationList{Raw: der, Issuer: parsed.Issuer, Number: parsed.Number, ThisUpdate: parsed.ThisUpdate, NextUpdate: parsed.NextUpdate}, entries, nil
}

// splitCRL returns the fields of a TBSCertList but for its entries, the signature with its algorithm, and
// the entries. Those are the third sequence, after the algorithm and the issuer (RFC 5280, section 5.1).
func splitCRL(der cryptobyte.String) (kept []byte, signature, entries cryptobyte.String, ok bool) {
	var fields cryptobyte.String
	if !der.ReadASN1(&signature, tags.SEQUENCE) || !signature.ReadASN1(&fields, tags.SEQUENCE) {
		return nil, nil, nil, false
	}
	for sequences := 0; !fields.Empty(); {
		var field cryptobyte.String
		var tag tags.Tag
		if !fields.ReadAnyASN1Element(&field, &tag) {
			return nil, nil, nil, false
		}
		if tag == tags.SEQUENCE {
			sequences++
		}
		if tag != tags.SEQUENCE || sequences != 3 {
			kept = append(kept, field...)
		} else if !field.ReadASN1(&entries, tags.SEQUENCE) {
			return nil, nil, nil, false
		}
	}
	return kept, signature, entries, true
}
