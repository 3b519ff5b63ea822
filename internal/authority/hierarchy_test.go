package authority_test

import (
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"math/big"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/cli/bootstrap"
	"github.com/fleetpki/fleetpki/internal/link/client"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/internal/offline"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/store/bolt"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

var thirtyYears = durationpb.New(30 * 365 * day)

func caService(t *testing.T, a *fleettest.Authority) pb.CAServiceClient {
	t.Helper()
	conn, err := client.Open(a.Dir, pb.Role_ROLE_ADMIN, nil)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	_, err = conn.RenewIfDue(t.Context(), time.Now())
	require.NoError(t, err)
	return pb.NewCAServiceClient(conn)
}

func chainIn(t *testing.T, dir string) []*x509.Certificate {
	t.Helper()
	certs, err := keyfile.ReadCertificates(datadir.Dir(dir).Bundle())
	require.NoError(t, err)
	return certs
}

func rotate(t *testing.T, a *fleettest.Authority, step pb.Step) {
	t.Helper()
	reply, err := caService(t, a).RotateCA(t.Context(), &pb.RotateCARequest{Step: step, Ttl: thirtyYears, Force: true, NoRevoke: true})
	require.NoError(t, err)
	require.True(t, reply.GetChanged())
}

// outsideRoot signs an authority's request as another CA's software would.
func outsideRoot(t *testing.T, a *fleettest.Authority, newKey bool, change func(*x509.Certificate)) *pb.Signed {
	t.Helper()
	reply, err := caService(t, a).RequestCA(t.Context(), &pb.RequestCARequest{NewKey: newKey})
	require.NoError(t, err)
	csr, err := x509.ParseCertificateRequest(reply.GetCsr())
	require.NoError(t, err)
	require.NoError(t, csr.CheckSignature())
	key, err := keyfile.Read(datadir.Dir(a.Dir).RootKey())
	require.NoError(t, err)
	root := chainIn(t, a.Dir)[1]
	template := &x509.Certificate{SerialNumber: big.NewInt(7), RawSubject: csr.RawSubject, ExtraExtensions: csr.Extensions, NotBefore: time.Now().Add(-day), NotAfter: root.NotAfter}
	change(template)
	der, err := x509.CreateCertificate(rand.Reader, template, root, csr.PublicKey, key)
	require.NoError(t, err)
	return &pb.Signed{Certificates: [][]byte{der}}
}

func TestWhatAnOutsideRootSignedIsChecked(t *testing.T) {
	a := fleettest.StartAuthority(t)
	before := chainIn(t, a.Dir)
	ownProfile := func(c *x509.Certificate) { c.ExtraExtensions, c.IsCA, c.BasicConstraintsValid = nil, true, true }
	for _, tt := range []struct {
		name            string
		change          func(*x509.Certificate)
		extend, publish string
	}{
		{"renamed", func(c *x509.Certificate) { c.RawSubject = before[1].RawSubject }, "another subject", "named"},
		{"own identifier", ownProfile, "subjectKeyIdentifier=", ""},
		{"no CA", func(c *x509.Certificate) { c.ExtraExtensions, c.SubjectKeyId = nil, before[0].SubjectKeyId }, "other constraints", "not a CA"},
		{"expired", func(c *x509.Certificate) { c.NotAfter = time.Now().Add(-time.Hour) }, "before the present one", "expired"},
		{"not yet valid", func(c *x509.Certificate) { c.NotBefore = time.Now().Add(day) }, "not yet valid", "not yet valid"},
		{"other names only", func(c *x509.Certificate) { c.PermittedDNSDomains = []string{"example.org"} }, "other constraints", "name constraints do not allow"},
		{"servers only", func(c *x509.Certificate) { c.ExtKeyUsage = []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth} }, "other constraints", "key usage"},
	} {
		t.Run(tt.name, func(t *testing.T) {
			_, err := caService(t, a).ExtendCA(t.Context(), &pb.ExtendCARequest{Signed: outsideRoot(t, a, false, tt.change)})
			requireKind(t, err, errkind.Invalid, tt.extend)
			if tt.publish != "" {
				_, err = caService(t, a).RotateCA(t.Context(), &pb.RotateCARequest{Step: pb.Step_STEP_PUBLISH, Signed: outsideRoot(t, a, true, tt.change)})
				requireKind(t, err, errkind.Invalid, tt.publish)
			}
			assert.Equal(t, before, chainIn(t, a.Dir))
		})
	}

	_, err := caService(t, a).ExtendCA(t.Context(), &pb.ExtendCARequest{Signed: outsideRoot(t, a, false, func(*x509.Certificate) {})})
	require.NoError(t, err)
	assert.Equal(t, before[1].NotAfter, chainIn(t, a.Dir)[0].NotAfter)

	host := a.Enrol("web1")
	_, err = caService(t, a).RotateCA(t.Context(), &pb.RotateCARequest{Step: pb.Step_STEP_PUBLISH, Signed: outsideRoot(t, a, true, ownProfile)})
	require.NoError(t, err)
	rotate(t, a, pb.Step_STEP_ACTIVATE)
	reply := a.Puppet(host).Do(http.MethodPost, "certificate_renewal", nil)
	require.Equal(t, http.StatusOK, reply.Status, reply.Body)
	assert.True(t, ca.IssuedBy(a.Puppet().Certificate("web1"), chainIn(t, a.Dir)[0]), "a renewal moves a host")
}

