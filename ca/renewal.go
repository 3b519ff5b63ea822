package ca

import (
	"crypto/x509"
	"time"
)

// RenewalDue reports whether cert has passed the middle of its life, and a new
// one from issuer would last longer. The second half is the margin for outages.
func RenewalDue(cert, issuer *x509.Certificate, now time.Time) bool {
	signed := cert.NotBefore.Add(Backdate)
	return now.After(signed.Add(cert.NotAfter.Sub(signed)/2)) && issuer.NotAfter.After(cert.NotAfter)
}
