package ca

import (
	"crypto/x509"
	"time"
)

// RenewalDue reports whether cert comes from another CA than issuer, which signs
// now; or has passed the middle of its life, and a new one would last longer.
// The second half is the margin for outages.
func RenewalDue(cert, issuer *x509.Certificate, now time.Time) bool {
	if !IssuedBy(cert, issuer) {
		return true
	}
	signed := cert.NotBefore.Add(Backdate)
	return now.After(signed.Add(cert.NotAfter.Sub(signed)/2)) && issuer.NotAfter.After(cert.NotAfter)
}
