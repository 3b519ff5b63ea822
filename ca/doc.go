// Package ca holds the X.509 rules of a Puppet-compatible certificate authority:
// which requests are sound, what goes into a certificate, and how CAs and CRLs
// are made. It keeps no state and knows no transport.
//
// A request is read by [ParseRequest], checked against a [Policy], and signed by
// an [Issuer]. A [Chain] is the bundle that clients trust.
//
// What a fleet's OpenSSL and Java accept is the rule, and crypto/x509 differs from them
// both ways. So use this package's [ParseCertificate], [IssuedBy], [SameName] and
// [VerifyPath] on anything that another CA may have made. For the same reason, CRLs and
// OCSP responses are encoded here.
package ca