func TestExtendKeepsAnImportedCAsIdentity(t *testing.T) {
	dir, old := filepath.Join(t.TempDir(), "authority"), fleettest.CopyOldCA(t, "../offline/cadir/testdata/cadir-7")
	fleettest.ImportChecked(t, old.Options(dir))
	before := chainIn(t, dir)
	a := fleettest.ServeAuthority(t, dir)
	described, err := caService(t, a).DescribeCA(t.Context(), &pb.DescribeCARequest{})
	require.NoError(t, err)
	key, err := keyfile.Read(datadir.Dir(dir).RootKey())
	require.NoError(t, err)
	root, err := ca.NewIssuer(before[1], key)
	require.NoError(t, err)
	root, under, err := root.Extend(before[:1], time.Now(), thirtyYears.AsDuration())
	require.NoError(t, err)
	previous, err := x509.ParseRevocationList(described.GetDescription().GetRootCrl())
	require.NoError(t, err)
	crl, err := root.ResignCRL(previous, time.Now())
	require.NoError(t, err)

	signed := &pb.Signed{Certificates: [][]byte{under[0].Raw, root.Certificate().Raw}, Crls: [][]byte{crl}}
	for _, want := range []bool{true, false} {
		reply, err := caService(t, a).ExtendCA(t.Context(), &pb.ExtendCARequest{Signed: signed})
		require.NoError(t, err)
		assert.Equal(t, want, reply.GetChanged())
	}
	for i, cert := range chainIn(t, dir) {
		assert.Equal(t, before[i].RawSubject, cert.RawSubject)
		assert.Equal(t, before[i].SubjectKeyId, cert.SubjectKeyId)
		assert.True(t, cert.NotAfter.After(before[i].NotAfter))
		assert.Equal(t, cert.NotAfter, a.Puppet().CRLs()[1].NextUpdate)
	}
}

// expiredCA returns the directory of a single root that ended a month ago, as did its CRL.
func expiredCA(t *testing.T) string {
	t.Helper()
	dir, then := datadir.Dir(filepath.Join(t.TempDir(), "authority")), time.Now().AddDate(-6, -1, 0)
	_, err := offline.Init(t.Context(), offline.InitOptions{Dir: string(dir), KeyType: ca.ECP256, SingleRoot: true})
	require.NoError(t, err)
	cert := chainIn(t, string(dir))[0]
	id := ca.IssuerID(cert)
	key, err := keyfile.Read(filepath.Join(dir.SigningKeys(), id+".pem"))
	require.NoError(t, err)
	root, err := ca.NewRoot(cert.Subject.CommonName, key, then, 6*365*day)
	require.NoError(t, err)
	crl, err := root.SignCRL(nil, nil, then)
	require.NoError(t, err)

	backend, err := bolt.Open(dir.Store())
	require.NoError(t, err)
	db, err := state.Open(t.Context(), backend, time.Now)
	require.NoError(t, err)
	_, err = db.Change(t.Context(), nil, func(tx *state.Tx) error {
		tx.PutChain(&pb.Chain{Bundle: ca.EncodeCertificates(root.Certificate()), IssuerIds: []string{id}})
		tx.PutCRLs(&pb.CRL{IssuerId: id, Der: crl})
		return nil
	})
	require.NoError(t, errors.Join(err, db.Close()))
	return string(dir)
}

