package authority_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func TestHostsThatComeAtOnceAfterAChangeOfPolicyAreAllAdmitted(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	conn, _ := a.Join(&pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "alice"})
	via := frontend(a, "fe1")
	var rules strings.Builder
	for i := range 1000 {
		fmt.Fprintf(&rules, "- {name: r%d, from: [192.0.2.0/24], names: ['web%[1]d']}\n", i)
	}
	_, err := pb.NewPolicyServiceClient(conn).SetPolicy(t.Context(), &pb.SetPolicyRequest{Text: "rules:\n" + rules.String()})
	require.NoError(t, err)

	var group errgroup.Group
	for i := range 16 {
		request := &pb.EnrolMinionRequest{Id: fmt.Sprint("web", i), PublicKey: fleettest.SaltKey(t, i), Source: "192.0.2.7"}
		group.Go(func() error {
			_, err := via.EnrolMinion(t.Context(), request)
			return err
		})
	}
	require.NoError(t, group.Wait())
	require.Len(t, list(t, a.Admin, &pb.ListRequest{States: []pb.State{pb.State_STATE_ACCEPTED}}), 16)
}
