// Package ca holds the X.509 rules of a Puppet-compatible certificate authority:
// which requests are sound, what goes into a certificate, and how CAs and CRLs
// are made. It keeps no state and knows no transport.
//
// A request is read by [ParseRequest], checked against a [Policy], and signed by
// an [Issuer]. A [Chain] is the bundle that clients trust.
package ca

import "errors"

var (
	// ErrInvalidName means that a certname or alt name is malformed.
	ErrInvalidName = errors.New("invalid name")
	// ErrInvalidRequest means that a request can never be signed.
	ErrInvalidRequest = errors.New("invalid certificate request")
	// ErrNotAllowed means that a sound request asks for more than a Policy grants.
	ErrNotAllowed = errors.New("not allowed")
)
