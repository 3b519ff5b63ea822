package authority_test

import (
	"crypto/x509"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/client"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
	"github.com/fleetpki/fleetpki/test/support/pgtest"
)

func poolRequest(pattern string, uses uint32) *pb.CreateTokenRequest {
	return &pb.CreateTokenRequest{Grant: &pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: pattern, AltNames: []string{"puppet"}}, Uses: uses, Ttl: durationpb.New(day)}
}

func tryPool(t *testing.T, a *fleettest.Authority, dir string, with token.Token, name string) error {
	_, err := client.JoinAs(t.Context(), dir, pb.Role_ROLE_FRONTEND, []string{a.GRPCAddress}, with, name)
	return err
}

// poolMember is a frontend of a pool, without the process.
type poolMember struct {
	pb.FrontendServiceClient
	t    *testing.T
	conn *client.Client
}

func joinPool(t *testing.T, a *fleettest.Authority, with token.Token, name string) poolMember {
	t.Helper()
	dir := t.TempDir()
	require.NoError(t, tryPool(t, a, dir, with, name))
	conn, err := client.Open(dir, pb.Role_ROLE_FRONTEND, nil)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return poolMember{pb.NewFrontendServiceClient(conn), t, conn}
}

func (m poolMember) depart() {
	m.t.Helper()
	_, err := m.Depart(m.t.Context(), &pb.DepartRequest{})
	require.NoError(m.t, err)
}

func (m poolMember) certifyCompiler() *x509.Certificate {
	m.t.Helper()
	csr, err := keyfile.Request(fleettest.NewKey(m.t))
	require.NoError(m.t, err)
	reply, err := m.CertifyCompiler(m.t.Context(), &pb.CertifyCompilerRequest{Csr: csr})
	require.NoError(m.t, err)
	cert, err := x509.ParseCertificate(reply.GetCertificate())
	require.NoError(m.t, err)
	return cert
}

// awaited returns the frontends that a revocation waits for.
func awaited(t *testing.T, a *fleettest.Authority) (names []string) {
	t.Helper()
	status, err := a.Admin.Status(t.Context(), &pb.StatusRequest{})
	require.NoError(t, err)
	for _, f := range status.GetFrontends() {
		names = append(names, f.GetName())
	}
	return names
}

func ofKind(kind pb.Kind, name string) *pb.Selection {
	return &pb.Selection{Targets: []*pb.Target{{Kind: kind, Name: name}}}
}

func lastOfFrontend(t *testing.T, a *fleettest.Authority, name string) *pb.HistoryItem {
	t.Helper()
	reply, err := a.Admin.Show(t.Context(), &pb.ShowRequest{Name: name, Kind: pb.Kind_KIND_FRONTEND})
	require.NoError(t, err)
	return reply.GetHistory()[len(reply.GetHistory())-1]
}

func TestPoolTokensAreVetted(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	for want, spoil := range map[string]func(*pb.CreateTokenRequest){
		"leave out --replace": func(r *pb.CreateTokenRequest) { r.Replace = true },
		"from 5s to 7d":       func(r *pb.CreateTokenRequest) { r.Terms = &pb.Terms{CertTtl: durationpb.New(8 * day)} },
		"change --cert-ttl":   func(r *pb.CreateTokenRequest) { r.Terms = &pb.Terms{CertTtl: durationpb.New(time.Second)} },
		"--retire-after":      func(r *pb.CreateTokenRequest) { r.Terms = &pb.Terms{RetireAfter: durationpb.New(day)} },
		"matches no name":     func(r *pb.CreateTokenRequest) { r.Grant.Name = "a/b *" },
		"give --name a glob":  func(r *pb.CreateTokenRequest) { r.Grant.Name = "c1" },
		"if its --name is a glob": func(r *pb.CreateTokenRequest) {
			r.Grant.Name, r.Uses, r.Terms = "c1", 1, &pb.Terms{CertTtl: durationpb.New(day)}
		},
	} {
		request := poolRequest("c-*", 2)
		spoil(request)
		_, err := a.Admin.CreateToken(t.Context(), request)
		requireKind(t, err, errkind.Invalid, want)
	}
	requireKind(t, tryPool(t, a, t.TempDir(), frontendToken(a, "fe1"), "fe2"), errkind.Conflict, "the token is for fe1")
	requireKind(t, tryPool(t, a, t.TempDir(), a.Token(poolRequest("c-[0-9]", 2)), "c-x"), errkind.Conflict, "does not cover")
}

