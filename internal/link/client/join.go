package client

import (
	"context"
	"crypto"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
	"github.com/fleetpki/fleetpki/internal/link/token"
)

// Join spends a token for a role's certificate, and leaves in dir what Open
// needs. It sends nothing to a server that is not the token's authority, and
// is safe to repeat.
func Join(ctx context.Context, dir string, role pb.Role, authorities []string, t token.Token) (*pb.Grant, error) {
	return JoinAs(ctx, dir, role, authorities, t, "")
}

// JoinAs is Join for a holder that asks for a name. Without one, it has the token's, or in a pool this host's.
func JoinAs(ctx context.Context, dir string, role pb.Role, authorities []string, t token.Token, name string) (*pb.Grant, error) {
	hostName, _ := os.Hostname() // Where one is needed, the authority's refusal says what to do.
	return join(ctx, dir, role, authorities, t.Root(), func(service pb.IdentityServiceClient, csr, publicKey []byte) (joined, error) {
		return service.Join(ctx, &pb.JoinRequest{Role: role, Csr: csr, Proof: t.Prove(token.JoinClaim(role, publicKey)), Name: name, HostName: hostName})
	})
}

// asking gets a certificate for a key, of which it has a request and the public half in DER.
type asking func(service pb.IdentityServiceClient, csr, publicKey []byte) (joined, error)

type joined interface {
	GetCertificate() []byte
	GetBundle() []byte
	GetGrant() *pb.Grant
}

func join(ctx context.Context, dir string, role pb.Role, authorities []string, pin peerid.Pin, ask asking) (*pb.Grant, error) {
	addresses, err := parseAddresses(authorities)
	if err != nil {
		return nil, errkind.Invalid.Wrap(err)
	}
	d := datadir.Dir(dir)
	held, err := keyfile.ReadCertificates(d.Bundle())
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	key, err := joinKey(d, role)
	if err != nil {
		return nil, err
	}
	var root atomic.Pointer[x509.Certificate]
	reply, err := requestJoin(addresses, key, ask, func(presented []*x509.Certificate) error {
		path, err := verifyAuthority(presented, pin)
		if err != nil {
			return err
		}
		root.Store(path[len(path)-1])
		return checkSameFleet(d, held, path, presented[len(path):])
	})
	if err != nil {
		return nil, err
	}
	chain, err := ca.ParseChain(reply.GetBundle())
	if err != nil || ca.KeyHash(chain.Root()) != ca.KeyHash(root.Load()) {
		return nil, errors.New("the authority sent a bundle that does not end in the pinned root")
	}
	if err := WriteEndpoint(d, addresses); err != nil {
		return nil, err
	}
	if err := durable.WriteFile(d.Bundle(), reply.GetBundle(), 0o644); err != nil {
		return nil, err
	}
	if role == pb.Role_ROLE_FRONTEND {
		if err := markPool(d, reply.GetGrant().GetPool() != nil); err != nil {
			return nil, err
		}
	}
	// The certificate comes last, because Open takes it as the sign that the role has joined.
	if _, err = writeCertificate(d.Certificate(role), reply.GetCertificate(), key, chain); err != nil || role != pb.Role_ROLE_ADMIN {
		return reply.GetGrant(), err
	}
	// A new admin learns now which server certificates are revoked. If that fails, its first command does.
	if c, err := Open(dir, role, nil); err == nil {
		_ = errors.Join(c.askForChain(ctx), c.Close())
	}
	return reply.GetGrant(), nil
}

func markPool(d datadir.Dir, pooled bool) error {
	if pooled {
		return durable.WriteFile(d.PoolMark(), []byte("This frontend belongs to a pool.\n"), 0o644)
	}
	return os.RemoveAll(d.PoolMark())
}

// WriteEndpoint records where Open finds the authority.
func WriteEndpoint(d datadir.Dir, addresses []string) error {
	file := durable.File{Path: d.Endpoint(), Data: []byte(strings.Join(addresses, "\n") + "\n"), Mode: 0o644}
	if current, _ := file.Current(); current {
		return nil
	}
	err := file.Write()
	// A full disk still has the block that the file is in, and an authority writes the file anew at each start.
	if durable.IsFull(err) && overwrite(file) == nil {
		return nil
	}
	return err
}

func overwrite(file durable.File) error {
	old, err := os.OpenFile(file.Path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	if _, err = old.Write(file.Data); err == nil {
		err = old.Truncate(int64(len(file.Data)))
	}
	return errors.Join(err, old.Close())
}

// checkSameFleet keeps a token of one fleet from overwriting the files of another.
// held is the directory's bundle, if it has one, and the rest is what the token's authority showed.
func checkSameFleet(d datadir.Dir, held, path, succession []*x509.Certificate) error {
	issuer, root := path[1], path[len(path)-1]
	sameRoot := slices.ContainsFunc(held, func(cert *x509.Certificate) bool { return ca.KeyHash(cert) == ca.KeyHash(root) })
	if len(held) == 0 || sameRoot && slices.ContainsFunc(held, func(cert *x509.Certificate) bool {
		return peerid.PinNames(peerid.PinOf(root, cert), root, issuer, succession)
	}) {
		return nil
	}
	return fmt.Errorf("%s belongs to another CA than the token or fingerprint; use another --dir", string(d))
}

// joinKey is on disk before the token is spent, so that a retry shows the same key.
func joinKey(d datadir.Dir, role pb.Role) (crypto.Signer, error) {
	if err := d.Prepare(); err != nil {
		return nil, err
	}
	if err := durable.MkdirAll(filepath.Dir(d.Key(role)), 0o700, nil); err != nil {
		return nil, err
	}
	return keyfile.ReadOrCreate(d.Key(role), ca.ECP256)
}

func requestJoin(addresses []string, key crypto.Signer, ask asking, verify func([]*x509.Certificate) error) (joined, error) {
	csr, err := keyfile.Request(key)
	if err != nil {
		return nil, err
	}
	publicKey, err := x509.MarshalPKIXPublicKey(key.Public())
	if err != nil {
		return nil, err
	}
	anonymous, err := dial(addresses, verify, nil)
	if err != nil {
		return nil, err
	}
	defer func() { _ = anonymous.Close() }()
	return ask(pb.NewIdentityServiceClient(anonymous), csr, publicKey)
}
