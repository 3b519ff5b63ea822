package authority_test

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/internal/offline/cadir"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/locate"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func TestExportImportsToTheSameList(t *testing.T) {
	dir, out, again := t.TempDir(), filepath.Join(t.TempDir(), "ca"), t.TempDir()
	importChecked(t, authority.PuppetImportOptions{Dir: dir, Source: cadirFixture})
	a := fleettest.ServeAuthority(t, dir)
	for _, name := range []string{"ours", "ours-revoked", "ours-waiting"} {
		a.Puppet().Submit(name, fleettest.CSR(t, name, fleettest.NewKey(t)))
	}
	_, err := a.Admin.Sign(t.Context(), &pb.SignRequest{Selection: exactly("ours", "ours-revoked")})
	require.NoError(t, err)
	_, err = a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: exactly("ours-revoked")})
	require.NoError(t, err)

	opts := authority.PuppetExportOptions{Dir: dir, Destination: out}
	result, err := authority.ExportPuppet(t.Context(), a.Admin, opts)
	require.NoError(t, err)
	require.Equal(t, authority.PuppetExport{Signed: 9, Revoked: 3, Requested: 3, Serials: 14}, result)
	require.NoFileExists(t, filepath.Join(out, cadir.RootKeyFile))
	serial, err := os.ReadFile(filepath.Join(out, cadir.SerialFile))
	require.NoError(t, err)
	require.Equal(t, "1000C", string(serial))
	_, err = authority.ExportPuppet(t.Context(), a.Admin, opts)
	require.ErrorContains(t, err, "overwrites nothing")

	a.Stop()
	require.False(t, importChecked(t, authority.PuppetImportOptions{Dir: dir, Source: out}).Changed)
	a.Start()
	importChecked(t, authority.PuppetImportOptions{Dir: again, Source: out})
	want, got := puppetHosts(t, a), puppetHosts(t, fleettest.ServeAuthority(t, again))
	require.Len(t, got, len(want))
	for name, entry := range want {
		// A CA directory does not say where a request came from, and may keep whole seconds only.
		entry.Source, entry.Since.Nanos, got[name].Since.Nanos = "", 0, 0
		require.True(t, proto.Equal(entry, got[name]), "want %v, got %v", entry, got[name])
	}
}

func TestRefusedExportLeavesNothing(t *testing.T) {
	a, parent := fleettest.StartAuthority(t), t.TempDir()
	opts := authority.PuppetExportOptions{Dir: a.Dir, Destination: filepath.Join(parent, "ca")}
	_, err := authority.ExportPuppet(t.Context(), a.Admin, opts)
	require.ErrorContains(t, err, "only with RSA")

	limited, limitedDir := a.Join(&pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "web-team", Patterns: []string{"web*"}})
	_, err = authority.ExportPuppet(t.Context(), pb.NewAdminServiceClient(limited), opts)
	require.Equal(t, errkind.Forbidden, errkind.Of(err))
	require.ErrorContains(t, authority.CheckKeyIsLocal(limitedDir), "never crosses the network")

	left, err := os.ReadDir(parent)
	require.NoError(t, err)
	require.Empty(t, left)
}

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
