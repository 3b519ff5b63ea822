package catalog

import (
	"fmt"
	"math/rand/v2"
	"reflect"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/glob"
	"github.com/fleetpki/fleetpki/internal/state"
)

func (t *table) sorted(by ordering) (rows []row) {
	for _, i := range t.order(by) {
		rows = append(rows, *t.row(i))
	}
	return rows
}

func TestATableThatFollowsChangesEqualsOneThatIsReadAfresh(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	orderings := []ordering{{pb.Order_ORDER_FACT, "pp_role"}}
	for by := range pb.Order_ORDER_FACT {
		orderings = append(orderings, ordering{by: by})
	}
	followed, held := &table{}, map[state.HostName][]*pb.Entry{}
	changed := map[state.HostName][]*pb.Entry{}
	for step := range 2000 {
		host := state.HostName{Kind: pb.Kind(1 + random.Int32N(2)), Name: fmt.Sprint([]string{"web", "WEB"}[random.IntN(2)], random.IntN(20))}
		held[host] = nil
		for range random.IntN(3) {
			held[host] = append(held[host], &pb.Entry{
				Name: host.Name, Kind: host.Kind, State: pb.State(1 + random.Int32N(7)), Issuer: []string{"", "a", "b"}[random.IntN(3)], SeenAt: fmt.Sprint(random.IntN(3)),
				NotAfter: &timestamppb.Timestamp{Seconds: random.Int64N(4)}, LastSeen: &timestamppb.Timestamp{Seconds: random.Int64N(4)},
				Extensions: map[string]string{[]string{"pp_role", "pp_zone"}[random.IntN(2)]: fmt.Sprint(random.IntN(3))},
			})
		}
		if changed[host] = held[host]; random.IntN(10) != 0 {
			continue
		}
		followed.replace(changed)
		clear(changed)
		fresh := &table{}
		for _, entries := range held {
			fresh.load(entries)
		}
		for _, by := range orderings {
			require.Equal(t, fresh.sorted(by), followed.sorted(by), "step %d, %v", step, by)
		}
	}
	require.LessOrEqual(t, len(followed.marks), 80, "rows are used again")
}

func TestAMillionRowsTakeLittleMemory(t *testing.T) {
	require.LessOrEqual(t, reflect.TypeFor[row]().Size(), uintptr(64))
	hosts := newRows([]*pb.Entry{{Name: "a", Issuer: "ca", NotAfter: timestamppb.Now()}, {Name: "b", Issuer: "ca", LastSeen: timestamppb.Now()}})
	require.Equal(t, hosts[0].shared, hosts[1].shared)
}

func TestACertificateBehindARequestCountsInARotation(t *testing.T) {
	r := newRow([]*pb.Entry{
		{Name: "web1", State: pb.State_STATE_REQUESTED},
		{Name: "web1", State: pb.State_STATE_SIGNED, SerialOnly: true, Readiness: pb.Readiness_READINESS_UNKNOWN},
	})
	require.EqualValues(t, pb.Readiness_READINESS_UNKNOWN, r.shared.Value().readiness)
}

func TestAMasterSortsBeforeThoseThatBeginWithItsName(t *testing.T) {
	hosts := &table{}
	hosts.load([]*pb.Entry{{Name: "a", SeenAt: "fe10"}, {Name: "b", SeenAt: "fe1"}})
	require.Equal(t, []index{1, 0}, hosts.order(ordering{by: pb.Order_ORDER_MASTER}))
}

func TestASketchNeverHidesAHostThatASearchFinds(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	text := func(alphabet string, most int) (made string) {
		for range 1 + random.IntN(most) {
			made += string([]rune(alphabet)[random.IntN(len([]rune(alphabet)))])
		}
		return made
	}
	found := 0
	for range 20_000 {
		name, search, one := text("aAbÉ*[", 8), text("aaAbbé**?[]", 6), &table{}
		one.load([]*pb.Entry{{Name: name, Kind: pb.Kind_KIND_SALT, State: pb.State_STATE_ACCEPTED}})
		fits := Reader{}.filter(&pb.FindHostsRequest{Search: search}).fits(one.row(0))
		require.Equal(t, glob.Searcher(search)(strings.ToLower(name)), fits, "%q in %q", search, name)
		if fits {
			found++
		}
	}
	require.Greater(t, found, 1000)
}
