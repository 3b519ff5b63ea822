package authority_test

import (
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/client"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
	"github.com/fleetpki/fleetpki/test/support/pgtest"
)

// signOn is an authority whose policy makes admins of a sign-on service's users.
type signOn struct {
	*fleettest.Authority
	t     *testing.T
	sso   *fleettest.Issuer
	clock *clock
	pin   peerid.Pin
}

func startSignOn(t *testing.T, start func(testing.TB, ...func(*authority.Options)) *fleettest.Authority) signOn {
	t.Helper()
	s := signOn{t: t, sso: fleettest.NewIssuer(t, "https://login.example"), clock: &clock{}}
	s.Authority = start(t, s.clock.install)
	s.sso.Now, s.pin = s.Options.Now, adminToken(s.Authority, "unused").Root()
	s.UsePolicy(fmt.Sprintf(`
identities:
  sso: {issuer: %[1]q, jwks: %[2]q, audience: people}
  ci: {issuer: %[1]q, jwks: %[2]q, audience: pipelines}
admins:
  - {identity: sso, claims: {groups: ops}, role: admin, ttl: 1h}
  - {identity: sso, claims: {groups: "team-${team}"}, role: admin, patterns: ["${team}*"]}
  - {identity: sso, claims: {groups: auditors}, role: viewer}
  - {identity: ci, claims: {repository: "org/${repo}"}, role: admin, name: "${repo}", ttl: 10m}
`, s.sso.URL, s.sso.JWKS()))
	return s
}

func (s signOn) login(dir, jwt string) (*pb.Grant, error) {
	return client.Login(s.t.Context(), dir, []string{s.GRPCAddress}, s.pin, token.IdentityCommand{Line: "echo " + jwt, Limit: time.Minute})
}

func (s signOn) open(dir, jwt string) *client.Client {
	s.t.Helper()
	_, err := s.login(dir, jwt)
	require.NoError(s.t, err)
	conn, err := client.Open(dir, pb.Role_ROLE_ADMIN, nil)
	require.NoError(s.t, err)
	s.t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func (s signOn) alice() string {
	return s.sso.Sign("people", fleettest.Claims{"email": "alice@example.com", "groups": []string{"staff", "ops"}})
}

const aliceBySSO = "sso:alice@example.com"

func TestAViewerByIdentityReadsAndIsRevokedAsOnePerson(t *testing.T) {
	t.Parallel()
	s := startSignOn(t, fleettest.StartAuthority)
	viewer := pb.NewAdminServiceClient(s.open(t.TempDir(), s.sso.Sign("people", fleettest.Claims{"email": "alice@example.com", "groups": "auditors"})))
	admin := pb.NewAdminServiceClient(s.open(t.TempDir(), s.alice()))
	s.Enrol("web1")
	assert.Len(t, list(t, viewer, &pb.ListRequest{}), 1)
	_, err := viewer.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("web1")})
	requireKind(t, err, errkind.Forbidden, "role viewer")

	outcomes(t)(s.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: &pb.Selection{Targets: []*pb.Target{{Name: aliceBySSO, Kind: pb.Kind_KIND_ADMIN}}}}))
	for _, service := range []pb.AdminServiceClient{viewer, admin} {
		_, err = service.Status(t.Context(), &pb.StatusRequest{})
		requireKind(t, err, errkind.Unauthenticated, "revoked")
	}
}

func TestAnAdminByIdentityIsNamedAfterIt(t *testing.T) {
	t.Parallel()
	s := startSignOn(t, fleettest.StartAuthority)
	for _, tt := range []struct {
		jwt, name string
		patterns  []string
	}{
		{s.alice(), aliceBySSO, nil},
		{s.sso.Sign("people", fleettest.Claims{"sub": "local", "groups": "team-web"}), "sso:local", []string{"web*"}},
		{s.sso.Sign("people", fleettest.Claims{"sub": "Zoë/7 #?", "email": "alice@example.com", "email_verified": false, "groups": "ops"}), "sso:Zoë/7 #?", nil},
		{s.sso.Sign("pipelines", fleettest.Claims{"repository": "org/deploy"}), "ci:deploy", nil},
	} {
		dir := t.TempDir()
		grant, err := s.login(dir, tt.jwt)
		require.NoError(t, err)
		assert.Equal(t, tt.name, grant.GetName())
		assert.Equal(t, tt.patterns, grant.GetPatterns())
		require.NoError(t, callAsAdmin(t, dir, s.Authority))
	}
	for jwt, reason := range map[string]string{
		s.sso.Sign("people", fleettest.Claims{"groups": "team-*"}):             "no entry under admins",
		s.sso.Sign("pipelines", fleettest.Claims{"groups": "ops"}):             "no entry under admins",
		s.sso.Sign("wiki", fleettest.Claims{"groups": "ops"}):                  `needs "people"`,
		s.sso.Sign("people", fleettest.Claims{"groups": "ops", "sub": nil}):    "cannot be an admin's name",
		s.sso.Sign("people", fleettest.Claims{"groups": "ops", "sub": "\x00"}): "cannot be an admin's name",
	} {
		_, err := s.login(t.TempDir(), jwt)
		requireKind(t, err, errkind.Conflict, reason)
		assert.NotContains(t, err.Error(), "team-")
	}
	shown, err := s.Admin.Show(t.Context(), &pb.ShowRequest{Name: "sso:someone", Kind: pb.Kind_KIND_ADMIN})
	require.NoError(t, err)
	assert.Contains(t, shown.GetHistory()[0].GetEvent().GetDetail(), "has a wildcard")

	_, err = s.Admin.CreateToken(t.Context(), &pb.CreateTokenRequest{Grant: &pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: aliceBySSO}})
	requireKind(t, err, errkind.Invalid, "':'")
	_, err = s.login(s.Dir, s.alice())
	require.ErrorContains(t, err, "authority's own directory")
	s.pin[0]++
	_, err = s.login(t.TempDir(), s.alice())
	require.ErrorIs(t, err, client.ErrImpostor)
}

