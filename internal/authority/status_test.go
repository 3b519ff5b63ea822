package authority_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
	"github.com/fleetpki/fleetpki/test/support/pgtest"
)

func codes(status *pb.StatusResponse) string {
	var all []string
	for _, found := range status.GetFindings() {
		all = append(all, display.Word(found.GetLevel())+" "+found.GetCode())
	}
	return strings.Join(all, ", ")
}

// later opens the directory of a stopped authority when some time has passed.
func later(t *testing.T, dir string, passed time.Duration, use func(*authority.Authority, authority.Caller, func() *pb.StatusResponse)) {
	t.Helper()
	opts := authority.Options{Dir: dir, Now: func() time.Time { return time.Now().Add(passed) }}
	require.NoError(t, authority.WhileStopped(t.Context(), confirmed(opts), func(a *authority.Authority, admin authority.Caller) error {
		use(a, admin, func() *pb.StatusResponse {
			status, err := a.Status(t.Context(), admin)
			require.NoError(t, err)
			return status
		})
		return nil
	}))
}

func TestAHostIsAFindingFromThreeWeeksBeforeItsEndUntilItIsCleaned(t *testing.T) {
	a := fleettest.StartAuthority(t, func(o *authority.Options) { o.CertTTL = 30 * day })
	a.Enrol("web1")
	a.Stop()
	for passed, want := range map[time.Duration]string{8 * day: "", 10 * day: "fault host-expiry", 31 * day: "fault host-expired"} {
		later(t, a.Dir, passed, func(_ *authority.Authority, _ authority.Caller, status func() *pb.StatusResponse) {
			assert.Equal(t, want, codes(status()))
		})
	}
	later(t, a.Dir, 31*day, func(a *authority.Authority, admin authority.Caller, status func() *pb.StatusResponse) {
		assert.Equal(t, uint64(1), status().GetHostExpiry().GetEnded())
		assert.Contains(t, status().GetFindings()[0].GetCause(), "web1")
		_, err := a.Clean(t.Context(), admin, fleettest.Names("web1"))
		require.NoError(t, err)
		assert.Empty(t, codes(status()))
	})
}

func TestALimitedAdminHearsOnlyOfItsOwnHosts(t *testing.T) {
	a := fleettest.StartAuthority(t, func(o *authority.Options) { o.CertTTL = day })
	a.Enrol("web1")
	a.Enrol("db1")
	conn, _ := a.Join(&pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "alice", Patterns: []string{"web*"}})
	for admin, want := range map[pb.AdminServiceClient]string{a.Admin: "2, such as db1, web1", pb.NewAdminServiceClient(conn): "1, such as web1"} {
		status, err := admin.Status(t.Context(), &pb.StatusRequest{})
		require.NoError(t, err)
		assert.Contains(t, status.GetFindings()[0].GetCause(), want)
	}
}

func TestAFrontendWhoseCertificateHasEndedStillLacksRevocations(t *testing.T) {
	a := fleettest.StartAuthority(t)
	a.Join(&pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "fe1"})
	a.Stop()
	later(t, a.Dir, 400*day, func(a *authority.Authority, admin authority.Caller, status func() *pb.StatusResponse) {
		require.Equal(t, "fault frontend-expiry", codes(status()))
		assert.Contains(t, status().GetFindings()[0].GetFix(), "`fleetpki revoke --kind frontend fe1`")
		require.ErrorIs(t, a.Feed().Await(t.Context(), admin, &pb.AwaitRequest{Revision: 1}, func(r *pb.AwaitResponse) error {
			assert.Len(t, r.GetStragglers(), 1)
			return os.ErrClosed
		}), os.ErrClosed)

		_, err := a.Revoke(t.Context(), admin, &pb.Selection{Targets: []*pb.Target{{Name: "fe1", Kind: pb.Kind_KIND_FRONTEND}}}, 0)
		require.NoError(t, err)
		assert.Empty(t, codes(status()))
		assert.Empty(t, status().GetFrontends())
	})
}

func TestAuthoritiesListEachOthersFindings(t *testing.T) {
	url := pgtest.Start(t).NewDatabase()
	list := filepath.Join(t.TempDir(), "autosign.conf")
	a := fleettest.StartAuthorityOn(t, url, func(o *authority.Options) { o.Autosign = "true" })
	a.StartPeer(url, func(o *authority.Options) { o.Autosign = list })
	await := func(want string) {
		t.Helper()
		require.EventuallyWithT(t, func(c *assert.CollectT) {
			status, err := a.Admin.Status(t.Context(), &pb.StatusRequest{})
			require.NoError(c, err)
			assert.Equal(c, want, codes(status))
		}, time.Minute, 50*time.Millisecond)
	}
	await("fault policy-file, warning autosign-all")
	require.NoError(t, os.WriteFile(list, []byte("web1\n"), 0o644))
	await("warning autosign-all")
}

func TestExpiriesAreCountedByMonthWithinTheAdminsPatterns(t *testing.T) {
	var now clock
	a := fleettest.StartAuthority(t, now.install)
	const day = 24 * time.Hour
	month := map[string]string{}
	for name, ttl := range map[string]time.Duration{"old": time.Hour, "web1": 100 * day, "db1": 400 * day, "gone": 100 * day} {
		a.Puppet().Submit(name, fleettest.CSR(t, name, fleettest.NewKey(t)))
		outcomes(t)(a.Admin.Sign(t.Context(), &pb.SignRequest{Selection: fleettest.Names(name), Ttl: durationpb.New(ttl)}))
		month[name] = a.Puppet().Certificate(name).NotAfter.Format("2006-01") + "-01"
	}
	outcomes(t)(a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("gone")}))
	limited, _ := a.Join(&pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "web-team", Patterns: []string{"web*"}})
	now.advance(2 * time.Hour)

	count := func(admin pb.AdminServiceClient) map[string]uint64 {
		reply, err := admin.CountExpiries(t.Context(), &pb.CountExpiriesRequest{})
		require.NoError(t, err)
		counts := map[string]uint64{"expired": reply.GetExpired()}
		for _, m := range reply.GetMonths() {
			counts[m.GetStart().AsTime().Format(time.DateOnly)] = m.GetHosts()
		}
		return counts
	}
	assert.Equal(t, map[string]uint64{"expired": 1, month["web1"]: 1, month["db1"]: 1}, count(a.Admin))
	assert.Equal(t, map[string]uint64{"expired": 0, month["web1"]: 1}, count(pb.NewAdminServiceClient(limited)))
}
