package authority_test

import (
	"crypto/x509"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/keystore"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func (r *rig) submittingToken(name string, replace bool) attempt {
	secret := r.token(pb.Role_ROLE_AGENT, name, replace)
	return r.submitting(name, fleettest.CSRWithPassword(r.t, name, fleettest.NewKey(r.t), secret.Reveal()))
}

func (r *rig) renewing(cert *x509.Certificate) attempt {
	return func() (*x509.Certificate, error) { return r.RenewHost(r.ctx, anyone, cert.Raw) }
}

func hostWrites() []writeCase {
	return []writeCase{
		{name: "submit", events: []string{"REQUESTED web1"}, prepare: func(r *rig) attempt { return r.requesting("web1") }},
		{name: "autosign", events: []string{"REQUESTED auto1", "SIGNED auto1"}, live: 1, prepare: func(r *rig) attempt { return r.requesting("auto1") }},
		{name: "enrol by token", events: []string{"REQUESTED web1", "SIGNED web1"}, live: 1, prepare: func(r *rig) attempt {
			return r.submittingToken("web1", false)
		}},
		{name: "replace by token", events: []string{"REVOKED auto1", "REQUESTED auto1", "SIGNED auto1"}, prepare: func(r *rig) attempt {
			r.must(r.requesting("auto1"))
			return r.submittingToken("auto1", true)
		}},
		{name: "sign", events: []string{"SIGNED web1", "SIGNED web2"}, live: 2, prepare: func(r *rig) attempt {
			r.must(r.requesting("web1"))
			r.must(r.requesting("web2"))
			return r.deciding(r.sign, fleettest.Names("web1", "web2"), unchanged)
		}},
		{name: "reject", events: []string{"REJECTED web1"}, prepare: func(r *rig) attempt {
			r.must(r.requesting("web1"))
			return r.deciding(r.Reject, fleettest.Names("web1"), missing)
		}},
		{name: "renew", events: []string{"RENEWED auto1"}, live: 1, prepare: func(r *rig) attempt {
			return r.renewing(r.must(r.requesting("auto1")))
		}},
		{name: "revoke", events: []string{"REVOKED auto1", "REVOKED auto1"}, live: -2, prepare: func(r *rig) attempt {
			r.must(r.renewing(r.must(r.requesting("auto1"))))
			return r.deciding(r.revoke, fleettest.Names("auto1"), unchanged)
		}},
		{name: "clean", events: []string{"REVOKED auto1", "CLEANED auto1"}, live: -1, prepare: func(r *rig) attempt {
			r.must(r.requesting("auto1"))
			return r.deciding(r.Clean, fleettest.Names("auto1"), missing)
		}},
	}
}

// enrollingMinion brings the nth key as web1, with the proof of a token if one is given.
func (r *rig) enrollingMinion(n int, want pb.State, secrets ...token.Token) attempt {
	key, err := keystore.ParseKey([]byte(fleettest.SaltKey(r.t, n)))
	require.NoError(r.t, err)
	request := &pb.EnrolMinionRequest{Id: "web1", PublicKey: key.Text}
	for _, secret := range secrets {
		request.Proof = secret.Prove(token.SaltClaim("web1", r.spki(key.Public())))
	}
	return func() (*x509.Certificate, error) {
		reply, err := r.EnrolMinion(r.ctx, anyone, request)
		if err == nil {
			require.Equal(r.t, want, reply.GetState())
		}
		return nil, err
	}
}

func (r *rig) acceptingNewKey() attempt {
	return func() (*x509.Certificate, error) {
		return failure(r.AcceptNewKey(r.ctx, r.admin, "web1", fleettest.SaltKey(r.t, 1), false))
	}
}

