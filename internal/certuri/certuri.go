// Package certuri defines the URI names that mark the authority's own
// certificates. No request or token can obtain one.
package certuri

import (
	"crypto/x509"
	"net/url"
	"slices"
)

const scheme = "fleetpki"

// Authority is the name that only an authority's certificate has. A host name
// would prove nothing, since any node certificate can front a server.
func Authority() *url.URL { return &url.URL{Scheme: scheme, Host: "authority"} }

// MasterSign is the name in the certificate that vouches for Salt's master_sign key.
func MasterSign() *url.URL { return &url.URL{Scheme: scheme, Host: "master-sign"} }

// Reserved reports whether uri has the scheme of these names.
func Reserved(uri *url.URL) bool { return uri.Scheme == scheme }

// Has reports whether cert bears name.
func Has(cert *x509.Certificate, name *url.URL) bool {
	return slices.ContainsFunc(cert.URIs, func(uri *url.URL) bool { return uri.String() == name.String() })
}
