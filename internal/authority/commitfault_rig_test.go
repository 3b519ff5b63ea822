package authority_test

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
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/internal/offline"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/postgres"
	"github.com/fleetpki/fleetpki/internal/state/store"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

// rig is an authority whose commits can be failed. It runs no upkeep, which
// would mend in a minute what a retry must mend at once.
type rig struct {
	*authority.Authority
	t       *testing.T
	ctx     context.Context
	dir     datadir.Dir
	db      *state.DB
	backend faultyBackend
	admin   authority.Caller
}

var stranger = commit.Anyone("192.0.2.1")

// pristineCA returns a directory to copy, which spares each run the making of RSA keys.
func pristineCA(t *testing.T, singleRoot bool) string {
	dir := filepath.Join(t.TempDir(), "authority")
	_, err := offline.Init(t.Context(), offline.InitOptions{Dir: dir, KeyType: ca.ECP256, SingleRoot: singleRoot})
	require.NoError(t, err)
	a, err := authority.Open(t.Context(), authority.Options{Dir: dir})
	require.NoError(t, err)
	require.NoError(t, a.Close())
	return dir
}

// newRig moves the store into a database, if one is given.
func newRig(t *testing.T, pristine string, database *postgres.URL) *rig {
	dir, autosign := filepath.Join(t.TempDir(), "authority"), filepath.Join(t.TempDir(), "autosign.conf")
	require.NoError(t, os.WriteFile(autosign, []byte("auto1\n"), 0o600))
	require.NoError(t, os.CopyFS(dir, os.DirFS(pristine)))
	require.NoError(t, fs.WalkDir(os.DirFS(pristine), ".", func(path string, entry fs.DirEntry, err error) error {
		require.NoError(t, err)
		info, err := entry.Info()
		require.NoError(t, err)
		return os.Chmod(filepath.Join(dir, path), info.Mode())
	}))
	if database != nil {
		_, err := offline.MoveStore(t.Context(), dir, database)
		require.NoError(t, err)
	}
	a, err := authority.Open(t.Context(), authority.Options{Dir: dir, Autosign: autosign})
	require.NoError(t, err)
	r := &rig{Authority: a, t: t, ctx: t.Context(), dir: datadir.Dir(dir)}
	r.db, err = a.WrapStore(r.ctx, func(backend store.Backend) store.Backend {
		if shared, ok := backend.(store.Shared); ok {
			return faultyDatabase{shared, &r.backend}
		}
		r.backend.Backend = backend
		return &r.backend
	})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, a.Close()) })
	r.admin = r.callerWith(fleettest.Credentials(t, dir, pb.Role_ROLE_ADMIN).Leaf)
	return r
}

func (r *rig) callerWith(cert *x509.Certificate) authority.Caller {
	peer, err := r.db.Recognize(r.ctx, cert)
	require.NoError(r.t, err)
	return commit.CallerOf(peer, "")
}

func (r *rig) must(call attempt) *x509.Certificate {
	cert, err := call()
	require.NoError(r.t, err)
	return cert
}

// failure keeps the error of a call that gives no certificate.
func failure[T any](_ T, err error) (*x509.Certificate, error) { return nil, err }

func certificateOf(reply interface{ GetCertificate() []byte }, err error) (*x509.Certificate, error) {
	if reply.GetCertificate() == nil {
		return nil, err
	}
	cert, parseErr := x509.ParseCertificate(reply.GetCertificate())
	return cert, errors.Join(err, parseErr)
}

// submitting goes on as an agent does: told that its own key has asked before, it fetches.
func (r *rig) submitting(name string, csr []byte) attempt {
	return func() (*x509.Certificate, error) {
		if err := r.Submit(r.ctx, stranger, name, csr); err != nil && errkind.CodeOf(err) != rpc.Repeat {
			return nil, err
		}
		return certificateOf(r.Host(r.ctx, name))
	}
}

func (r *rig) requesting(name string) attempt {
	return r.submitting(name, fleettest.CSR(r.t, name, fleettest.NewKey(r.t)))
}

type decision func(context.Context, authority.Caller, *pb.Selection) (*pb.Decision, error)

func (r *rig) sign(ctx context.Context, c authority.Caller, s *pb.Selection) (*pb.Decision, error) {
	return r.Sign(ctx, c, &pb.SignRequest{Selection: s})
}

func (r *rig) revoke(ctx context.Context, c authority.Caller, s *pb.Selection) (*pb.Decision, error) {
	return r.Revoke(ctx, c, s, 0)
}

// deciding takes repeated for the answer that a decision gets once it has been made.
func (r *rig) deciding(decide decision, s *pb.Selection, repeated pb.Result) attempt {
	return func() (*x509.Certificate, error) {
		reply, err := decide(r.ctx, r.admin, s)
		for _, outcome := range reply.GetOutcomes() {
			if !slices.Contains([]pb.Result{changed, repeated}, outcome.GetResult()) {
				return nil, fmt.Errorf("unexpected outcome %v", outcome)
			}
		}
		return nil, err
	}
}

func (r *rig) token(role pb.Role, name string, replace bool) token.Token {
	return r.tokenFor(&pb.CreateTokenRequest{Grant: &pb.Grant{Role: role, Name: name}, Replace: replace})
}

func (r *rig) tokenFor(request *pb.CreateTokenRequest) token.Token {
	reply, err := r.CreateToken(r.ctx, r.admin, request)
	require.NoError(r.t, err)
	secret, err := token.Parse(reply.GetToken())
	require.NoError(r.t, err)
	return secret
}

func (r *rig) keyRequest(key crypto.Signer) []byte {
	csr, err := keyfile.Request(key)
	require.NoError(r.t, err)
	return csr
}

func (r *rig) spki(key crypto.PublicKey) []byte {
	der, err := x509.MarshalPKIXPublicKey(key)
	require.NoError(r.t, err)
	return der
}

func (r *rig) joining(role pb.Role, secret token.Token) attempt {
	key := fleettest.NewKey(r.t)
	request := &pb.JoinRequest{Role: role, Csr: r.keyRequest(key), Proof: secret.Prove(token.JoinClaim(role, r.spki(key.Public())))}
	return func() (*x509.Certificate, error) { return certificateOf(r.Join(r.ctx, stranger, request)) }
}

func (r *rig) member(role pb.Role, name string) authority.Caller {
	return r.callerWith(r.must(r.joining(role, r.token(role, name, false))))
}

func (r *rig) frontend() authority.Caller { return r.member(pb.Role_ROLE_FRONTEND, "fe1") }
