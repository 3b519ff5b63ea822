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
//
// Certificates and CRLs pass zlint's RFC 5280 checks, with three exceptions. A host's EC key has
// keyEncipherment, which is Puppet's profile. A name may be longer than X.509 and DNS allow, as Puppet's
// may. And the authority's URI name has no domain, so that no host can ask for it.
package ca
