package authority_test

import (
	"crypto/x509"
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/client"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
	"github.com/fleetpki/fleetpki/test/support/pgtest"
)

// requireSound checks by the true time that the CRL holds and lists the certificates, and that a new host gets one that holds.
func requireSound(t *testing.T, a *fleettest.Authority, newHost string, revoked ...*x509.Certificate) {
	t.Helper()
	crl, cert := a.Puppet().CRLs()[0], a.Enrol(newHost).Leaf
	require.WithinRange(t, time.Now(), crl.ThisUpdate, crl.NextUpdate)
	require.WithinRange(t, time.Now(), cert.NotBefore, cert.NotAfter)
	for _, each := range revoked {
		require.True(t, a.Puppet().Lists(each), each.Subject.CommonName)
	}
}

func revokeNow(t *testing.T, a *fleettest.Authority, name string) {
	t.Helper()
	outcomes(t)(a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names(name)}))
}

func TestAStartWithAClockFarOffIsRefused(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	web1 := a.Enrol("web1").Leaf
	revokeNow(t, a, "web1")
	before := revision(t, a)
	a.Stop()
	for _, off := range []time.Duration{-2190 * day, -2 * day, 40 * day, 2190 * day} {
		wrong := time.Now().Add(off)
		// A confirmation that was left in a config file is for another day.
		_, err := authority.Open(t.Context(), authority.Options{Dir: a.Dir, Now: func() time.Time { return wrong }, TrustClock: dateOf(time.Now())})
		require.ErrorContains(t, err, "--trust-clock "+dateOf(wrong), off)
	}
	a.Start()
	require.Equal(t, before, revision(t, a))
	requireSound(t, a, "web2", web1)
}

func TestAClockThatIsWeeksAheadDoesNoHarm(t *testing.T) {
	t.Parallel()
	var c clock
	a := fleettest.StartAuthority(t, c.install, func(o *authority.Options) { o.CertTTL = 5 * day })
	web1, web2 := a.Enrol("web1").Leaf, a.Enrol("web2").Leaf
	revokeNow(t, a, "web1")
	alice := a.Token(&pb.CreateTokenRequest{Grant: &pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "alice"}})
	a.Stop()

	// By this clock both certificates have ended. The clients keep the true time.
	c.advance(20 * day)
	a.Start()
	revokeNow(t, a, "web2")
	bob := a.Token(&pb.CreateTokenRequest{Grant: &pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "bob"}})
	a.Stop()
	a.Start()
	requireSound(t, a, "web3", web1, web2)
	a.Stop()

	c.advance(-20 * day)
	a.Start()
	requireSound(t, a, "web4", web1, web2)
	assert.LessOrEqual(t, time.Until(listenerIn(t, a.Dir).NotAfter), 7*day)
	_, err := client.Join(t.Context(), t.TempDir(), pb.Role_ROLE_ADMIN, []string{a.GRPCAddress}, bob)
	require.ErrorContains(t, err, "has been revoked", "it would have lasted 20 days")
	_, err = client.Join(t.Context(), t.TempDir(), pb.Role_ROLE_ADMIN, []string{a.GRPCAddress}, alice)
	require.NoError(t, err)
	a.Stop()

	// The way back was for that one leap.
	c.advance(-3 * day)
	_, err = authority.Open(t.Context(), a.Options)
	require.ErrorContains(t, err, "3 days before")
}

func TestTheDoubtAboutALeapEnds(t *testing.T) {
	t.Parallel()
	var c clock
	opts := authority.Options{Dir: string(initDir(t))}
	c.install(&opts)
	c.advance(20 * day)
	a, err := authority.Open(t.Context(), opts)
	require.NoError(t, err)
	defer a.Close()
	for range 16 {
		c.advance(12 * time.Hour)
		require.NoError(t, a.Clock().Failure())
	}
	c.advance(-10 * day)
	require.ErrorContains(t, a.Clock().Failure(), "10 days before")
}

func TestAConfirmedDateIsBelievedAndAMistakenOneCanBeUndone(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	web1 := a.Enrol("web1").Leaf
	revokeNow(t, a, "web1")
	a.Stop()

	// Two CRLs in a row, the second of which takes web1 for long ended.
	for _, years := range []int{6, 7} {
		then := time.Now().AddDate(years, 0, 0)
		for _, trusted := range []string{dateOf(then), ""} {
			later, err := authority.Open(t.Context(), authority.Options{Dir: a.Dir, Now: func() time.Time { return then }, TrustClock: trusted})
			require.NoError(t, err)
			require.WithinDuration(t, then, later.Trust().Dated(), 2*day)
			require.NoError(t, later.Close())
		}
	}

	_, err := authority.Open(t.Context(), a.Options)
	require.ErrorContains(t, err, "it was wrong back then")
	now := time.Now()
	mended, err := authority.Open(t.Context(), authority.Options{Dir: a.Dir, Now: func() time.Time { return now }, TrustClock: dateOf(now)})
	require.NoError(t, err)
	require.NoError(t, mended.Close())
	a.Start()
	requireSound(t, a, "web2", web1)
}