func TestAPoolTakesNobodysName(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	with, decided := a.Token(poolRequest("*", 3)), outcomes(t)
	joinPool(t, a, with, "peer")
	via := frontend(a, "fixed")
	frontend(a, "former")
	frontendToken(a, "expected")
	a.Join(&pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "alice"})
	a.Join(&pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "bob"})
	a.Enrol("web1")
	a.Enrol("stolen")
	offer(t, via, "Minion1", fleettest.SaltKey(t, 0))
	decided(a.Admin.Accept(t.Context(), &pb.AcceptRequest{Selection: fleettest.Names("Minion1")}))
	for _, s := range []*pb.Selection{fleettest.Names("stolen"), ofKind(pb.Kind_KIND_FRONTEND, "former"), ofKind(pb.Kind_KIND_ADMIN, "bob")} {
		decided(a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: s}))
	}

	for name, want := range map[string]string{
		"peer": "has not left", "PEER": "has not left", "fixed": "outside the pool", "former": "was revoked", "expected": "has yet to join",
		"localhost": "an authority", "puppet": "an authority or a frontend", "alice": "an admin", "bob": "admin",
		"web1": "enrolled or revoked", "stolen": "enrolled or revoked", "minion1": "enrolled or revoked",
		"10.0.0.1": "is an address", "a/b": "--name", "*": "--name",
	} {
		requireKind(t, tryPool(t, a, t.TempDir(), with, name), errkind.Conflict, want)
	}

	// Anyone can leave a request, and none of those refusals has spent a use.
	a.Puppet().Submit("squatted", fleettest.CSR(t, "squatted", fleettest.NewKey(t)))
	assert.ElementsMatch(t, []string{"squatted", "puppet"}, joinPool(t, a, with, "squatted").certifyCompiler().DNSNames)
	joinPool(t, a, with, "third")
	requireKind(t, tryPool(t, a, t.TempDir(), with, "fourth"), errkind.Unauthenticated, "already been used")
}

func TestOnlyAPoolsFrontendLeaves(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	_, err := frontend(a, "fixed").Depart(t.Context(), &pb.DepartRequest{})
	requireKind(t, err, errkind.Conflict, "only a frontend of a pool")

	with := a.Token(poolRequest("c-*", 9))
	m := joinPool(t, a, with, "c-1")
	assert.Equal(t, time.Hour, m.conn.Certificate().NotAfter.Sub(m.conn.Certificate().NotBefore)-day)
	compiler := m.certifyCompiler()
	assert.Equal(t, day, compiler.NotAfter.Sub(compiler.NotBefore)-day)
	m.depart()
	assert.Equal(t, []string{"fixed"}, awaited(t, a))
	assert.Equal(t, pb.Action_ACTION_LEFT, lastOfFrontend(t, a, "c-1").GetEvent().GetAction())
	assert.True(t, a.Puppet().Lists(compiler))
	assert.True(t, a.Puppet().Lists(m.conn.Certificate()))
	_, err = m.GetHost(t.Context(), &pb.GetHostRequest{Name: "c-1"})
	requireKind(t, err, errkind.Unauthenticated, "revoked")

	// Leaving does not undo what an admin decided about the compiler.
	m = joinPool(t, a, with, "c-1")
	m.certifyCompiler()
	outcomes(t)(a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: ofKind(pb.Kind_KIND_PUPPET, "c-1")}))
	m.depart()
	requireKind(t, tryPool(t, a, t.TempDir(), with, "c-1"), errkind.Conflict, "enrolled or revoked")
}

func TestAnAdminDecidesOnAPoolsName(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	with, name, decided := a.Token(poolRequest("c-*", 9)), ofKind(pb.Kind_KIND_FRONTEND, "c-1"), outcomes(t)
	for _, before := range []func(poolMember){func(poolMember) {}, poolMember.depart} {
		m := joinPool(t, a, with, "c-1")
		m.certifyCompiler()
		before(m)
		revoked := decided(a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: name}))
		assert.Equal(t, changed, revoked[0].GetResult())
		requireKind(t, tryPool(t, a, t.TempDir(), with, "c-1"), errkind.Conflict, "clean --kind frontend c-1")
		decided(a.Admin.Clean(t.Context(), &pb.CleanRequest{Selection: name}))
	}
	joinPool(t, a, with, "c-1")
	decided(a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: name, Reason: 1}))
	requireKind(t, tryPool(t, a, t.TempDir(), with, "c-2"), errkind.Unauthenticated, "has been revoked")
}

