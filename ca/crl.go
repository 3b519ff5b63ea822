package ca

import (
	"crypto/x509"
	"encoding/asn1"
	"errors"
	"fmt"
	"iter"
	"math/big"
	"slices"
	"strings"
	"time"

	"golang.org/x/crypto/cryptobyte"
	tags "golang.org/x/crypto/cryptobyte/asn1"
)

const (
	// CRLLifetime is that of SignCRL's lists. It is long because Puppet 7 never refreshes
	// a CRL, and an agent whose CRL has expired cannot fetch another.
	CRLLifetime = 5 * 365 * 24 * time.Hour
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
	return i.SignCRLUntil(revoked, previous, now, i.usualCRLEnd(now))
}

// SignCRLUntil is SignCRL for a list that ends at nextUpdate, even a root's.
func (i *Issuer) SignCRLUntil(revoked []Revoked, previous *x509.RevocationList, now, nextUpdate time.Time) ([]byte, error) {
	return i.signCRLBetween(now.Add(-Backdate), nextUpdate, revoked, previous, now)
}

func (i *Issuer) usualCRLEnd(now time.Time) time.Time {
	end := now.Add(CRLLifetime)
	if IsRoot(i.cert) && i.cert.NotAfter.After(end) {
		return i.cert.NotAfter
	}
	return end
}

func (i *Issuer) signCRLBetween(thisUpdate, nextUpdate time.Time, revoked []Revoked, previous *x509.RevocationList, now time.Time) ([]byte, error) {
	entries, err := encodeEntries(crlEntries(revoked, previous, thisUpdate))
	if err != nil {
		return nil, fmt.Errorf("sign the CRL of %q: %w", i.cert.Subject.CommonName, err)
	}
	return i.signList(unsignedCRL{nextNumber(previous, now), thisUpdate, nextUpdate, [][]byte{entries}})
}

