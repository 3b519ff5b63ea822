package authority_test

import (
	"crypto/x509"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/client"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func frontendToken(a *fleettest.Authority, name string) token.Token {
	return a.Token(&pb.CreateTokenRequest{Grant: &pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: name}})
}

func join(t *testing.T, a *fleettest.Authority, dir string, role pb.Role, with token.Token) error {
	_, err := client.Join(t.Context(), dir, role, []string{a.GRPCAddress}, with)
	return err
}

func TestBadTokenJoinsNothing(t *testing.T) {
	var c clock
	a := fleettest.StartAuthority(t, c.install)
	spent, expired := frontendToken(a, "fe1"), frontendToken(a, "fe2")
	require.NoError(t, join(t, a, t.TempDir(), pb.Role_ROLE_FRONTEND, spent))
	c.advance(2 * time.Hour)
	forged, err := token.New(spent.Root())
	require.NoError(t, err)

	for _, tt := range []struct {
		name  string
		role  pb.Role
		token token.Token
		want  string
	}{
		{"spent", pb.Role_ROLE_FRONTEND, spent, "already been used"},
		{"expired", pb.Role_ROLE_FRONTEND, expired, "expired"},
		{"made up", pb.Role_ROLE_FRONTEND, forged, "does not know the token"},
		{"for another role", pb.Role_ROLE_ADMIN, frontendToken(a, "fe3"), "for the role frontend"},
		{"of another CA", pb.Role_ROLE_FRONTEND, frontendToken(fleettest.StartAuthority(t), "fe4"), "another CA"},
	} {
		dir := t.TempDir()
		requireKind(t, join(t, a, dir, tt.role, tt.token), errkind.Unauthenticated, tt.want)
		assert.NoFileExists(t, datadir.Dir(dir).Certificate(tt.role), tt.name)
	}
	assert.Equal(t, []string{"fe1 SIGNED"}, rows(list(t, a.Admin, &pb.ListRequest{Kind: pb.Kind_KIND_FRONTEND})))
}

func TestOneOfManyRacersGetsTheToken(t *testing.T) {
	a := fleettest.StartAuthority(t)
	shared := a.Token(&pb.CreateTokenRequest{Grant: &pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "ops"}, Uses: 2})
	var errs [8]error
	var wg sync.WaitGroup
	for i := range errs {
		dir := t.TempDir()
		wg.Go(func() { errs[i] = join(t, a, dir, pb.Role_ROLE_ADMIN, shared) })
	}
	wg.Wait()
	assert.Len(t, list(t, a.Admin, &pb.ListRequest{Kind: pb.Kind_KIND_ADMIN, Pattern: "ops"}), 2)
}

func TestJoinRetryGetsTheSameCertificate(t *testing.T) {
	a := fleettest.StartAuthority(t)
	dir, with := t.TempDir(), frontendToken(a, "fe1")
	require.NoError(t, join(t, a, dir, pb.Role_ROLE_FRONTEND, with))
	first := fleettest.Credentials(t, dir, pb.Role_ROLE_FRONTEND)
	require.NoError(t, os.Remove(datadir.Dir(dir).Certificate(pb.Role_ROLE_FRONTEND)))

	require.NoError(t, join(t, a, dir, pb.Role_ROLE_FRONTEND, with))
	assert.Equal(t, first.Certificate, fleettest.Credentials(t, dir, pb.Role_ROLE_FRONTEND).Certificate)
}

func TestProofCannotBeMovedToAnotherKey(t *testing.T) {
	a := fleettest.StartAuthority(t)
	conn, _ := a.Join(&pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "fe1"})
	rightful, err := x509.MarshalPKIXPublicKey(fleettest.NewKey(t).Public())
	require.NoError(t, err)
	other, err := keyfile.Request(fleettest.NewKey(t))
	require.NoError(t, err)

	proof := frontendToken(a, "fe2").Prove(token.JoinClaim(pb.Role_ROLE_FRONTEND, rightful))
	_, err = pb.NewIdentityServiceClient(conn).Join(t.Context(), &pb.JoinRequest{Role: pb.Role_ROLE_FRONTEND, Csr: other, Proof: proof})
	requireKind(t, err, errkind.Unauthenticated, "does not know the token")
}

func TestFrontendNameIsReplacedOnlyOnPurpose(t *testing.T) {
	a := fleettest.StartAuthority(t)
	grant := &pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "fe1"}
	old, _ := a.Join(grant)
	requireKind(t, join(t, a, t.TempDir(), grant.GetRole(), frontendToken(a, "fe1")), errkind.Conflict, "--replace")

	require.NoError(t, join(t, a, t.TempDir(), grant.GetRole(), a.Token(&pb.CreateTokenRequest{Grant: grant, Replace: true})))
	_, err := pb.NewFrontendServiceClient(old).GetHost(t.Context(), &pb.GetHostRequest{Name: "web1"})
	requireKind(t, err, errkind.Unauthenticated, "revoked")
	assert.True(t, a.Puppet().Lists(old.Certificate()))
}

