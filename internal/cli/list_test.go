package cli

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

// withMinions returns an authority with so many pending keys, and their ids in order.
func withMinions(t testing.TB, count int) (*fleettest.Authority, []string) {
	t.Helper()
	a, text := fleettest.StartAuthority(t), []byte(fleettest.SaltKey(t, 1))
	conn, _ := a.Join(&pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "fe1"})
	ids := make([]string, count)
	for i := range ids {
		ids[i] = fmt.Sprintf("web%05d", i)
	}
	for batch := range slices.Chunk(ids, 250) {
		keys := ui.Map(batch, func(id string) *pb.OfferedKey { return &pb.OfferedKey{Id: []byte(id), Text: text} })
		_, err := pb.NewFrontendServiceClient(conn).Offer(t.Context(), &pb.OfferRequest{Keys: keys})
		require.NoError(t, err)
	}
	return a, ids
}

func TestLongTableHasEachRowOnce(t *testing.T) {
	a, ids := withMinions(t, alignedRows+1)
	var stdout, stderr strings.Builder
	require.Equal(t, exitSuccess, run([]string{"list", "--dir", a.Dir}, &stdout, &stderr), stderr.String())
	names := ui.Map(slices.Collect(strings.Lines(stdout.String())), func(line string) string { return strings.Fields(line)[0] })
	require.Equal(t, append([]string{"NAME"}, ids...), names)
}

// BenchmarkSaltKeyList counts the work of both the command and the authority.
func BenchmarkSaltKeyList(b *testing.B) {
	a, _ := withMinions(b, 10_000)
	b.ReportAllocs()
	for b.Loop() {
		var output strings.Builder
		if run([]string{"salt-key", "-L", "--dir", a.Dir}, &output, &output) != exitSuccess {
			b.Fatal(output.String())
		}
	}
}

func TestALookAlikeNameIsSpeltOut(t *testing.T) {
	require.Empty(t, remark(&pb.Entry{Name: "web1"}))
	require.Equal(t, `not ASCII: "w\u0435b1"`, remark(&pb.Entry{Name: "w\u0435b1"}))
}