func TestAClockThatJumpsStopsAllChangesUntilItIsRight(t *testing.T) {
	t.Parallel()
	for _, jump := range []time.Duration{state.MaxQuiet + day, -2190 * day} {
		var c clock
		a := fleettest.StartAuthority(t, c.install)
		before := revision(t, a)
		c.advance(jump)
		assert.Equal(t, http.StatusServiceUnavailable, a.Puppet().Submit("web1", fleettest.CSR(t, "web1", fleettest.NewKey(t))).Status)
		assert.Equal(t, http.StatusServiceUnavailable, a.Puppet().Get("/status/v1/simple").Status)
		assert.Equal(t, http.StatusOK, a.Puppet().Get("certificate_revocation_list/ca").Status)
		status, err := a.Admin.Status(t.Context(), &pb.StatusRequest{})
		require.NoError(t, err)
		assert.Equal(t, before, status.GetRevision())
		assert.True(t, slices.ContainsFunc(status.GetFindings(), func(f *pb.HealthFinding) bool { return f.GetCode() == "authority-clock" }))

		c.advance(-jump)
		assert.Equal(t, http.StatusOK, a.Puppet().Get("/status/v1/simple").Status)
		requireSound(t, a, "web1")
		a.Stop()
	}
}

// A frontend that is told that its certificate has ended stops being ready, and tries no other authority.
func TestAClockThatIsNotBelievedEndsNobodysCertificate(t *testing.T) {
	t.Parallel()
	var c clock
	a := fleettest.StartAuthority(t, c.install)
	a.Enrol("web1")
	via := frontend(a, "fe1")
	_, err := via.GetHost(t.Context(), &pb.GetHostRequest{Name: "web1"})
	require.NoError(t, err)
	c.advance(2190 * day)
	_, err = via.GetHost(t.Context(), &pb.GetHostRequest{Name: "web1"})
	requireKind(t, err, errkind.Unavailable, "the authority's clock says")
}

func testClocksAtBoth(t *testing.T, server *pgtest.Server) {
	url := server.NewDatabase()
	a := fleettest.StartAuthorityOn(t, url)
	var c clock
	c.advance(33 * day)
	b := a.StartPeer(url, c.install)
	soon(t, "the clocks are seen to differ", func() bool {
		status, err := a.Admin.Status(t.Context(), &pb.StatusRequest{})
		require.NoError(t, err)
		return slices.ContainsFunc(status.GetFindings(), func(f *pb.HealthFinding) bool { return f.GetCode() == "authority-clock" })
	})
	requireSound(t, b, "web1")

	// The first adopts the other's doubt when it starts again, and must still rest content with the other's CRL.
	revokeNow(t, b, "web1")
	signed := b.Puppet().CRLs()[0].Number
	a.Enrol("web2")
	a.Stop()
	a.Start()
	require.Equal(t, signed, a.Puppet().CRLs()[0].Number)
}

func TestWhatIsRevokedUnderAWrongDateStaysRevoked(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t, func(o *authority.Options) { o.CertTTL = 90 * day })
	revoked := []*x509.Certificate{a.Enrol("web1").Leaf, a.Enrol("web2").Leaf}
	members := &pb.Selection{}
	for kind, role := range map[pb.Kind]pb.Role{pb.Kind_KIND_ADMIN: pb.Role_ROLE_ADMIN, pb.Kind_KIND_FRONTEND: pb.Role_ROLE_FRONTEND} {
		conn, _ := a.Join(&pb.Grant{Role: role, Name: "member"})
		revoked, members.Targets = append(revoked, conn.Certificate()), append(members.Targets, &pb.Target{Kind: kind, Name: "member"})
	}
	spare := a.Token(&pb.CreateTokenRequest{Grant: &pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "member"}})
	a.Stop()

	later(t, a.Dir, 400*day, func(a *authority.Authority, admin authority.Caller, _ func() *pb.StatusResponse) {
		_, err := a.Revoke(t.Context(), admin, fleettest.Names("web1"), 0)
		require.NoError(t, err)
		_, err = a.Clean(t.Context(), admin, fleettest.Names("web2"))
		require.NoError(t, err)
		_, err = a.Revoke(t.Context(), admin, members, 0)
		require.NoError(t, err)
	})
	a.Options = confirmed(authority.Options{Dir: a.Dir, Now: time.Now})
	a.Start()
	requireSound(t, a, "web3", revoked...)
	_, err := client.Join(t.Context(), t.TempDir(), pb.Role_ROLE_ADMIN, []string{a.GRPCAddress}, spare)
	require.ErrorContains(t, err, "has been revoked")
}

func TestAHostSignedUnderAWrongDateIsAFindingUntilItIsCleaned(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	require.Equal(t, http.StatusOK, a.Puppet().Submit("web1", fleettest.CSR(t, "web1", fleettest.NewKey(t))).Status)
	a.Stop()
	later(t, a.Dir, 200*day, func(a *authority.Authority, admin authority.Caller, _ func() *pb.StatusResponse) {
		_, err := a.Sign(t.Context(), admin, &pb.SignRequest{Selection: fleettest.Names("web1")})
		require.NoError(t, err)
	})
	later(t, a.Dir, 0, func(a *authority.Authority, admin authority.Caller, status func() *pb.StatusResponse) {
		require.Equal(t, "fault host-postdated", codes(status()))
		assert.Contains(t, status().GetFindings()[0].GetCause(), "web1")
		_, err := a.Clean(t.Context(), admin, fleettest.Names("web1"))
		require.NoError(t, err)
		assert.Empty(t, codes(status()))
	})
}
