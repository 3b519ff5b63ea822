package authority_test

import (
	"crypto"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net/http"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/cli/bootstrap"
	"github.com/fleetpki/fleetpki/internal/link/client"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
	"github.com/fleetpki/fleetpki/internal/offline"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func describe(t *testing.T, a *fleettest.Authority) *pb.CADescription {
	t.Helper()
	reply, err := caService(t, a).DescribeCA(t.Context(), &pb.DescribeCARequest{})
	require.NoError(t, err)
	return reply.GetDescription()
}

func tryStep(t *testing.T, a *fleettest.Authority, request *pb.RotateCARequest) error {
	t.Helper()
	_, err := caService(t, a).RotateCA(t.Context(), request)
	return err
}

func publishNext(t *testing.T, a *fleettest.Authority) {
	t.Helper()
	require.NoError(t, tryStep(t, a, &pb.RotateCARequest{Step: pb.Step_STEP_PUBLISH, Signed: outsideRoot(t, a, true, func(*x509.Certificate) {})}))
}

// stepAndSettle restarts the authority, so that its own certificates have moved when it returns.
func stepAndSettle(t *testing.T, a *fleettest.Authority, step pb.Step) {
	t.Helper()
	rotate(t, a, step)
	a.Stop()
	a.Start()
}

func hostsAmong(dependents []*pb.Dependents) []string {
	for _, d := range dependents {
		if d.GetRole() == pb.Role_ROLE_AGENT {
			return d.GetNames()
		}
	}
	return nil
}

func TestRetireWaitsUntilARenewalHasArrived(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	timed, stock := a.Enrol("web1"), a.Enrol("stock1")
	publishNext(t, a)
	stepAndSettle(t, a, pb.Step_STEP_ACTIVATE)
	next, old := ca.IssuerID(chainIn(t, a.Dir)[0]), ca.IssuerID(chainIn(t, a.Dir)[1])
	via := frontend(a, "fe1")
	checkIn := func(issuer string) {
		_, err := via.CheckIn(t.Context(), signedBy(t, timed.PrivateKey.(crypto.Signer), &pb.CheckIn{Holding: &pb.Holding{IssuerId: issuer}}))
		require.NoError(t, err)
	}

	// Both are issued a certificate, and neither reply arrives.
	checkIn(old)
	require.Equal(t, http.StatusOK, a.Puppet(stock).Do(http.MethodPost, "certificate_renewal", nil).Status)
	require.Len(t, list(t, a.Admin, &pb.ListRequest{Issuer: next}), 2)
	assert.Len(t, list(t, a.Admin, &pb.ListRequest{Issuer: old}), 1)
	retire := &pb.RotateCARequest{Step: pb.Step_STEP_RETIRE, NoRevoke: true}
	requireKind(t, tryStep(t, a, retire), errkind.Conflict, "(agent: web1)")

	checkIn(next)
	requireKind(t, tryStep(t, a, retire), errkind.Conflict, "(stock1)")
	retire.AllowUnknown = true
	requireKind(t, tryStep(t, a, retire), errkind.Conflict, "fe1: it is not connected")

	renewed := a.Puppet().Certificate("stock1")
	a.Puppet(tls.Certificate{Certificate: [][]byte{renewed.Raw}, PrivateKey: stock.PrivateKey, Leaf: renewed}).Certificate("stock1")
	soon(t, "the use of the new certificate confirms it", func() bool { return describe(t, a).GetUnconfirmed().GetCount() == 0 })
}

func TestAHostCountsForAsLongAsItCanRenew(t *testing.T) {
	t.Parallel()
	var c clock
	a := fleettest.StartAuthority(t, c.install, func(o *authority.Options) { o.CertTTL, o.RenewalGrace = time.Hour, 2*time.Hour })
	a.Enrol("web1")
	publishNext(t, a)
	c.advance(2 * time.Hour)
	require.Equal(t, "expired", show(t, a, "web1").GetEntries()[0].GetNote())
	d := describe(t, a)
	assert.Equal(t, []string{"web1"}, d.GetUnknown().GetNames())
	assert.Equal(t, []string{"web1"}, hostsAmong(d.GetDependents()))

	c.advance(2 * time.Hour)
	d = describe(t, a)
	assert.Empty(t, d.GetUnknown().GetNames())
	assert.Empty(t, hostsAmong(d.GetDependents()))
}

// Under a company's root, a client pins the CA of its own certificate, and follows only the succession.
func TestPinsFollowARotationToAndFro(t *testing.T) {
	t.Parallel()
	corp := newCompany(t, "Example Corp Root")
	a := corp.startFleet()
	secret := adminToken(a, "alice")
	_, bob := a.Join(&pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "bob"})
	host := bootstrap.Options{Server: a.PuppetAddress, Root: secret.Root(), Name: "web1", Dir: t.TempDir(), KeyType: ca.RSA2048, Timeout: time.Minute, Notef: t.Logf}
	_, err := bootstrap.Puppet(t.Context(), bootstrap.PuppetOptions{Options: host})
	require.NoError(t, err)
	host.Root = peerid.Pin{}
	renewsUnder := func(issuer *x509.Certificate) {
		t.Helper()
		result, err := bootstrap.Renew(t.Context(), bootstrap.RenewOptions{Options: host})
		require.NoError(t, err)
		require.True(t, ca.IssuedBy(result.Certificate, issuer))
		require.NoError(t, callAsAdmin(t, bob, a))
	}
	publish := func() *x509.Certificate {
		request, err := caService(t, a).RequestCA(t.Context(), &pb.RequestCARequest{NewKey: true})
		require.NoError(t, err)
		cert := corp.sign(request.GetCsr())
		require.NoError(t, tryStep(t, a, &pb.RotateCARequest{Step: pb.Step_STEP_PUBLISH, Signed: &pb.Signed{Certificates: [][]byte{cert.Raw}}}))
		return cert
	}
	old, next := chainIn(t, a.Dir)[0], publish()

	renewsUnder(old)
	require.NoError(t, tryStep(t, a, &pb.RotateCARequest{Step: pb.Step_STEP_ACTIVATE_ONLY, Only: []string{"web1"}}))
	renewsUnder(next)
	renewsUnder(next)
	for range 2 {
		stepAndSettle(t, a, pb.Step_STEP_ACTIVATE)
		renewsUnder(next)
		stepAndSettle(t, a, pb.Step_STEP_DEACTIVATE)
		renewsUnder(old)
	}
	assert.Len(t, describe(t, a).GetChain().GetSuccession(), 3)
	requireKind(t, tryStep(t, a, &pb.RotateCARequest{Step: pb.Step_STEP_ABANDON}), errkind.Conflict, "must revoke")
	require.NoError(t, tryStep(t, a, &pb.RotateCARequest{Step: pb.Step_STEP_ABANDON, NoRevoke: true}))

	third := publish()
	stepAndSettle(t, a, pb.Step_STEP_ACTIVATE)
	renewsUnder(third)
	require.NoError(t, enrolWithPin(t, a, "web2", secret.Root()))
	require.NoError(t, enrolWithPin(t, a, "web3", peerid.PinOf(corp.root.Certificate(), next)))
}