func TestExtendBringsAnExpiredCABack(t *testing.T) {
	dir := expiredCA(t)
	require.NoError(t, authority.WhileStopped(t.Context(), authority.Options{Dir: dir}, func(a *authority.Authority, admin authority.Caller) error {
		described, err := a.CA().Describe(t.Context(), admin, true)
		require.NoError(t, err)
		assert.Contains(t, described.GetWarnings()[0].GetFix(), "`fleetpki ca extend`")
		_, err = a.CA().Extend(t.Context(), admin, &pb.ExtendCARequest{Ttl: thirtyYears})
		return err
	}))
	a := fleettest.ServeAuthority(t, dir)
	a.Enrol("web1")
	status, err := a.Admin.Status(t.Context(), &pb.StatusRequest{})
	require.NoError(t, err)
	assert.Empty(t, status.GetWarnings())
}

func TestRetiringASingleRootRevokesItsLeaves(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "authority")
	_, err := offline.Init(t.Context(), offline.InitOptions{Dir: dir, KeyType: ca.ECP256, SingleRoot: true})
	require.NoError(t, err)
	a := fleettest.ServeAuthority(t, dir)
	host := a.Enrol("web1")
	rotate(t, a, pb.Step_STEP_PUBLISH)
	rotate(t, a, pb.Step_STEP_ACTIVATE)
	rotate(t, a, pb.Step_STEP_RETIRE)

	var listed []*big.Int
	for _, entry := range a.Puppet().CRLs()[1].RevokedCertificateEntries {
		listed = append(listed, entry.SerialNumber)
	}
	assert.Contains(t, listed, host.Leaf.SerialNumber, "compilers go on trusting the root")
	a.Stop()
	a.Start()
	assert.Equal(t, pb.State_STATE_REVOKED, fleettest.HostStates(t, a)["web1"])
}

func TestARetiredCAIsNotPublishedAgain(t *testing.T) {
	a := fleettest.StartAuthority(t)
	old := &pb.Signed{Certificates: [][]byte{chainIn(t, a.Dir)[0].Raw}}
	_, err := caService(t, a).RotateCA(t.Context(), &pb.RotateCARequest{Step: pb.Step_STEP_PUBLISH, Signed: outsideRoot(t, a, true, func(*x509.Certificate) {})})
	require.NoError(t, err)
	rotate(t, a, pb.Step_STEP_ACTIVATE)
	_, err = caService(t, a).RotateCA(t.Context(), &pb.RotateCARequest{Step: pb.Step_STEP_RETIRE, Force: true})
	requireKind(t, err, errkind.Conflict, "must revoke")
	rotate(t, a, pb.Step_STEP_RETIRE)
	a.Stop()
	a.Start()
	_, err = caService(t, a).RotateCA(t.Context(), &pb.RotateCARequest{Step: pb.Step_STEP_PUBLISH, Signed: old})
	requireKind(t, err, errkind.Invalid, "was retired")
}

func TestRetiringNamesEachSerialThatTheOldCAHasHad(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	first := chainIn(t, a.Dir)[0]
	_, err := caService(t, a).ExtendCA(t.Context(), &pb.ExtendCARequest{Signed: outsideRoot(t, a, false, func(*x509.Certificate) {})})
	require.NoError(t, err)
	second := chainIn(t, a.Dir)[0]
	_, err = caService(t, a).RotateCA(t.Context(), &pb.RotateCARequest{Step: pb.Step_STEP_PUBLISH, Signed: outsideRoot(t, a, true, func(c *x509.Certificate) { c.SerialNumber = big.NewInt(8) })})
	require.NoError(t, err)
	rotate(t, a, pb.Step_STEP_ACTIVATE)
	_, err = caService(t, a).RotateCA(t.Context(), &pb.RotateCARequest{Step: pb.Step_STEP_RETIRE, Force: true})
	requireKind(t, err, errkind.Conflict, ca.ListSerials([]*x509.Certificate{second, first}))
}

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
