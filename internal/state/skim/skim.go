package skim

import (
	"crypto/x509"
	"crypto/x509/pkix"
	encoding "encoding/asn1"
	"math/big"
	"net"
	"time"

	"golang.org/x/crypto/cryptobyte"
	"golang.org/x/crypto/cryptobyte/asn1"
)

// These are encoded OIDs: 2.5.29.17, and the arc 2.5.29 of X.509's own extensions.
const (
	subjectAltName = "\x06\x03\x55\x1d\x11"
	standardArc    = "\x06\x03\x55\x1d"
)

var (
	versionTag    = asn1.Tag(0).Constructed().ContextSpecific()
	extensionsTag = asn1.Tag(3).Constructed().ContextSpecific()
	dnsNameTag    = asn1.Tag(2).ContextSpecific()
	ipAddressTag  = asn1.Tag(7).ContextSpecific()
)

// NotBefore returns the start of a certificate's validity.
func NotBefore(der []byte) (start time.Time, ok bool) {
	_, validity, _, ok := cut(der)
	ok = ok && readTime(&validity, &start)
	return start, ok
}

// NotAfter returns the end of a certificate's validity.
func NotAfter(der []byte) (end time.Time, ok bool) {
	_, validity, _, ok := cut(der)
	var start cryptobyte.String
	ok = ok && validity.ReadAnyASN1(&start, new(asn1.Tag)) && readTime(&validity, &end)
	return end, ok
}

// PublicKey returns a certificate's SubjectPublicKeyInfo, as a part of der.
func PublicKey(der []byte) (key []byte, ok bool) {
	_, _, rest, ok := cut(der)
	var info cryptobyte.String
	ok = ok && rest.SkipASN1(asn1.SEQUENCE) && rest.ReadASN1Element(&info, asn1.SEQUENCE) // subject, key
	return info, ok
}

// Certificate fills in cert's serial, validity, DNS names and addresses, and the
// extensions that X.509 itself does not define.
func Certificate(der []byte, cert *x509.Certificate) (ok bool) {
	serial, validity, rest, ok := cut(der)
	cert.SerialNumber = new(big.Int)
	var extensions cryptobyte.String
	return ok && serial.ReadASN1Integer(cert.SerialNumber) &&
		readTime(&validity, &cert.NotBefore) && readTime(&validity, &cert.NotAfter) &&
		rest.SkipASN1(asn1.SEQUENCE) && rest.SkipASN1(asn1.SEQUENCE) && // subject, key
		rest.SkipOptionalASN1(asn1.Tag(1).ContextSpecific()) && rest.SkipOptionalASN1(asn1.Tag(2).ContextSpecific()) && // unique ids
		(!rest.PeekASN1Tag(extensionsTag) ||
			rest.ReadASN1(&rest, extensionsTag) && rest.ReadASN1(&extensions, asn1.SEQUENCE) && readExtensions(extensions, cert))
}

// cut splits the signed fields of a certificate (RFC 5280, section 4.1) at its validity.
func cut(der cryptobyte.String) (serial, validity, rest cryptobyte.String, ok bool) {
	ok = der.ReadASN1(&der, asn1.SEQUENCE) && der.ReadASN1(&rest, asn1.SEQUENCE) &&
		rest.SkipOptionalASN1(versionTag) && rest.ReadASN1Element(&serial, asn1.INTEGER) &&
		rest.SkipASN1(asn1.SEQUENCE) && rest.SkipASN1(asn1.SEQUENCE) && // algorithm, issuer
		rest.ReadASN1(&validity, asn1.SEQUENCE)
	return serial, validity, rest, ok
}

func readTime(der *cryptobyte.String, t *time.Time) (ok bool) {
	if der.PeekASN1Tag(asn1.UTCTime) {
		ok = der.ReadASN1UTCTime(t)
	} else {
		ok = der.ReadASN1GeneralizedTime(t)
	}
	*t = t.UTC()
	return ok
}

func readExtensions(all cryptobyte.String, cert *x509.Certificate) bool {
	for !all.Empty() {
		var fields, id, value cryptobyte.String
		if !all.ReadASN1(&fields, asn1.SEQUENCE) || !fields.ReadASN1Element(&id, asn1.OBJECT_IDENTIFIER) ||
			!fields.SkipOptionalASN1(asn1.BOOLEAN) || !fields.ReadASN1(&value, asn1.OCTET_STRING) {
			return false
		}
		var oid encoding.ObjectIdentifier
		switch {
		case string(id) == subjectAltName:
			if !readAltNames(value, cert) {
				return false
			}
		case string(id[:len(id)-1]) == standardArc:
		case id.ReadASN1ObjectIdentifier(&oid):
			cert.Extensions = append(cert.Extensions, pkix.Extension{Id: oid, Value: value})
		default:
			return false
		}
	}
	return true
}

func readAltNames(names cryptobyte.String, cert *x509.Certificate) bool {
	ok := names.ReadASN1(&names, asn1.SEQUENCE)
	for ok && !names.Empty() {
		var name cryptobyte.String
		var tag asn1.Tag
		switch ok = names.ReadAnyASN1(&name, &tag); tag {
		case dnsNameTag:
			cert.DNSNames = append(cert.DNSNames, string(name))
		case ipAddressTag:
			cert.IPAddresses = append(cert.IPAddresses, net.IP(name))
		}
	}
	return ok
}