func TestHostDecisionsCannotReachMembers(t *testing.T) {
	a := fleettest.StartAuthority(t)
	frontend(a, "fe1")
	assert.Empty(t, list(t, a.Admin, &pb.ListRequest{Pattern: "*"}))
	all := outcomes(t)(a.Admin.Clean(t.Context(), &pb.CleanRequest{Selection: fleettest.Names("fe1", "local", "*")}))
	assert.Equal(t, []pb.Result{missing, missing, missing}, results(all))
	assert.Contains(t, all[0].GetMessage(), "--kind frontend")
}

func TestLimitedAdmin(t *testing.T) {
	a := fleettest.StartAuthority(t)
	conn, _ := a.Join(&pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "webteam", Patterns: []string{"web*"}})
	limited := pb.NewAdminServiceClient(conn)
	submit(t, a, "web1", withAltNames("web-lb"))
	submit(t, a, "web2", withAltNames("puppet"))
	submit(t, a, "db1")

	assert.False(t, ca.SubjectOf(conn.Certificate()).HasCLIAuth())
	assert.Equal(t, []string{"web1 REQUESTED", "web2 REQUESTED"}, rows(list(t, limited, &pb.ListRequest{})))
	signed := outcomes(t)(limited.Sign(t.Context(), &pb.SignRequest{Selection: fleettest.Names("web1", "web2", "db1"), AllowAltNames: true}))
	assert.Equal(t, []pb.Result{changed, forbidden, forbidden}, results(signed))

	frontend(a, "web-fe")
	member := &pb.Selection{Targets: []*pb.Target{{Name: "web-fe", Kind: pb.Kind_KIND_FRONTEND}}}
	assert.Equal(t, []pb.Result{forbidden}, results(outcomes(t)(limited.Revoke(t.Context(), &pb.RevokeRequest{Selection: member}))))
	_, err := limited.Show(t.Context(), &pb.ShowRequest{Name: "db1"})
	requireKind(t, err, errkind.Forbidden, "outside the patterns")
	_, err = limited.CreateToken(t.Context(), &pb.CreateTokenRequest{Grant: &pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "web-root"}})
	requireKind(t, err, errkind.Forbidden, "limited")
}

func TestRenewalKeepsKeyAndLimits(t *testing.T) {
	a := fleettest.StartAuthority(t)
	conn, dir := a.Join(&pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "webteam", Patterns: []string{"web*"}})
	old := conn.Certificate()
	renewed, err := conn.RenewIfDue(t.Context(), time.Now().Add(100*day))
	require.NoError(t, err)
	require.False(t, renewed)

	renewed, err = conn.RenewIfDue(t.Context(), time.Now().Add(200*day))
	require.NoError(t, err)
	require.True(t, renewed)
	saved := fleettest.Credentials(t, dir, pb.Role_ROLE_ADMIN).Leaf
	assert.NotEqual(t, old.SerialNumber, saved.SerialNumber)
	assert.True(t, ca.SameKey(old.PublicKey, saved.PublicKey))
	_, err = pb.NewAdminServiceClient(conn).Show(t.Context(), &pb.ShowRequest{Name: "db1"})
	requireKind(t, err, errkind.Forbidden, "outside the patterns")
}

func TestRenewingInALoopIsStopped(t *testing.T) {
	conn, _ := fleettest.StartAuthority(t).Join(&pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "fe1"})
	var err error
	for i := 0; i < 50 && err == nil; i++ {
		_, err = conn.RenewIfDue(t.Context(), time.Now().Add(200*day))
	}
	requireKind(t, err, errkind.Exhausted, "in a day")
}

func TestRevokedAdminKeepsNoWayBackIn(t *testing.T) {
	a := fleettest.StartAuthority(t)
	grant := &pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "alice"}
	alice, _ := a.Join(grant)
	own, unrelated := a.Token(&pb.CreateTokenRequest{Grant: grant}), frontendToken(a, "fe1")
	reply, err := pb.NewAdminServiceClient(alice).CreateToken(t.Context(), &pb.CreateTokenRequest{Grant: &pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "bob"}})
	require.NoError(t, err)
	made, err := token.Parse(reply.GetToken())
	require.NoError(t, err)

	outcomes(t)(a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: &pb.Selection{Targets: []*pb.Target{{Name: "alice", Kind: pb.Kind_KIND_ADMIN}}}}))
	requireKind(t, join(t, a, t.TempDir(), pb.Role_ROLE_ADMIN, own), errkind.Unauthenticated, "revoked")
	requireKind(t, join(t, a, t.TempDir(), pb.Role_ROLE_ADMIN, made), errkind.Unauthenticated, "revoked")
	require.NoError(t, join(t, a, t.TempDir(), pb.Role_ROLE_FRONTEND, unrelated))
}
