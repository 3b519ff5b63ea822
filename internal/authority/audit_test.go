package authority_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/internal/offline"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/locate"
	"github.com/fleetpki/fleetpki/internal/state/store"
	"github.com/fleetpki/fleetpki/internal/state/store/bolt"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func TestVerifyNamesTheFirstFault(t *testing.T) {
	const third = "log/0000000000000003"
	// early holds values from before the revocation.
	type tamper func(w store.Writer, early map[string][]byte)
	tests := []struct {
		name, want string
		tamper     tamper
	}{
		{"untouched", "", func(store.Writer, map[string][]byte) {}},
		{"entry altered", "entry 3 does not match its hash", func(w store.Writer, _ map[string][]byte) { w.Put(third, append(slices.Clone(w.Get(third)), 0)) }},
		{"entry removed", "entry 3 is missing", func(w store.Writer, _ map[string][]byte) { w.Delete(third) }},
		{"head moved back", "not the last entry", func(w store.Writer, early map[string][]byte) { w.Put("meta/head", early["meta/head"]) }},
		{"revocation undone", `"host/web1" is not what the log says`, func(w store.Writer, early map[string][]byte) { w.Put("host/web1", early["host/web1"]) }},
		{"host removed", `"host/web1" is in the log but not`, func(w store.Writer, _ map[string][]byte) { w.Delete("host/web1") }},
		{"host slipped in", `"host/zz" is in the store but not`, func(w store.Writer, early map[string][]byte) { w.Put("host/zz", early["host/web1"]) }},
		{"CRL altered", "does not carry its signature", func(w store.Writer, _ map[string][]byte) {
			w.Put("crls", bytes.ReplaceAll(w.Get("crls"), []byte("fleetpki issuer"), []byte("fleetpki ISSUER")))
		}},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			t.Parallel()
			a := fleettest.StartAuthority(t)
			edit := func(fn func(store.Writer)) {
				a.Stop()
				backend, err := bolt.Open(filepath.Join(a.Dir, "store.db"))
				require.NoError(t, err)
				defer backend.Close()
				require.NoError(t, backend.Update(t.Context(), func(w store.Writer) error { fn(w); return nil }))
			}
			a.Enrol("web1")
			early := map[string][]byte{}
			edit(func(w store.Writer) {
				early["host/web1"], early["meta/head"] = slices.Clone(w.Get("host/web1")), slices.Clone(w.Get("meta/head"))
			})
			a.Start()
			conn, _ := a.Join(&pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "admin"})
			outcomes(t)(pb.NewAdminServiceClient(conn).Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("web1")}))
			edit(func(w store.Writer) { tt.tamper(w, early) })

			reply, err := offline.VerifyStopped(t.Context(), a.Dir, nil)
			require.NoError(t, err)
			assert.Contains(t, reply.GetFault(), tt.want)
			assert.Equal(t, tt.want == "", reply.GetFault() == "", reply.GetFault())
		})
	}
}

func TestALimitedAdminFollowsOnlyItsHosts(t *testing.T) {
	a := fleettest.StartAuthority(t)
	conn, _ := a.Join(&pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "web-admin", Patterns: []string{"web*"}})
	a.Enrol("web1")
	stream, err := pb.NewAuditServiceClient(conn).Trail(t.Context(), &pb.TrailRequest{Follow: true})
	require.NoError(t, err)
	a.Enrol("db1")
	a.Enrol("web2")
	var seen []string
	for len(seen) < 4 {
		page, err := stream.Recv()
		require.NoError(t, err)
		for _, item := range page.GetItems() {
			seen = append(seen, fmt.Sprint(item.GetEvent().GetName(), " ", item.GetEvent().GetAction()))
		}
	}
	assert.Equal(t, []string{"web1 ACTION_REQUESTED", "web1 ACTION_SIGNED", "web2 ACTION_REQUESTED", "web2 ACTION_SIGNED"}, seen)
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