func TestAPoolForgetsWhatHasEnded(t *testing.T) {
	t.Parallel()
	var c clock
	a := fleettest.StartAuthority(t, c.install)
	with := a.Token(poolRequest("c-*", 9))
	frontend(a, "fixed")
	joinPool(t, a, with, "c-early").depart()
	compiler := joinPool(t, a, with, "c-killed").certifyCompiler()
	stays := joinPool(t, a, with, "c-stays")
	c.advance(40 * time.Minute)
	renewed, err := stays.conn.RenewIfDue(t.Context(), a.Options.Now())
	require.NoError(t, err)
	require.True(t, renewed)
	requireKind(t, tryPool(t, a, t.TempDir(), with, "c-killed"), errkind.Conflict, "has not left")
	assert.Equal(t, []string{"c-killed", "c-stays", "fixed"}, awaited(t, a))

	c.advance(40 * time.Minute)
	for deadline := time.Now().Add(time.Minute); !a.Puppet().Lists(compiler); time.Sleep(20 * time.Millisecond) {
		require.True(t, time.Now().Before(deadline), "the compiler of the frontend that was killed is not revoked")
	}
	assert.Equal(t, []string{"c-stays", "fixed"}, awaited(t, a))
	assert.Contains(t, lastOfFrontend(t, a, "c-killed").GetEvent().GetDetail(), "has outlived it")
	renewed, err = stays.conn.RenewIfDue(t.Context(), a.Options.Now())
	require.NoError(t, err)
	require.True(t, renewed)

	joinPool(t, a, with, "c-new")
	assert.Equal(t, []string{"c-killed REVOKED", "c-new SIGNED", "c-stays SIGNED", "c-stays SIGNED", "fixed SIGNED"}, rows(list(t, a.Admin, &pb.ListRequest{Kind: pb.Kind_KIND_FRONTEND})))
	joinPool(t, a, with, "c-killed")
	joinPool(t, a, with, "c-early")
	admin, _ := a.Join(&pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "auditor"})
	verdict, err := pb.NewAuditServiceClient(admin).Verify(t.Context(), &pb.VerifyRequest{})
	require.NoError(t, err)
	assert.Empty(t, verdict.GetFault())
}

func TestAPoolsTokenHasOneMasterKeySigned(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	request := poolRequest("m-*", 9)
	request.Grant.SaltMaster = true
	with, shared := a.Token(request), &pb.RegisterMasterRequest{PublicKey: []byte(fleettest.SaltKey(t, 0))}
	for _, name := range []string{"m-1", "m-2"} {
		m := joinPool(t, a, with, name)
		reply, err := m.RegisterMaster(t.Context(), shared)
		require.NoError(t, err)
		assert.NotEmpty(t, reply.GetMaster().GetSignatureSha1())
		m.depart()
		assert.Contains(t, lastOfFrontend(t, a, name).GetEvent().GetDetail(), "cannot be withdrawn")
	}
	_, err := joinPool(t, a, with, "m-1").RegisterMaster(t.Context(), &pb.RegisterMasterRequest{PublicKey: []byte(fleettest.SaltKey(t, 1))})
	requireKind(t, err, errkind.Conflict, "only one master key")
}

func testPoolAtBoth(t *testing.T, server *pgtest.Server) {
	a, b := startPair(t, server.NewDatabase())
	race := func(with token.Token, name func(int) string) int32 {
		var joined atomic.Int32
		var racers sync.WaitGroup
		for i := range 6 {
			dir, at := t.TempDir(), []*fleettest.Authority{a, b}[i%2]
			racers.Go(func() {
				if tryPool(t, at, dir, with, name(i)) == nil {
					joined.Add(1)
				}
			})
		}
		racers.Wait()
		return joined.Load()
	}
	assert.EqualValues(t, 1, race(a.Token(poolRequest("c-*", 9)), func(int) string { return "c-same" }))
	assert.EqualValues(t, 2, race(a.Token(poolRequest("c-*", 2)), func(i int) string { return fmt.Sprint("c-", i) }))

	m := joinPool(t, a, b.Token(poolRequest("d-*", 1)), "d-1")
	assert.Contains(t, awaited(t, b), "d-1")
	m.depart()
	assert.NotContains(t, awaited(t, b), "d-1")
}
