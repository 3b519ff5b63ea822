package client

import (
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
)

// maxPresented allows a rotation every year of a century. It bounds the work that an unverified server can cause.
const maxPresented = 128

var errForeign = errors.New("its certificate comes from another CA; check the address, and that the token or --dir belongs to this authority")

// ErrOutOfDate means that a server showed an authority's certificate which does not hold by this machine's clock.
var ErrOutOfDate = errors.New("its certificate is not valid now")

// verifyAuthority checks that presented holds an authority's certificate from
// the pinned CA, and returns the path from that certificate to the root.
func verifyAuthority(presented []*x509.Certificate, pinned peerid.Pin) ([]*x509.Certificate, error) {
	// The server sends its path first, and then the succession.
	end := slices.IndexFunc(presented, ca.IsRoot)
	if end < 1 || len(presented) > maxPresented {
		return nil, errForeign
	}
	// An intermediate that has its parent's name and no key identifier only looks like a root.
	for end+1 < len(presented) && ca.KeyHash(presented[end]) != ca.KeyHash(presented[end+1]) && ca.IssuedBy(presented[end], presented[end+1]) {
		end++
	}
	leaf, issuer, root := presented[0], presented[1], presented[end]
	if !ca.IssuedBy(leaf, issuer) || !peerid.PinNames(pinned, root, issuer, presented[end+1:]) {
		if ca.KeyHash(root) == pinned {
			return nil, errors.New("the token names only a root that other CAs may share; make a new one with `fleetpki token create`")
		}
		return nil, errForeign
	}
	if !peerid.Has(leaf, peerid.Authority()) {
		return nil, fmt.Errorf("its certificate, for %q, is not an authority's; give the address of the authority's --grpc-listen", leaf.Subject.CommonName)
	}
	if now := time.Now(); now.Before(leaf.NotBefore) || now.After(leaf.NotAfter) {
		return nil, fmt.Errorf("%w: it holds from %s to %s, and this machine's clock says %s; check the clocks of both machines", ErrOutOfDate,
			leaf.NotBefore.Format(time.RFC3339), leaf.NotAfter.Format(time.RFC3339), now.UTC().Format(time.RFC3339))
	}
	if err := ca.VerifyPath(presented[:end+1], x509.ExtKeyUsageServerAuth, time.Now()); err != nil {
		return nil, fmt.Errorf("its certificate does not verify (%w); check the address, and the clocks of both machines", err)
	}
	return presented[:end+1], nil
}
