package ca

import (
	"crypto"
	"crypto/sha256"
	"crypto/x509"
	"encoding/hex"
	"fmt"
	"net/url"
	"slices"
	"strings"

	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

// Subject is what a certificate says about its holder.
type Subject struct {
	// Name is the common name.
	Name       string
	PublicKey  crypto.PublicKey
	AltNames   AltNames
	Extensions []Extension
	// URI names a role of fleetpki's own. No request can ask for one.
	URI *url.URL
	// OCSPURL, if set, is where others may ask whether the certificate still holds.
	OCSPURL string
}

// SubjectOf returns the subject that a renewal of cert would have. It leaves
// out the URI: a role is granted afresh, never copied.
func SubjectOf(cert *x509.Certificate) Subject {
	return Subject{
		Name:       cert.Subject.CommonName,
		PublicKey:  cert.PublicKey,
		AltNames:   AltNames{cert.DNSNames, cert.IPAddresses},
		Extensions: puppetExtensions(cert.Extensions),
	}
}

// HasCLIAuth reports whether s carries pp_cli_auth with the value "true".
func (s Subject) HasCLIAuth() bool {
	return slices.ContainsFunc(s.Extensions, func(e Extension) bool { return e.OID.Equal(oidCLIAuth) && e.Value == "true" })
}

// Fingerprint returns the SHA-256 of a certificate or request as Puppet prints it.
func Fingerprint(der []byte) string {
	sum := sha256.Sum256(der)
	return FormatDigest(sum[:])
}

// FormatDigest returns upper-case hex pairs joined by colons.
func FormatDigest(digest []byte) string {
	return strings.ReplaceAll(fmt.Sprintf("% X", digest), " ", ":")
}

// SameFingerprint compares fingerprints as people paste them: in either case,
// with or without colons and the label that Puppet or OpenSSL puts first.
func SameFingerprint(a, b string) bool {
	digestA, err := hex.DecodeString(textfile.BareDigest(a))
	return err == nil && len(digestA) > 0 && textfile.BareDigest(a) == textfile.BareDigest(b)
}
