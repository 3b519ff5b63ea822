package client

import (
	"bytes"
	"cmp"
	"context"
	"crypto"
	"crypto/x509"
	"errors"
	"fmt"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/durable"
)

// UseChain records a newer bundle under the same root, and the CA in it that
// signs, so that RenewIfDue sees one that was extended or replaced.
func (c *Client) UseChain(bundle []byte, signerID string) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.signerID = signerID
	return c.useChain(bundle)
}

// askForChain is for an admin, which has no replica to tell it. If the call
// fails, so will the admin's own, which then says why.
func (c *Client) askForChain(ctx context.Context) error {
	reply, _ := pb.NewCAServiceClient(c).GetChain(ctx, &pb.GetChainRequest{})
	if ids := reply.GetChain().GetIssuerIds(); len(ids) > 0 {
		if err := c.UseChain(reply.GetChain().GetBundle(), ids[0]); err != nil {
			return err
		}
	}
	return c.learnRevoked(ctx, reply.GetRevokedListeners())
}

func (c *Client) useChain(bundle []byte) error {
	chain, err := ca.ParseChain(bundle)
	if err != nil {
		return err
	}
	if ca.KeyHash(chain.Root()) != ca.KeyHash(c.chain.Root()) {
		return errors.New("the authority sent a bundle with another root")
	}
	if !bytes.Equal(ca.EncodeCertificates(chain.Certificates()...), ca.EncodeCertificates(c.chain.Certificates()...)) {
		if err := noteRetired(c.dir, c.chain, chain); err != nil {
			return err
		}
		if err := durable.WriteFile(c.dir.Bundle(), bundle, 0o644); err != nil {
			return err
		}
	}
	c.chain = chain
	return nil
}

// RenewIfDue renews the client's certificate once it is past the middle of its
// life or another CA signs, and reports whether it did. Streams that were open then end soon.
func (c *Client) RenewIfDue(ctx context.Context, now time.Time) (bool, error) {
	if c.role == pb.Role_ROLE_ADMIN {
		if err := c.askForChain(ctx); err != nil {
			return false, err
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if now.After(c.cert.NotAfter) {
		return false, fmt.Errorf("%s expired on %s; if today really is %s, join again with a new token, and otherwise set this machine's clock",
			c.dir.Certificate(c.role), c.cert.NotAfter.Format(time.DateOnly), now.Format(time.DateOnly))
	}
	if signer := cmp.Or(c.chain.Find(c.signerID), c.chain.IssuerOf(c.cert)); signer != nil && !ca.RenewalDue(c.cert, signer, now) {
		return false, nil
	}
	reply, err := pb.NewIdentityServiceClient(c).Renew(ctx, &pb.RenewRequest{})
	if err != nil {
		return false, err
	}
	if err := c.useChain(reply.GetBundle()); err != nil {
		return false, err
	}
	cert, err := writeCertificate(c.dir.Certificate(c.role), reply.GetCertificate(), c.key, c.chain)
	if err != nil {
		return false, err
	}
	c.cert, c.issuer = cert, c.chain.IssuerOf(cert)
	return true, c.connect()
}

// writeCertificate stores a certificate for key, followed by its issuers.
func writeCertificate(path string, der []byte, key crypto.Signer, chain *ca.Chain) (*x509.Certificate, error) {
	cert, err := x509.ParseCertificate(der)
	if err != nil || !ca.SameKey(cert.PublicKey, key.Public()) || chain.IssuerOf(cert) == nil {
		return nil, errors.New("the authority sent a certificate that does not fit the key or the CA")
	}
	return cert, durable.WriteFile(path, ca.EncodeCertificates(chain.Path(cert)...), 0o644)
}