func TestASingleRootRevokesTheIntermediateThatItGivesUp(t *testing.T) {
	t.Parallel()
	dir := filepath.Join(t.TempDir(), "authority")
	_, err := offline.Init(t.Context(), offline.InitOptions{Dir: dir, KeyType: ca.ECP256, SingleRoot: true})
	require.NoError(t, err)
	a := fleettest.ServeAuthority(t, dir)
	host := a.Enrol("web1")
	rotate(t, a, pb.Step_STEP_PUBLISH)
	stepAndSettle(t, a, pb.Step_STEP_ACTIVATE)
	next := chainIn(t, a.Dir)[0]
	require.Equal(t, http.StatusOK, a.Puppet(host).Do(http.MethodPost, "certificate_renewal", nil).Status)
	stepAndSettle(t, a, pb.Step_STEP_DEACTIVATE)

	requireKind(t, tryStep(t, a, &pb.RotateCARequest{Step: pb.Step_STEP_ABANDON}), errkind.Conflict, "(agent: web1)")
	require.NoError(t, tryStep(t, a, &pb.RotateCARequest{Step: pb.Step_STEP_ABANDON, Force: true}))
	assert.True(t, a.Puppet().Lists(next))
	assert.True(t, a.Puppet().Lists(host.Leaf), "a host that is listed as revoked has no certificate that holds")
	assert.Equal(t, pb.State_STATE_REVOKED, fleettest.HostStates(t, a)["web1"])
}