// nextNumber follows the clock, which keeps numbers growing even after a restore.
func nextNumber(previous *x509.RevocationList, now time.Time) *big.Int {
	number := big.NewInt(now.UnixMilli())
	if previous != nil && previous.Number != nil && previous.Number.Cmp(number) >= 0 {
		number.Add(previous.Number, big.NewInt(1))
	}
	return number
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

// CRLDue reports whether a list from SignCRL should be signed again although nothing was revoked.
// That includes one that is not valid yet, because the clock was ahead when it was signed.
func CRLDue(crl *x509.RevocationList, now time.Time) bool {
	return now.Before(crl.ThisUpdate) || now.After(crl.ThisUpdate.Add(crlRefresh)) || now.After(crl.NextUpdate.Add(-crlRefresh))
}

// CRLDueFor is CRLDue for a list that was signed to last for ttl. It is due after a quarter of that,
// so that whoever fetches it can rely on most of its life, and also if a clock that was ahead made it last longer.
func CRLDueFor(crl *x509.RevocationList, now time.Time, ttl time.Duration) bool {
	left := crl.NextUpdate.Sub(now)
	return now.Before(crl.ThisUpdate) || left < ttl-min(ttl/4, crlRefresh) || left-Backdate > ttl
}

// ResignCRL signs a list with the entries of previous.
func (i *Issuer) ResignCRL(previous *x509.RevocationList, now time.Time) ([]byte, error) {
	return i.RevokeCAs(previous, now)
}

// RevokeCAs signs a list with the entries of previous, and with these CAs as superseded.
func (i *Issuer) RevokeCAs(previous *x509.RevocationList, now time.Time, cas ...*x509.Certificate) ([]byte, error) {
	const superseded = 4 // The reason code of RFC 5280.
	var revoked []Revoked
	for _, entry := range previous.RevokedCertificateEntries {
		revoked = append(revoked, Revoked{Serial: entry.SerialNumber, Time: entry.RevocationTime, Reason: entry.ReasonCode})
	}
	for _, cert := range cas {
		revoked = append(revoked, Revoked{Serial: cert.SerialNumber, Time: now, Reason: superseded})
	}
	// A root's own tools may write lists without numbers, which only their dates put in order.
	// So this one is not dated back past previous.
	thisUpdate := now.Add(-Backdate)
	if previous.ThisUpdate.After(thisUpdate) && !previous.ThisUpdate.After(now) {
		thisUpdate = previous.ThisUpdate
	}
	return i.signCRLBetween(thisUpdate, i.usualCRLEnd(now), revoked, previous, now)
}

// ListSerials names certificates by their serials in hexadecimal, for whoever is to revoke them.
func ListSerials(certs []*x509.Certificate) string {
	serials := make([]string, len(certs))
	for i, cert := range certs {
		serials[i] = fmt.Sprintf("%X", cert.SerialNumber.Bytes())
	}
	return strings.Join(serials, " and ")
}

var (
	oidCRLNumber  = asn1.ObjectIdentifier{2, 5, 29, 20}
	oidReasonCode = asn1.ObjectIdentifier{2, 5, 29, 21}
)

// unsignedCRL is a TBSCertList (RFC 5280, section 5.1). It encodes to the same bytes
// as x509.CreateRevocationList, which reflects on each entry, and for a long list takes
// more than twice as long.
type unsignedCRL struct {
	number                 *big.Int
	thisUpdate, nextUpdate time.Time
	// entries are in DER, in any number of stretches.
	entries [][]byte
}

func (i *Issuer) signList(list unsignedCRL) (der []byte, err error) {
	s, err := i.scheme()
	if err == nil {
		der, err = list.encode(i.cert, s)
	}
	if err == nil {
		der, err = i.seal(der)
	}
	if err != nil {
		return nil, fmt.Errorf("sign the CRL of %q: %w", i.cert.Subject.CommonName, err)
	}
	return der, nil
}

func encodeEntries(entries iter.Seq[Revoked]) ([]byte, error) {
	var b cryptobyte.Builder
	for r := range entries {
		addEntry(&b, r)
	}
	return b.Bytes()
}

func (l unsignedCRL) encode(issuer *x509.Certificate, s scheme) ([]byte, error) {
	// The number has at most 20 octets, of which the first bit is the sign.
	if l.number.BitLen() >= 20*8 {
		return nil, errors.New("its number has reached the limit of 20 octets")
	}
	size := 0
	for _, stretch := range l.entries {
		size += len(stretch)
	}
	const otherFields = 512
	b := cryptobyte.NewBuilder(make([]byte, 0, size+len(issuer.RawSubject)+otherFields))
	keyID := issuer.SubjectKeyId
	if len(keyID) == 0 { // An old CA may have none.
		keyID = keyIdentifier(issuer.RawSubjectPublicKeyInfo)
	}
	b.AddASN1(tags.SEQUENCE, func(b *cryptobyte.Builder) {
		b.AddASN1Int64(1) // version 2
		s.add(b)
		b.AddBytes(issuer.RawSubject)
		addTime(b, l.thisUpdate)
		addTime(b, l.nextUpdate)
		if size > 0 {
			b.AddASN1(tags.SEQUENCE, func(b *cryptobyte.Builder) {
				for _, stretch := range l.entries {
					b.AddBytes(stretch)
				}
			})
		}
		b.AddASN1(tags.Tag(0).Constructed().ContextSpecific(), func(b *cryptobyte.Builder) {
			b.AddASN1(tags.SEQUENCE, func(b *cryptobyte.Builder) {
				addExtension(b, oidAuthorityKeyID, func(b *cryptobyte.Builder) {
					b.AddASN1(tags.SEQUENCE, func(b *cryptobyte.Builder) {
						b.AddASN1(tags.Tag(0).ContextSpecific(), func(b *cryptobyte.Builder) { b.AddBytes(keyID) })
					})
				})
				addExtension(b, oidCRLNumber, func(b *cryptobyte.Builder) { b.AddASN1BigInt(l.number) })
			})
		})
	})
	return b.Bytes()
}

func addEntry(b *cryptobyte.Builder, r Revoked) {
	if r.Time.IsZero() {
		b.SetError(errors.New("a revocation has no time"))
	}
	b.AddASN1(tags.SEQUENCE, func(b *cryptobyte.Builder) {
		b.AddASN1BigInt(r.Serial)
		addTime(b, r.Time)
		if r.Reason != 0 {
			b.AddASN1(tags.SEQUENCE, func(b *cryptobyte.Builder) {
				addExtension(b, oidReasonCode, func(b *cryptobyte.Builder) { b.AddASN1Enum(int64(r.Reason)) })
			})
		}
	})
}

func addExtension(b *cryptobyte.Builder, oid asn1.ObjectIdentifier, value cryptobyte.BuilderContinuation) {
	b.AddASN1(tags.SEQUENCE, func(b *cryptobyte.Builder) {
		b.AddASN1ObjectIdentifier(oid)
		b.AddASN1(tags.OCTET_STRING, value)
	})
}

func addTime(b *cryptobyte.Builder, t time.Time) {
	if t = t.UTC(); t.Year() >= 1950 && t.Year() < 2050 {
		b.AddASN1UTCTime(t)
	} else {
		b.AddASN1GeneralizedTime(t)
	}
}
