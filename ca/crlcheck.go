package ca

import (
	"cmp"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"errors"
	"fmt"
	"slices"
	"time"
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
