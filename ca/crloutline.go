package ca

import (
	"crypto/x509"
	"errors"

	"golang.org/x/crypto/cryptobyte"
	"golang.org/x/crypto/cryptobyte/asn1"
)

var errMalformedCRL = errors.New("malformed CRL")

// OutlineCRL reads the issuer, number and dates of a CRL, and counts its entries
// without decoding them, which for a long list costs as much as signing it.
func OutlineCRL(der []byte) (outline *x509.RevocationList, entries int, err error) {
	var list, signed cryptobyte.String
	if input := cryptobyte.String(der); !input.ReadASN1(&list, asn1.SEQUENCE) || !list.ReadASN1(&signed, asn1.SEQUENCE) {
		return nil, 0, errMalformedCRL
	}
	kept, entries, ok := cutEntries(signed)
	if !ok {
		return nil, 0, errMalformedCRL
	}
	var short cryptobyte.Builder
	short.AddASN1(asn1.SEQUENCE, func(b *cryptobyte.Builder) {
		b.AddASN1(asn1.SEQUENCE, func(b *cryptobyte.Builder) { b.AddBytes(kept) })
		b.AddBytes(list)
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

// cutEntries takes the entries out of the fields of a TBSCertList. They are its
// third sequence, after the algorithm and the issuer (RFC 5280, section 5.1).
func cutEntries(fields cryptobyte.String) (kept []byte, entries int, ok bool) {
	for sequences := 0; !fields.Empty(); {
		var field cryptobyte.String
		var tag asn1.Tag
		if !fields.ReadAnyASN1Element(&field, &tag) {
			return nil, 0, false
		}
		if tag == asn1.SEQUENCE {
			sequences++
		}
		if tag != asn1.SEQUENCE || sequences != 3 {
			kept = append(kept, field...)
			continue
		}
		for ok = field.ReadASN1(&field, asn1.SEQUENCE); ok && !field.Empty(); entries++ {
			ok = field.SkipASN1(asn1.SEQUENCE)
		}
		if !ok {
			return nil, 0, false
		}
	}
	return kept, entries, true
}
