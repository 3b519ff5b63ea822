package authority_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func TestAFailedReplacementLeavesTheLocalAdminAMatchingPair(t *testing.T) {
	t.Parallel()
	dir := string(initDir(t))
	later(t, dir, 0, func(a *authority.Authority, _ authority.Caller, _ func() *pb.StatusResponse) {
		alice := commit.User(&pb.Login{Name: "alice"}, "")
		_, err := a.Revoke(t.Context(), alice, &pb.Selection{Targets: []*pb.Target{{Kind: pb.Kind_KIND_ADMIN, Name: "local"}}}, 0)
		require.NoError(t, err)
		old := fleettest.Credentials(t, dir, pb.Role_ROLE_ADMIN)

		allow := fleettest.RefuseWrites(t, datadir.Dir(dir).Store())
		require.Error(t, a.KeepLocalAdmin(t.Context()))
		require.Equal(t, old.Certificate, fleettest.Credentials(t, dir, pb.Role_ROLE_ADMIN).Certificate)

		allow()
		require.NoError(t, a.KeepLocalAdmin(t.Context()))
		require.NotEqual(t, old.Leaf.PublicKey, fleettest.Credentials(t, dir, pb.Role_ROLE_ADMIN).Leaf.PublicKey)
	})
}
