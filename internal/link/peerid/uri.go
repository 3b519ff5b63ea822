package peerid

import (
	"crypto/x509"
	"net/url"
	"slices"
	"strings"
)

const scheme = "fleetpki"

// Authority is the name that only an authority's certificate has. A host name
// would prove nothing, since any node certificate can front a server.
func Authority() *url.URL { return &url.URL{Scheme: scheme, Host: "authority"} }

// MasterSign is the name in the certificate that vouches for Salt's master_sign key.
func MasterSign() *url.URL { return &url.URL{Scheme: scheme, Host: "master-sign"} }

// SaltMaster is the name in the certificate that vouches for the key of a fleet's only Salt master.
func SaltMaster() *url.URL { return &url.URL{Scheme: scheme, Host: "salt-master"} }

// Successor is the name in the certificate by which a CA vouches for the one that takes its place.
func Successor() *url.URL { return &url.URL{Scheme: scheme, Host: "successor"} }

// Member is the name in the certificate of an admin or a frontend.
func Member(role, name string) *url.URL {
	return &url.URL{Scheme: scheme, Host: role, Path: "/" + name}
}

// Reserved reports whether uri has the scheme of these names.
func Reserved(uri *url.URL) bool { return uri.Scheme == scheme }

// Plain returns the name that uri stands for. Under a CA that may certify
// only other hosts in a URI, a certificate has that name in the fragment.
func Plain(uri *url.URL) *url.URL {
	if !Reserved(uri) || uri.Fragment == "" {
		return uri
	}
	host, _, _ := strings.Cut(uri.Fragment, "/")
	return &url.URL{Scheme: scheme, Host: host, Path: uri.Fragment[len(host):]}
}

// Has reports whether cert bears name.
func Has(cert *x509.Certificate, name *url.URL) bool {
	return slices.ContainsFunc(cert.URIs, func(uri *url.URL) bool { return Plain(uri).String() == name.String() })
}
