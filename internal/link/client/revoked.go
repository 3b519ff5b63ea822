package client

import (
	"bytes"
	"context"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"math/big"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

// An authority revokes its server certificate when it replaces it, and clients refuse
// one that is on a CRL which they hold. A frontend has the CRLs of its replica. An admin
// keeps them in a file, and since they may be large, fetches them only when the
// authority names a revoked certificate of its own that the file lacks.

// UseCRLs has each later handshake also checked against the CRLs, in DER, that current returns.
func (c *Client) UseCRLs(current func() [][]byte) { c.replicaCRLs.Store(&current) }

// storedCRLs returns the file's CRLs in DER. Their signatures were checked when they were written.
func (c *Client) storedCRLs() (crls [][]byte, err error) {
	text, err := textfile.ReadRegular(c.dir.ListenerCRLs())
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		crls = append(crls, block.Bytes)
	}
	return crls, err
}

func (c *Client) refuseRevoked(leaf *x509.Certificate) error {
	crls, err := c.storedCRLs()
	if current := c.replicaCRLs.Load(); current != nil {
		crls = append(crls, (*current)()...)
	}
	if lists(crls, leaf.SerialNumber.Bytes()) {
		return fmt.Errorf("its certificate (serial %X) was replaced and is revoked; check the address. "+
			"If that is the authority, it runs on an old copy of its directory: put it back with `fleetpki restore`", leaf.SerialNumber)
	}
	return err
}

// lists needs no issuer, since fleetpki's serials are 128 random bits.
func lists(crls [][]byte, serial []byte) bool {
	wanted := new(big.Int).SetBytes(serial)
	return slices.ContainsFunc(crls, func(der []byte) bool {
		// Decoding a long list takes seconds, and a search of its bytes rules nearly every serial out.
		if !bytes.Contains(der, serial) {
			return false
		}
		crl, err := ca.ParseCRL(der)
		return err != nil || slices.ContainsFunc(crl.RevokedCertificateEntries, func(e x509.RevocationListEntry) bool { return e.SerialNumber.Cmp(wanted) == 0 })
	})
}

// learnRevoked fetches the CRLs unless those in the file have every one of serials.
func (c *Client) learnRevoked(ctx context.Context, serials [][]byte) error {
	stored, err := c.storedCRLs()
	text := slices.Concat(stored...)
	if err != nil || !slices.ContainsFunc(serials, func(serial []byte) bool { return !bytes.Contains(text, serial) }) {
		return err
	}
	reply, err := pb.NewCAServiceClient(c).GetChain(ctx, &pb.GetChainRequest{WithCrls: true})
	if err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := durable.WriteFile(c.dir.ListenerCRLs(), newestCRLs(c.chain, slices.Concat(stored, reply.GetCrls())), 0o644); err != nil {
		return fmt.Errorf("store the CRL that revokes the authority's last certificate: %w", err)
	}
	return nil
}

// newestCRLs returns in PEM the highest-numbered CRL that each CA of the chain signed,
// so that no server can take a revocation back or make one up.
func newestCRLs(chain *ca.Chain, candidates [][]byte) (text []byte) {
	newest := map[*x509.Certificate]*x509.RevocationList{}
	for _, der := range candidates {
		crl, err := ca.ParseCRL(der)
		if err != nil || crl.Number == nil {
			continue
		}
		if issuer := chain.IssuerOfCRL(crl); newest[issuer] == nil || ca.CompareCRLs(crl, newest[issuer]) > 0 {
			newest[issuer] = crl
		}
	}
	for _, issuer := range chain.Certificates() {
		if crl := newest[issuer]; crl != nil {
			text = append(text, ca.EncodeCRL(crl.Raw)...)
		}
	}
	return text
}