func saltWrites() []writeCase {
	const pending, accepted = pb.State_STATE_PENDING, pb.State_STATE_ACCEPTED
	web1 := fleettest.Names("web1")
	return []writeCase{
		{name: "offer", events: []string{"OFFERED web1"}, prepare: func(r *rig) attempt {
			via, keys := r.frontend(), []*pb.OfferedKey{{Id: []byte("web1"), Text: []byte(fleettest.SaltKey(r.t, 1))}}
			return func() (*x509.Certificate, error) { return failure(r.Offer(r.ctx, via, keys)) }
		}},
		{name: "enrol a minion", events: []string{"OFFERED web1"}, prepare: func(r *rig) attempt { return r.enrollingMinion(1, pending) }},
		{name: "enrol a minion by token", events: []string{"ACCEPTED web1"}, prepare: func(r *rig) attempt {
			return r.enrollingMinion(1, accepted, r.token(pb.Role_ROLE_AGENT, "web1", false))
		}},
		{name: "replace a minion by token", events: []string{"REVOKED web1", "ACCEPTED web1"}, prepare: func(r *rig) attempt {
			r.must(r.acceptingNewKey())
			return r.enrollingMinion(2, accepted, r.token(pb.Role_ROLE_AGENT, "web1", true))
		}},
		{name: "accept a new key", events: []string{"ACCEPTED web1"}, prepare: (*rig).acceptingNewKey},
		{name: "accept", events: []string{"ACCEPTED web1"}, prepare: func(r *rig) attempt {
			r.must(r.enrollingMinion(1, pending))
			return r.deciding(r.Accept, web1, unchanged)
		}},
		{name: "reject a minion", events: []string{"REJECTED web1"}, prepare: func(r *rig) attempt {
			r.must(r.enrollingMinion(1, pending))
			return r.deciding(r.Reject, web1, unchanged)
		}},
		{name: "revoke a minion", events: []string{"REVOKED web1"}, prepare: func(r *rig) attempt {
			r.must(r.acceptingNewKey())
			return r.deciding(r.revoke, web1, unchanged)
		}},
		{name: "clean a minion", events: []string{"CLEANED web1"}, prepare: func(r *rig) attempt {
			r.must(r.acceptingNewKey())
			return r.deciding(r.Clean, web1, missing)
		}},
	}
}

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
				return failure(r.SaltMasters().Register(r.ctx, via, &pb.RegisterMasterRequest{PublicKey: []byte(fleettest.SaltKey(r.t, 1))}))
			}
		}},
	}
}

func (r *rig) offlineRoot() *ca.Issuer {
	key, err := keyfile.Read(r.dir.RootKey())
	require.NoError(r.t, err)
	root, err := ca.NewIssuer(r.Trust().Chain.Root(), key)
	require.NoError(r.t, err)
	return root
}

func (r *rig) nextCRL(root *ca.Issuer) []byte {
	crl, err := root.ResignCRL(r.Trust().Lists[ca.IssuerID(root.Certificate())].RevocationList, time.Now())
	require.NoError(r.t, err)
	return crl
}

func (r *rig) rotating(step pb.Step, signed *pb.Signed) attempt {
	return func() (*x509.Certificate, error) {
		return failure(r.CA().Rotate(r.ctx, r.admin, &pb.RotateCARequest{Step: step, Signed: signed, Ttl: thirtyYears, Force: true}))
	}
}

func (r *rig) publishing() attempt {
	if r.Trust().Issuers[0] == r.Trust().Chain.Root() {
		return r.rotating(pb.Step_STEP_PUBLISH, nil)
	}
	der, err := r.CA().Request(r.admin, &pb.RequestCARequest{NewKey: true})
	require.NoError(r.t, err)
	csr, err := x509.ParseCertificateRequest(der)
	require.NoError(r.t, err)
	cert, err := r.offlineRoot().SignIntermediate(csr.Subject.CommonName, csr.PublicKey, time.Now(), 365*day)
	require.NoError(r.t, err)
	return r.rotating(pb.Step_STEP_PUBLISH, &pb.Signed{Certificates: [][]byte{cert.Raw}})
}

func (r *rig) activating() attempt {
	r.must(r.publishing())
	return r.rotating(pb.Step_STEP_ACTIVATE, nil)
}

