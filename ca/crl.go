package ca

import (
	"crypto/x509"
	"fmt"
	"math/big"
	"slices"
	"time"

	"github.com/smallstep/certificates/cas/apiv1"
	"github.com/smallstep/certificates/cas/softcas"
)

const (
	// crlLifetime is long because Puppet 7 never refreshes a CRL, and an agent
	// whose CRL has expired cannot fetch another.
	crlLifetime = 5 * 365 * 24 * time.Hour
	// crlRefresh keeps the CRL that a new agent fetches good for nearly its whole lifetime.
	crlRefresh = 30 * 24 * time.Hour
)

// Revoked is a revoked certificate.
type Revoked struct {
	Serial *big.Int
	Time   time.Time
	// Reason is an RFC 5280 reason code.
	Reason int
	// NotAfter is when the certificate ends, or zero if that is unknown.
	NotAfter time.Time
}

// SignCRL signs the list that follows previous, which is nil for the first. It
// leaves out certificates that had expired before previous was signed: each then
// has been on one list after its end, as RFC 5280 asks. The list is in the order
// of the serials, and of repeats the first counts.
//
// A root's list lasts as long as the root, whose key may be offline.
func (i *Issuer) SignCRL(revoked []Revoked, previous *x509.RevocationList, now time.Time) ([]byte, error) {
	list := &x509.RevocationList{
		SignatureAlgorithm: i.signatureAlgorithm(),
		// Following the clock keeps numbers growing even after a restore.
		Number:     big.NewInt(now.UnixMilli()),
		ThisUpdate: now.Add(-Backdate),
		NextUpdate: now.Add(crlLifetime),
	}
	if isSelfSigned(i.cert) && i.cert.NotAfter.After(list.NextUpdate) {
		list.NextUpdate = i.cert.NotAfter
	}
	if previous != nil && previous.Number != nil && previous.Number.Cmp(list.Number) >= 0 {
		list.Number.Add(previous.Number, big.NewInt(1))
	}
	list.RevokedCertificateEntries = crlEntries(revoked, previous, list.ThisUpdate)
	signed, err := i.crlSigner().CreateCRL(&apiv1.CreateCRLRequest{RevocationList: list})
	if err != nil {
		return nil, fmt.Errorf("sign the CRL of %q: %w", i.cert.Subject.CommonName, err)
	}
	return signed.CRL, nil
}

func crlEntries(revoked []Revoked, previous *x509.RevocationList, thisUpdate time.Time) []x509.RevocationListEntry {
	bySerial := func(a, b Revoked) int { return a.Serial.Cmp(b.Serial) }
	if !slices.IsSortedFunc(revoked, bySerial) {
		revoked = slices.SortedStableFunc(slices.Values(revoked), bySerial)
	}
	entries := make([]x509.RevocationListEntry, 0, len(revoked))
	for _, r := range revoked {
		expired := previous != nil && !r.NotAfter.IsZero() && r.NotAfter.Before(previous.ThisUpdate)
		if expired || len(entries) > 0 && entries[len(entries)-1].SerialNumber.Cmp(r.Serial) == 0 {
			continue
		}
		// A list cannot know of anything after its own date, and a reader whose
		// clock is behind may take a later revocation as not yet in force.
		if r.Time.After(thisUpdate) {
			r.Time = thisUpdate
		}
		entries = append(entries, x509.RevocationListEntry{SerialNumber: r.Serial, RevocationTime: r.Time, ReasonCode: r.Reason})
	}
	return entries
}

// crlSigner supplies the key usage and key identifier that Go demands of a CRL's
// issuer. An old CA may have neither, and OpenSSL asks for neither.
func (i *Issuer) crlSigner() *softcas.SoftCAS {
	cert := *i.cert
	cert.KeyUsage |= x509.KeyUsageCRLSign
	if len(cert.SubjectKeyId) == 0 {
		cert.SubjectKeyId = keyIdentifier(cert.RawSubjectPublicKeyInfo)
	}
	return newIssuer(&cert, i.cas.Signer).cas
}

// CRLDue reports whether crl should be signed again although nothing was revoked.
func CRLDue(crl *x509.RevocationList, now time.Time) bool {
	return now.After(crl.ThisUpdate.Add(crlRefresh)) || now.After(crl.NextUpdate.Add(-crlRefresh))
}