func TestAServerThatLagsHoldsTheFirstHostsUp(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	a.Enrol("web1")
	a.Enrol("web2")
	publishNext(t, a)
	first := &pb.RotateCARequest{Step: pb.Step_STEP_ACTIVATE_ONLY, Only: []string{"web1"}}
	requireKind(t, tryStep(t, a, first), errkind.Conflict, "what 1 of them hold")

	a.Puppet().Submit("compiler1", fleettest.CSR(t, "compiler1", fleettest.NewKey(t), func(r *x509.CertificateRequest) { r.DNSNames = []string{"puppet.example.com"} }))
	outcomes(t)(a.Admin.Sign(t.Context(), &pb.SignRequest{Selection: fleettest.Names("compiler1"), AllowAltNames: true}))
	requireKind(t, tryStep(t, a, first), errkind.Conflict, "what 2 of them hold")

	frontend(a, "fe1")
	first.AllowUnknown = true
	requireKind(t, tryStep(t, a, first), errkind.Conflict, "fe1: it is not connected")
}

func TestAFrontendThatWasCutOffGetsItsCompilerBack(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	request, err := keyfile.Request(fleettest.NewKey(t))
	require.NoError(t, err)
	certify := func(via pb.FrontendServiceClient) {
		_, err := via.CertifyCompiler(t.Context(), &pb.CertifyCompilerRequest{Csr: request})
		require.NoError(t, err)
	}
	certify(frontend(a, "fe1"))
	publishNext(t, a)
	assert.Empty(t, describe(t, a).GetUnknown().GetNames(), "its frontend answers for a compiler")
	stepAndSettle(t, a, pb.Step_STEP_ACTIVATE)
	stepAndSettle(t, a, pb.Step_STEP_RETIRE)
	require.Equal(t, pb.State_STATE_REVOKED, fleettest.HostStates(t, a)["fe1"])

	dir := t.TempDir()
	secret := a.Token(&pb.CreateTokenRequest{Grant: &pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "fe1"}, Replace: true})
	_, err = client.Join(t.Context(), dir, pb.Role_ROLE_FRONTEND, []string{a.GRPCAddress}, secret)
	require.NoError(t, err)
	conn, err := client.Open(dir, pb.Role_ROLE_FRONTEND, []string{a.GRPCAddress})
	require.NoError(t, err)
	defer conn.Close()
	certify(pb.NewFrontendServiceClient(conn))
}

func TestHostsThatAnEarlierReleaseCutOffAreMarked(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	a.Enrol("web1")
	publishNext(t, a)
	stepAndSettle(t, a, pb.Step_STEP_ACTIVATE)
	a.Enrol("web2")
	a.Stop()

	// It kept no succession, and changed only the chain.
	chain := slices.Delete(chainIn(t, a.Dir), 1, 2)
	db, err := state.OpenFile(t.Context(), datadir.Dir(a.Dir).Store(), time.Now)
	require.NoError(t, err)
	_, err = db.Change(t.Context(), nil, func(tx *state.Tx) error {
		tx.PutChain(&pb.Chain{Bundle: ca.EncodeCertificates(chain...), IssuerIds: []string{ca.IssuerID(chain[0])}})
		return nil
	})
	require.NoError(t, errors.Join(err, db.Close()))
	a.Start()
	assert.Equal(t, map[string]pb.State{"web1": pb.State_STATE_REVOKED, "web2": pb.State_STATE_SIGNED}, fleettest.HostStates(t, a))
}

// The frontends and admins of earlier releases take a retired CA's key, wherever it is shown, for an impostor's.
func TestARetiredCAIsShownOnlyToClientsThatAsk(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	old := chainIn(t, a.Dir)[0]
	publishNext(t, a)
	stepAndSettle(t, a, pb.Step_STEP_ACTIVATE)
	rotate(t, a, pb.Step_STEP_RETIRE)
	showsOld := func(protocols ...string) bool {
		dialer := tls.Dialer{Config: &tls.Config{InsecureSkipVerify: true, NextProtos: protocols}}
		conn, err := dialer.DialContext(t.Context(), "tcp", a.GRPCAddress)
		require.NoError(t, err)
		defer conn.Close()
		return slices.ContainsFunc(conn.(*tls.Conn).ConnectionState().PeerCertificates, func(cert *x509.Certificate) bool { return ca.SameKey(cert.PublicKey, old.PublicKey) })
	}
	assert.False(t, showsOld("h2"))
	assert.True(t, showsOld("h2", peerid.WantsSuccession))
}
