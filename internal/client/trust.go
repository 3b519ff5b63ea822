package client

import (
	"crypto/sha256"
	"crypto/x509"
	"errors"
	"fmt"
	"net/url"
	"slices"

	"github.com/fleetpki/fleetpki/ca"
)

// AuthorityURI is the name that only an authority's certificate has. A host name
// would prove nothing, since any node certificate can front a server.
func AuthorityURI() *url.URL { return &url.URL{Scheme: "fleetpki", Host: "authority"} }

// MasterSignURI is the name in the certificate that vouches for Salt's master_sign key.
func MasterSignURI() *url.URL { return &url.URL{Scheme: "fleetpki", Host: "master-sign"} }

// verifyAuthority checks that presented leads from an authority's certificate to the pinned root.
func verifyAuthority(presented []*x509.Certificate, root [sha256.Size]byte) error {
	roots, intermediates := x509.NewCertPool(), x509.NewCertPool()
	pinned := false
	for _, cert := range presented[1:] {
		if ca.KeyHash(cert) == root {
			roots.AddCert(cert)
			pinned = true
		} else {
			intermediates.AddCert(cert)
		}
	}
	if !pinned {
		return errors.New("its certificate comes from another CA; check the address, and that the token or --dir belongs to this authority")
	}
	leaf := presented[0]
	if _, err := leaf.Verify(x509.VerifyOptions{Roots: roots, Intermediates: intermediates}); err != nil {
		return fmt.Errorf("its certificate does not verify (%w); check the address, and the clocks of both machines", err)
	}
	if !slices.ContainsFunc(leaf.URIs, func(uri *url.URL) bool { return uri.String() == AuthorityURI().String() }) {
		return fmt.Errorf("its certificate, for %q, is not an authority's; give the address of the authority's --grpc-listen", leaf.Subject.CommonName)
	}
	return nil
}
