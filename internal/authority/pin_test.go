package authority_test

import (
	"crypto/x509"
	"encoding/pem"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/cli/bootstrap"
	"github.com/fleetpki/fleetpki/internal/link/client"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/internal/offline"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

// company is a root with several fleets under it.
type company struct {
	t    *testing.T
	root *ca.Issuer
}

func newCompany(t *testing.T, name string) company {
	t.Helper()
	key, err := ca.ECP256.Generate()
	require.NoError(t, err)
	root, err := ca.NewRoot(name, key, time.Now(), 9000*day)
	require.NoError(t, err)
	return company{t, root}
}

func (c company) sign(der []byte) *x509.Certificate {
	csr, err := x509.ParseCertificateRequest(der)
	require.NoError(c.t, err)
	cert, err := c.root.SignIntermediate(csr.Subject.CommonName, csr.PublicKey, time.Now(), 900*day)
	require.NoError(c.t, err)
	return cert
}

func (c company) startFleet() *fleettest.Authority {
	t, dir := c.t, c.t.TempDir()
	opts := offline.InitOptions{Dir: filepath.Join(dir, "authority"), KeyType: ca.ECP256}
	file := filepath.Join(dir, "exchanged.pem")
	_, err := offline.RequestCA(t.Context(), opts, file)
	require.NoError(t, err)
	text, err := os.ReadFile(file)
	require.NoError(t, err)
	block, _ := pem.Decode(text)
	require.NoError(t, os.WriteFile(file, ca.EncodeCertificates(c.sign(block.Bytes), c.root.Certificate()), 0o600))
	crl, err := c.root.SignCRL(nil, nil, time.Now())
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(file+".crl", ca.EncodeCRL(crl), 0o600))
	_, err = offline.InitFromChain(t.Context(), opts, []string{file}, []string{file + ".crl"})
	require.NoError(t, err)
	return fleettest.ServeAuthority(t, opts.Dir, func(o *authority.Options) { o.Autosign = "true" })
}

// activateNewCA restarts the authority, so that its own certificates have moved when it returns.
func (c company) activateNewCA(a *fleettest.Authority) {
	t := c.t
	request, err := caService(t, a).RequestCA(t.Context(), &pb.RequestCARequest{NewKey: true})
	require.NoError(t, err)
	_, err = caService(t, a).RotateCA(t.Context(), &pb.RotateCARequest{Step: pb.Step_STEP_PUBLISH, Signed: &pb.Signed{Certificates: [][]byte{c.sign(request.GetCsr()).Raw}}})
	require.NoError(t, err)
	rotate(t, a, pb.Step_STEP_ACTIVATE)
	a.Stop()
	a.Start()
}

func adminToken(a *fleettest.Authority, name string) token.Token {
	return a.Token(&pb.CreateTokenRequest{Grant: &pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: name}})
}

func enrolWithPin(t *testing.T, a *fleettest.Authority, name string, pinned peerid.Pin) error {
	t.Helper()
	_, err := bootstrap.Puppet(t.Context(), bootstrap.PuppetOptions{Options: bootstrap.Options{
		Server: a.PuppetAddress, Root: pinned, Name: name, Dir: t.TempDir(), KeyType: ca.RSA2048, Timeout: 10 * time.Second, Notef: t.Logf,
	}})
	return err
}

// callAsAdmin does what each command does.
func callAsAdmin(t *testing.T, dir string, a *fleettest.Authority) error {
	t.Helper()
	conn, err := client.Open(dir, pb.Role_ROLE_ADMIN, []string{a.GRPCAddress})
	require.NoError(t, err)
	defer conn.Close()
	_, _ = conn.RenewIfDue(t.Context(), time.Now())
	_, err = pb.NewAdminServiceClient(conn).Status(t.Context(), &pb.StatusRequest{})
	return err
}

func TestASiblingCAFitsNoPin(t *testing.T) {
	for _, rootName := range []string{"Example Corp Root", "fleetpki root abcdefgh"} {
		t.Run(rootName, func(t *testing.T) {
			corp := newCompany(t, rootName)
			production, staging := corp.startFleet(), corp.startFleet()
			secret := adminToken(production, "alice")
			_, joined := production.Join(&pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "bob"})

			for _, stage := range []string{"before", "after"} {
				require.ErrorContains(t, enrolWithPin(t, staging, stage, secret.Root()), "expected fingerprint")
				require.NoError(t, enrolWithPin(t, production, stage, secret.Root()))
				require.ErrorContains(t, enrolWithPin(t, production, stage, ca.KeyHash(corp.root.Certificate())), "other CAs may share")

				_, err := client.Join(t.Context(), t.TempDir(), pb.Role_ROLE_ADMIN, []string{staging.GRPCAddress}, secret)
				require.ErrorIs(t, err, client.ErrImpostor)
				_, err = client.Join(t.Context(), joined, pb.Role_ROLE_ADMIN, []string{staging.GRPCAddress}, adminToken(staging, "bob"))
				require.ErrorContains(t, err, "belongs to another CA than the token")

				require.ErrorIs(t, callAsAdmin(t, joined, staging), client.ErrImpostor)
				require.NoError(t, callAsAdmin(t, joined, production))
				if stage == "before" {
					corp.activateNewCA(production)
					corp.activateNewCA(staging)
				}
			}
			assert.Equal(t, secret.Root(), adminToken(production, "carol").Root())
			_, err := client.Join(t.Context(), t.TempDir(), pb.Role_ROLE_ADMIN, []string{production.GRPCAddress}, secret)
			require.NoError(t, err)
		})
	}
}

func TestUnderItsOwnRootThePinIsTheRootsKey(t *testing.T) {
	a := fleettest.StartAuthority(t)
	chain := chainIn(t, a.Dir)
	require.True(t, strings.HasPrefix(chain[1].Subject.CommonName, "fleetpki root"))
	assert.Equal(t, ca.KeyHash(chain[1]), adminToken(a, "alice").Root())
}
