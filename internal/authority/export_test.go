package authority_test

import (
	"errors"
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/locate"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func TestSaltExportHoldsMinionsAlone(t *testing.T) {
	a := fleettest.StartAuthority(t)
	master, _ := a.Join(&pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "master"})
	_, err := pb.NewFrontendServiceClient(master).Offer(t.Context(), &pb.OfferRequest{Keys: []*pb.OfferedKey{{Id: []byte("web"), Text: []byte(fleettest.SaltKey(t, 1))}}})
	require.NoError(t, err)

	stream, err := a.Admin.Export(t.Context(), &pb.ExportRequest{Kind: pb.Kind_KIND_SALT})
	require.NoError(t, err)
	page, err := stream.Recv()
	require.NoError(t, err)
	require.Len(t, page.GetRecords(), 1)
	require.Equal(t, "web", page.GetRecords()[0].GetMinion().GetId())
	_, err = stream.Recv()
	require.ErrorIs(t, err, io.EOF)
}

func TestExportGoesOnPastAPageOfOtherRecords(t *testing.T) {
	a := fleettest.StartAuthority(t)
	a.Puppet().Submit("web", fleettest.CSR(t, "web", fleettest.NewKey(t)))
	a.Stop()
	db, err := locate.Open(t.Context(), datadir.Dir(a.Dir))
	require.NoError(t, err)
	// The chain fills the first page, and the epoch, which is not exported, the second.
	filler := strings.Repeat("# padding\n", 60_000)
	_, err = db.Change(t.Context(), nil, func(tx *state.Tx) error {
		chain := tx.Chain()
		chain.Bundle = append(chain.Bundle, filler...)
		tx.PutChain(chain)
		tx.PutEpoch(&pb.Epoch{Id: "restored", EarlierIds: []string{filler}})
		return nil
	})
	require.NoError(t, errors.Join(err, db.Close()))
	a.Start()

	stream, err := a.Admin.Export(t.Context(), &pb.ExportRequest{Kind: pb.Kind_KIND_PUPPET})
	require.NoError(t, err)
	var hosts []string
	require.NoError(t, rpc.EachPage(stream, func(page *pb.ExportResponse) error {
		for _, record := range page.GetRecords() {
			require.Nil(t, record.GetEpoch())
			if host := record.GetHost(); host != nil {
				hosts = append(hosts, host.GetName())
			}
		}
		return nil
	}))
	require.Equal(t, []string{"web"}, hosts)
}