func TestNothingOutlastsALogin(t *testing.T) {
	t.Parallel()
	s, dir := startSignOn(t, fleettest.StartAuthority), t.TempDir()
	conn := s.open(dir, s.alice())
	first, admin := conn.Certificate(), pb.NewAdminServiceClient(conn)
	assert.Equal(t, time.Hour, first.NotAfter.Sub(first.NotBefore)-ca.Backdate)
	assert.Equal(t, first.Raw, s.open(dir, s.alice()).Certificate().Raw)

	_, err := pb.NewIdentityServiceClient(conn).Renew(t.Context(), &pb.RenewRequest{})
	requireKind(t, err, errkind.Forbidden, "not renewed")
	renewed, err := conn.RenewIfDue(t.Context(), first.NotAfter)
	require.NoError(t, err)
	assert.False(t, renewed)
	_, err = admin.CreateToken(t.Context(), &pb.CreateTokenRequest{Grant: &pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "forever"}})
	requireKind(t, err, errkind.Forbidden, "would outlast it")
	_, err = admin.CreateToken(t.Context(), &pb.CreateTokenRequest{Grant: &pb.Grant{Role: pb.Role_ROLE_AGENT, Name: "web1"}})
	require.NoError(t, err)

	s.clock.advance(61 * time.Minute)
	require.Error(t, callAsAdmin(t, dir, s.Authority))
	require.ErrorContains(t, conn.CheckLogin(s.Options.Now()), "fleetpki login")
	s.open(dir, s.alice())
	require.NoError(t, callAsAdmin(t, dir, s.Authority))
}

// checkRevokedLogin revokes at s, and logs in at other, which may be the same.
func checkRevokedLogin(t *testing.T, s, other signOn) {
	t.Helper()
	revoke := func(reason int32) {
		alice := fleettest.Names(aliceBySSO)
		alice.Targets[0].Kind = pb.Kind_KIND_ADMIN
		outcomes(t)(s.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: alice, Reason: reason}))
	}
	dir, early := t.TempDir(), s.alice()
	other.open(dir, early)
	revoke(state.ReasonKeyCompromise)
	s.clock.advance(2 * time.Second)
	later := s.alice()
	for _, jwt := range []string{early, s.sso.Sign("people", fleettest.Claims{"email": "alice@example.com", "groups": "ops", "iat": nil})} {
		_, err := other.login(t.TempDir(), jwt)
		requireKind(t, err, errkind.Conflict, "was revoked")
	}
	_, err := other.login(dir, later)
	requireKind(t, err, errkind.Conflict, "remove admin/")

	// A second revocation has no certificate to end, but still bars what was issued since the first.
	revoke(0)
	require.NoError(t, os.RemoveAll(filepath.Join(dir, "admin")))
	_, err = other.login(dir, later)
	requireKind(t, err, errkind.Conflict, "was revoked")
	s.clock.advance(2 * time.Second)
	other.open(dir, s.alice())
}

func TestARevokedAdminNeedsANewerJWT(t *testing.T) {
	t.Parallel()
	s := startSignOn(t, fleettest.StartAuthority)
	checkRevokedLogin(t, s, s)
}

func TestARevokedAdminNeedsANewerJWTAtEveryAuthority(t *testing.T) {
	t.Parallel()
	url := pgtest.Start(t).NewDatabase()
	s := startSignOn(t, func(t testing.TB, configure ...func(*authority.Options)) *fleettest.Authority {
		return fleettest.StartAuthorityOn(t, url, configure...)
	})
	peer := s
	peer.Authority = s.StartPeer(url, s.clock.install)
	checkRevokedLogin(t, s, peer)
}

func TestAPipelinesLoginsAreBounded(t *testing.T) {
	t.Parallel()
	s := startSignOn(t, fleettest.StartAuthority)
	s.Stop()
	a, err := authority.Open(t.Context(), s.Options)
	require.NoError(t, err)
	defer a.Close()
	login := func(repository string) error {
		csr, err := keyfile.Request(fleettest.NewKey(t))
		require.NoError(t, err)
		_, err = a.Login(t.Context(), commit.Anyone("192.0.2.1"), &pb.LoginRequest{Csr: csr, Identity: s.sso.Sign("pipelines", fleettest.Claims{"repository": repository})})
		return err
	}
	var jobs sync.WaitGroup
	var admitted atomic.Int32
	for range 510 {
		jobs.Go(func() {
			if login("org/deploy") == nil {
				admitted.Add(1)
			}
		})
	}
	jobs.Wait()
	assert.EqualValues(t, 500, admitted.Load())
	requireKind(t, login("org/deploy"), errkind.Exhausted, "500 certificates in a day")
	require.NoError(t, login("org/other"))
	s.clock.advance(day)
	require.NoError(t, login("org/deploy"))
}
