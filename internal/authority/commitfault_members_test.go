package authority_test

import (
	"crypto/x509"
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func (r *rig) importingMasterSigning(key []byte) attempt {
	return func() (*x509.Certificate, error) {
		return failure(r.SaltMasters().ImportSigning(r.ctx, r.admin, &pb.ImportMasterSigningRequest{PrivateKey: key}))
	}
}

func memberWrites(t *testing.T) []writeCase {
	const frontendRole = pb.Role_ROLE_FRONTEND
	key, err := ca.RSA2048.Generate()
	require.NoError(t, err)
	masterSigning, err := keyfile.Encode(key)
	require.NoError(t, err)

	return []writeCase{
		// The first token's secret has reached nobody.
		{name: "create a token", events: []string{"TOKEN_CREATED web1"}, startsOver: true, prepare: func(r *rig) attempt {
			return func() (*x509.Certificate, error) { return failure(r.CreateToken(r.ctx, r.admin, agentToken("web1"))) }
		}},
		{name: "revoke a token", events: []string{"TOKEN_REVOKED fe1"}, prepare: func(r *rig) attempt {
			id := token.ID(r.token(frontendRole, "fe1", false).PublicKey())
			return func() (*x509.Certificate, error) { return failure(r.RevokeToken(r.ctx, r.admin, id)) }
		}},
		{name: "join", events: []string{"JOINED alice"}, live: 1, prepare: func(r *rig) attempt {
			return r.joining(pb.Role_ROLE_ADMIN, r.token(pb.Role_ROLE_ADMIN, "alice", false))
		}},
		{name: "replace a frontend", events: []string{"REVOKED fe1", "JOINED fe1"}, prepare: func(r *rig) attempt {
			r.frontend()
			return r.joining(frontendRole, r.token(frontendRole, "fe1", true))
		}},
		{name: "renew a member", events: []string{"RENEWED fe1"}, live: 1, prepare: func(r *rig) attempt {
			via := r.frontend()
			return func() (*x509.Certificate, error) { return certificateOf(r.Renew(r.ctx, via)) }
		}},
		{name: "revoke a member", events: []string{"REVOKED fe1"}, live: -1, prepare: func(r *rig) attempt {
			r.frontend()
			return r.deciding(r.revoke, &pb.Selection{Targets: []*pb.Target{{Name: "fe1", Kind: pb.Kind_KIND_FRONTEND}}}, unchanged)
		}},
		// A listener makes a new key for each attempt, and never stores that of a failed one.
		{name: "certify a listener", events: []string{"SIGNED fe1"}, live: 1, startsOver: true, prepare: func(r *rig) attempt {
			via := r.frontend()
			return func() (*x509.Certificate, error) {
				return r.CertifyListener(r.ctx, via, r.keyRequest(fleettest.NewKey(r.t)))
			}
		}},
		{name: "certify a compiler", events: []string{"SIGNED fe1"}, live: 1, prepare: func(r *rig) attempt {
			via, csr := r.frontend(), r.keyRequest(fleettest.NewKey(r.t))
			return func() (*x509.Certificate, error) { return r.CertifyCompiler(r.ctx, via, csr) }
		}},
		{name: "import the master_sign key", events: []string{"IMPORTED", "SIGNED fleetpki master_sign"}, live: 1, prepare: func(r *rig) attempt {
			return r.importingMasterSigning(masterSigning)
		}},
		{name: "register a master", events: []string{"MASTER_SIGNED fe1"}, prepare: func(r *rig) attempt {
			r.must(r.importingMasterSigning(masterSigning))
			secret := r.tokenFor(&pb.CreateTokenRequest{Grant: &pb.Grant{Role: frontendRole, Name: "fe1", SaltMaster: true}})
			via := r.callerWith(r.must(r.joining(frontendRole, secret)))
			return func() (*x509.Certificate, error) {
				return failure(r.SaltMasters().Register(r.ctx, via, []byte(fleettest.SaltKey(r.t, 1))))
			}
		}},
	}
}
