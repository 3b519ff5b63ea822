package client

import (
	"bytes"
	"cmp"
	"context"
	"crypto"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
)

const (
	maxFileSize = 1 << 20
	// drainTime lets calls finish on a connection that a renewal has replaced.
	drainTime = 30 * time.Second
)

// Client is a grpc.ClientConnInterface whose errors have kinds and read as plain
// sentences. It dials on first use and reconnects with backoff.
type Client struct {
	dir       datadir.Dir
	role      pb.Role
	addresses []string
	key       crypto.Signer
	conn      atomic.Pointer[conn]
	// replicaCRLs is set in a frontend.
	replicaCRLs atomic.Pointer[func() [][]byte]

	mu           sync.Mutex // guards the rest
	cert, issuer *x509.Certificate
	chain        *ca.Chain
	// signerID names the CA that issues now, once that is known.
	signerID string
}

// Open reads the credentials of a role from dir. With no authorities given, it
// uses those recorded there. The error matches fs.ErrNotExist if the role has not joined.
func Open(dir string, role pb.Role, authorities []string) (*Client, error) {
	c := &Client{dir: datadir.Dir(dir), role: role}
	if err := c.readCredentials(); err != nil {
		return nil, err
	}
	if len(authorities) == 0 {
		text, err := textfile.Read(c.dir.Endpoint(), maxFileSize)
		if errors.Is(err, fs.ErrNotExist) {
			return nil, fmt.Errorf("the authority of %s has not been started; run `fleetpki serve` with this --dir first", dir)
		}
		if err != nil {
			return nil, err
		}
		for _, line := range textfile.Lines(text) {
			authorities = append(authorities, line.Text)
		}
	}
	var err error
	if c.addresses, err = parseAddresses(authorities); err != nil {
		return nil, err
	}
	return c, c.connect()
}

type notJoinedError struct{ dir, role string }

func (e notJoinedError) Error() string {
	return fmt.Sprintf("%s holds no %s certificate; on the authority, point --dir at its data directory (with a package, use sudo); elsewhere run `fleetpki login`; for a new CA, run `fleetpki init`", e.dir, e.role)
}

func (notJoinedError) Unwrap() error { return fs.ErrNotExist }

func (c *Client) readCredentials() error {
	certs, err := keyfile.ReadCertificates(c.dir.Certificate(c.role))
	if errors.Is(err, fs.ErrNotExist) {
		return notJoinedError{string(c.dir), datadir.RoleName(c.role)}
	}
	if err != nil {
		return err
	}
	c.cert = certs[0]
	// Past this point a missing file is damage, which must not read as "not joined".
	if c.key, err = keyfile.Read(c.dir.Key(c.role)); err != nil {
		return errors.New(err.Error())
	}
	if !ca.SameKey(c.key.Public(), c.cert.PublicKey) {
		return fmt.Errorf("%s does not belong to %s; on an authority, `fleetpki serve` makes a new pair; elsewhere remove both and join again with a new token", c.dir.Key(c.role), c.dir.Certificate(c.role))
	}
	bundle, err := textfile.Read(c.dir.Bundle(), maxFileSize)
	if err == nil {
		c.chain, err = ca.ParseChain(bundle)
	}
	if err != nil {
		return fmt.Errorf("%s is not a usable CA bundle: %s; copy it from the authority", c.dir.Bundle(), err.Error())
	}
	// The bundle lacks an issuer that was retired, but the certificate's own file has it.
	if c.issuer = c.chain.IssuerOf(c.cert); c.issuer == nil && len(certs) > 1 {
		c.issuer = certs[1]
	}
	if c.issuer == nil {
		return fmt.Errorf("%s comes from no CA in %s; remove it and join again with a new token", c.dir.Certificate(c.role), c.dir.Bundle())
	}
	return nil
}

func (c *Client) verifier() func([]*x509.Certificate) error {
	// The authority that certified this client is the one to believe, and then its successors.
	pinned, chain := peerid.PinOf(c.chain.Root(), c.issuer), c.chain
	return func(presented []*x509.Certificate) error {
		path, err := verifyAuthority(presented, pinned)
		if errors.Is(err, errForeign) {
			return cmp.Or(c.refuseRetired(presented[:min(len(presented), 2)], true), c.refuseReplaced(presented, chain), err)
		}
		if err != nil {
			return err
		}
		return cmp.Or(c.refuseRetired(path, false), c.refuseRevoked(path[0]))
	}
}

func (c *Client) connect() error {
	// The issuers are sent too. An authority that was restored from before a rotation does not know
	// this certificate's CA, and needs them to tell it from a certificate of another fleet.
	shown := &tls.Certificate{PrivateKey: c.key, Leaf: c.cert}
	for _, cert := range c.chain.Path(c.cert) {
		shown.Certificate = append(shown.Certificate, cert.Raw)
	}
	next, err := dial(c.addresses, c.verifier(), shown)
	if err != nil {
		return err
	}
	if old := c.conn.Swap(next); old != nil {
		old.replaced.Store(true)
		time.AfterFunc(drainTime, func() { _ = old.Close() })
	}
	return nil
}

// Invoke makes a unary call.
func (c *Client) Invoke(ctx context.Context, method string, request, reply any, opts ...grpc.CallOption) error {
	return c.conn.Load().Invoke(ctx, method, request, reply, opts...)
}

// NewStream starts a streaming call.
func (c *Client) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	return c.conn.Load().NewStream(ctx, desc, method, opts...)
}

// Close ends the connection.
func (c *Client) Close() error { return c.conn.Load().Close() }

// Hosts returns the authority's host names, without ports.
func (c *Client) Hosts() []string {
	hosts := make([]string, len(c.addresses))
	for i, address := range c.addresses {
		hosts[i], _, _ = net.SplitHostPort(address)
	}
	return hosts
}

// Certificate returns the certificate that the client calls with.
func (c *Client) Certificate() *x509.Certificate {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.cert
}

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
	if peerid.OfIdentityAdmin(c.cert) {
		return false, nil
	}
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
