package authority_test

import (
	"crypto/x509"
	"strings"
	"time"

	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
)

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
		{name: "retire", events: []string{"CRL_UPLOADED", "CA_ROTATED"}, prepare: (*rig).retiring},
		{
			name: "retire a single root", singleRoot: true, prepare: (*rig).retiring,
			events: []string{"REVOKED auto1", "REVOKED local", "REVOKED", "REVOKED", "CA_ROTATED"}, live: -4,
		},
		// The certificate of a failed attempt is written to no file.
		{name: "renew its admin's certificate", events: []string{"SIGNED local"}, live: 1, startsOver: true, prepare: func(r *rig) attempt {
			r.must(r.activating())
			require.NoError(r.t, r.Listener().Keep(r.ctx))
			return func() (*x509.Certificate, error) { return nil, r.Upkeep(r.ctx) }
		}},
		// That of a failed attempt is revoked with the old ones, so no more hold than before.
		{name: "renew its server certificates", listeners: 2, prepare: func(r *rig) attempt {
			r.must(r.activating())
			require.NoError(r.t, r.KeepLocalAdmin(r.ctx))
			return func() (*x509.Certificate, error) { return nil, r.Upkeep(r.ctx) }
		}},
	}
}
