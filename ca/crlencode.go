package ca

import (
	"crypto/x509"
	encoding "encoding/asn1"
	"errors"
	"iter"
	"math/big"
	"time"

	"golang.org/x/crypto/cryptobyte"
	"golang.org/x/crypto/cryptobyte/asn1"
)

var (
	oidCRLNumber  = encoding.ObjectIdentifier{2, 5, 29, 20}
	oidReasonCode = encoding.ObjectIdentifier{2, 5, 29, 21}
)

// unsignedCRL is a TBSCertList (RFC 5280, section 5.1). It encodes to the same bytes
// as x509.CreateRevocationList, which reflects on each entry, and for a long list takes
// more than twice as long.
type unsignedCRL struct {
	number                 *big.Int
	thisUpdate, nextUpdate time.Time
	entries                iter.Seq[Revoked]
}

func (i *Issuer) signList(list unsignedCRL) ([]byte, error) {
	s, err := i.scheme()
	if err != nil {
		return nil, err
	}
	signed, err := list.encode(i.cert, s)
	if err != nil {
		return nil, err
	}
	return i.seal(signed)
}

func (l unsignedCRL) encode(issuer *x509.Certificate, s scheme) ([]byte, error) {
	// The number has at most 20 octets, of which the first bit is the sign.
	if l.number.BitLen() >= 20*8 {
		return nil, errors.New("its number has reached the limit of 20 octets")
	}
	var entryList, b cryptobyte.Builder
	for r := range l.entries {
		addEntry(&entryList, r)
	}
	entries, err := entryList.Bytes()
	if err != nil {
		return nil, err
	}
	keyID := issuer.SubjectKeyId
	if len(keyID) == 0 { // An old CA may have none.
		keyID = keyIdentifier(issuer.RawSubjectPublicKeyInfo)
	}
	b.AddASN1(asn1.SEQUENCE, func(b *cryptobyte.Builder) {
		b.AddASN1Int64(1) // version 2
		s.add(b)
		b.AddBytes(issuer.RawSubject)
		addTime(b, l.thisUpdate)
		addTime(b, l.nextUpdate)
		if len(entries) > 0 {
			b.AddASN1(asn1.SEQUENCE, func(b *cryptobyte.Builder) { b.AddBytes(entries) })
		}
		b.AddASN1(asn1.Tag(0).Constructed().ContextSpecific(), func(b *cryptobyte.Builder) {
			b.AddASN1(asn1.SEQUENCE, func(b *cryptobyte.Builder) {
				addExtension(b, oidAuthorityKeyID, func(b *cryptobyte.Builder) {
					b.AddASN1(asn1.SEQUENCE, func(b *cryptobyte.Builder) {
						b.AddASN1(asn1.Tag(0).ContextSpecific(), func(b *cryptobyte.Builder) { b.AddBytes(keyID) })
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
	b.AddASN1(asn1.SEQUENCE, func(b *cryptobyte.Builder) {
		b.AddASN1BigInt(r.Serial)
		addTime(b, r.Time)
		if r.Reason != 0 {
			b.AddASN1(asn1.SEQUENCE, func(b *cryptobyte.Builder) {
				addExtension(b, oidReasonCode, func(b *cryptobyte.Builder) { b.AddASN1Enum(int64(r.Reason)) })
			})
		}
	})
}

func addExtension(b *cryptobyte.Builder, oid encoding.ObjectIdentifier, value cryptobyte.BuilderContinuation) {
	b.AddASN1(asn1.SEQUENCE, func(b *cryptobyte.Builder) {
		b.AddASN1ObjectIdentifier(oid)
		b.AddASN1(asn1.OCTET_STRING, value)
	})
}

func addTime(b *cryptobyte.Builder, t time.Time) {
	if t = t.UTC(); t.Year() >= 1950 && t.Year() < 2050 {
		b.AddASN1UTCTime(t)
	} else {
		b.AddASN1GeneralizedTime(t)
	}
}
