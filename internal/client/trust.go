package client

import (
	"crypto/sha256"
	"crypto/x509"
	"errors"
	"fmt"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/certuri"
)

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
	if !certuri.Has(leaf, certuri.Authority()) {
		return fmt.Errorf("its certificate, for %q, is not an authority's; give the address of the authority's --grpc-listen", leaf.Subject.CommonName)
	}
	return nil
}
