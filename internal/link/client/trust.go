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
	"path/filepath"
	"slices"
	"strings"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
)

// maxPresented allows a rotation every year of a century. It bounds the work that an unverified server can cause.
const maxPresented = 128

var errForeign = errors.New("its certificate comes from another CA; check the address, and that the token, fingerprint or --dir belongs to this authority")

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

// A retired CA still fits the pin, so whoever has its key could pass
// for the authority. Clients therefore remember each that they saw leave the bundle.

func readRetired(dir datadir.Dir) ([]*x509.Certificate, error) {
	certs, err := keyfile.ReadCertificates(dir.Retired())
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return certs, err
}

// noteRetired records the CAs of old that next has dropped for a later one. One
// that is later than all the rest was abandoned, or next is merely out of date.
func noteRetired(dir datadir.Dir, old, next *ca.Chain) error {
	dropped := slices.DeleteFunc(slices.Clone(old.Certificates()), func(cert *x509.Certificate) bool {
		return next.Find(ca.IssuerID(cert)) != nil || !slices.ContainsFunc(next.Certificates(), func(successor *x509.Certificate) bool {
			return !successor.Equal(next.Root()) && successor.NotBefore.After(cert.NotBefore)
		})
	})
	if len(dropped) == 0 {
		return nil
	}
	retired, err := readRetired(dir)
	if err != nil {
		return err
	}
	return durable.WriteFile(dir.Retired(), ca.EncodeCertificates(append(retired, dropped...)...), 0o644)
}

// ErrEarlierCA means that a server's certificate comes from a CA which this client has seen give way to another.
var ErrEarlierCA = errors.New("its certificate comes from an earlier CA")

// refuseRetired is told whether the server fails the pin too. Then the bundle would stand in the way of a new join.
func (c *Client) refuseRetired(presented []*x509.Certificate, unpinned bool) error {
	retired, err := readRetired(c.dir)
	for _, cert := range retired {
		if slices.ContainsFunc(presented, func(shown *x509.Certificate) bool { return ca.SameKey(shown.PublicKey, cert.PublicKey) }) {
			stale := []string{c.dir.Retired()}
			if unpinned {
				stale = append(stale, c.dir.Bundle())
			}
			return c.earlierCA("the retired CA", cert, stale...)
		}
	}
	return err
}

// refuseReplaced explains why a server fails the pin, if that is for a CA of the client's own bundle.
// Under a company's root a pin names an issuer and its successors, but not the one before it.
func (c *Client) refuseReplaced(presented []*x509.Certificate, chain *ca.Chain) error {
	if len(presented) < 2 || chain.Find(ca.IssuerID(presented[1])) == nil || !peerid.Has(presented[0], peerid.Authority()) {
		return nil
	}
	return c.earlierCA("the replaced CA", presented[1])
}

func (c *Client) earlierCA(what string, issuer *x509.Certificate, stale ...string) error {
	stale = append([]string{filepath.Dir(c.dir.Certificate(c.role))}, stale...)
	return errkind.WithFix(fmt.Sprintf("check the address; if the authority was restored from a backup that is older than the rotation, remove %s, "+
		"and join again with a new token from `fleetpki token create --replace`", strings.Join(stale, " and ")),
		"%w, %s %q, as it would after a restore that undid the rotation", ErrEarlierCA, what, issuer.Subject.CommonName)
}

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