func (r *rig) retiring() attempt {
	r.must(r.requesting("auto1"))
	r.must(r.activating())
	r.admin = r.member(pb.Role_ROLE_ADMIN, "alice")
	trust := r.Trust()
	if trust.Issuers[1] == trust.Chain.Root() {
		return r.rotating(pb.Step_STEP_RETIRE, nil)
	}
	crl, err := r.offlineRoot().RevokeCAs(trust.Lists[ca.IssuerID(trust.Chain.Root())].RevocationList, time.Now(), trust.Issuers[1])
	require.NoError(r.t, err)
	return r.rotating(pb.Step_STEP_RETIRE, &pb.Signed{Crls: [][]byte{crl}})
}

func (r *rig) extending(request *pb.ExtendCARequest) attempt {
	return func() (*x509.Certificate, error) { return failure(r.CA().Extend(r.ctx, r.admin, request)) }
}

func caWrites() []writeCase {
	rotated := []string{"CA_ROTATED"}
	return []writeCase{
		{name: "upload a CRL", events: []string{"CRL_UPLOADED"}, prepare: func(r *rig) attempt {
			text := ca.EncodeCRL(r.nextCRL(r.offlineRoot()))
			return func() (*x509.Certificate, error) {
				err := r.CA().UploadCRLs(r.ctx, r.admin, text)
				// Puppet's API refuses a list that is in place, which tells the retry as much.
				if err != nil && strings.Contains(err.Error(), "the one already served") {
					return nil, nil
				}
				return nil, err
			}
		}},
		{name: "install a CRL", events: []string{"CRL_UPLOADED"}, prepare: func(r *rig) attempt {
			crls := [][]byte{r.nextCRL(r.offlineRoot())}
			return func() (*x509.Certificate, error) { return failure(r.CA().InstallCRLs(r.ctx, r.admin, crls)) }
		}},
		{name: "extend", events: []string{"CRL_UPLOADED", "CA_EXTENDED"}, prepare: func(r *rig) attempt {
			root, under, err := r.offlineRoot().Extend(r.Trust().Issuers, time.Now(), thirtyYears.AsDuration())
			require.NoError(r.t, err)
			return r.extending(&pb.ExtendCARequest{Signed: &pb.Signed{Certificates: [][]byte{under[0].Raw, root.Certificate().Raw}, Crls: [][]byte{r.nextCRL(root)}}})
		}},
		// Each call asks for a lifetime from now, and its certificate takes the place of the last.
		{name: "extend a single root", singleRoot: true, events: []string{"CA_EXTENDED"}, startsOver: true, prepare: func(r *rig) attempt {
			return r.extending(&pb.ExtendCARequest{Ttl: thirtyYears})
		}},
		{name: "publish", events: rotated, prepare: (*rig).publishing},
		{name: "publish under a single root", singleRoot: true, events: rotated, prepare: (*rig).publishing},
		{name: "abandon", events: rotated, prepare: func(r *rig) attempt {
			r.must(r.publishing())
			return r.rotating(pb.Step_STEP_ABANDON, nil)
		}},
		{name: "activate", events: rotated, prepare: (*rig).activating},
		{name: "retire", events: []string{"CRL_UPLOADED", "CA_ROTATED", "REVOKED auto1"}, live: -1, prepare: (*rig).retiring},
		{
			name: "retire a single root", singleRoot: true, prepare: (*rig).retiring,
			events: []string{"REVOKED auto1", "REVOKED local", "REVOKED", "REVOKED", "CA_ROTATED"}, live: -4,
		},
		// The certificate of a failed attempt is written to no file.
		{name: "renew its admin's certificate", events: []string{"SIGNED local"}, live: 1, startsOver: true, prepare: func(r *rig) attempt {
			r.must(r.activating())
			require.NoError(r.t, r.Listener().Keep(r.ctx))
			return func() (*x509.Certificate, error) { return nil, r.MaintainOnce(r.ctx) }
		}},
		// That of a failed attempt is revoked with the old ones, so no more hold than before.
		{name: "renew its server certificates", listeners: 2, prepare: func(r *rig) attempt {
			r.must(r.activating())
			require.NoError(r.t, r.KeepLocalAdmin(r.ctx))
			return func() (*x509.Certificate, error) { return nil, r.MaintainOnce(r.ctx) }
		}},
	}
}
