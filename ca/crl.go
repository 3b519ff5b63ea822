package ca

import (
	"crypto/x509"
	"fmt"
	"iter"
	"math/big"
	"slices"
	"time"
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
// has been on one list after its end, as RFC 5280 asks. One that has yet to end
// stays, whatever the date of previous. The list is in the order of the serials,
// and of repeats the first counts.
//
// A root's list lasts as long as the root, whose key may be offline.
func (i *Issuer) SignCRL(revoked []Revoked, previous *x509.RevocationList, now time.Time) ([]byte, error) {
	return i.signCRLFrom(now.Add(-Backdate), revoked, previous, now)
}

func (i *Issuer) signCRLFrom(thisUpdate time.Time, revoked []Revoked, previous *x509.RevocationList, now time.Time) ([]byte, error) {
	// Following the clock keeps numbers growing even after a restore.
	list := unsignedCRL{number: big.NewInt(now.UnixMilli()), thisUpdate: thisUpdate, nextUpdate: now.Add(crlLifetime)}
	if IsRoot(i.cert) && i.cert.NotAfter.After(list.nextUpdate) {
		list.nextUpdate = i.cert.NotAfter
	}
	if previous != nil && previous.Number != nil && previous.Number.Cmp(list.number) >= 0 {
		list.number.Add(previous.Number, big.NewInt(1))
	}
	list.entries = crlEntries(revoked, previous, list.thisUpdate)
	der, err := i.signList(list)
	if err != nil {
		return nil, fmt.Errorf("sign the CRL of %q: %w", i.cert.Subject.CommonName, err)
	}
	return der, nil
}

func crlEntries(revoked []Revoked, previous *x509.RevocationList, thisUpdate time.Time) iter.Seq[Revoked] {
	bySerial := func(a, b Revoked) int { return a.Serial.Cmp(b.Serial) }
	if !slices.IsSortedFunc(revoked, bySerial) {
		revoked = slices.SortedStableFunc(slices.Values(revoked), bySerial)
	}
	return func(yield func(Revoked) bool) {
		var last *big.Int
		for _, r := range revoked {
			expired := previous != nil && !r.NotAfter.IsZero() && r.NotAfter.Before(previous.ThisUpdate) && r.NotAfter.Before(thisUpdate)
			if expired || last != nil && last.Cmp(r.Serial) == 0 {
				continue
			}
			// A list cannot know of anything after its own date, and a reader whose
			// clock is behind may take a later revocation as not yet in force.
			if r.Time.After(thisUpdate) {
				r.Time = thisUpdate
			}
			if last = r.Serial; !yield(r) {
				return
			}
		}
	}
}

// CRLDue reports whether crl should be signed again although nothing was revoked.
// That includes one that is not valid yet, because the clock was ahead when it was signed.
func CRLDue(crl *x509.RevocationList, now time.Time) bool {
	return now.Before(crl.ThisUpdate) || now.After(crl.ThisUpdate.Add(crlRefresh)) || now.After(crl.NextUpdate.Add(-crlRefresh))
}
