package authority_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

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
