package authority_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/store"
)

func viewer(patterns ...string) authority.Caller {
	return authority.Caller{Grant: &pb.Grant{Role: pb.Role_ROLE_VIEWER, Name: "auditor", Patterns: patterns}}
}

// trail is an authority whose audit trail a test writes.
type trail struct {
	*authority.Authority
	t  *testing.T
	db *state.DB
}

func newTrail(t *testing.T, now func() time.Time) trail {
	t.Helper()
	a, err := authority.Open(t.Context(), authority.Options{Dir: string(initDir(t)), Now: now})
	require.NoError(t, err)
	t.Cleanup(func() { _ = a.Close() })
	db, err := a.WrapStore(t.Context(), func(b store.Backend) store.Backend { return b })
	require.NoError(t, err)
	return trail{a, t, db}
}

// log makes one change, with an event for each name.
func (tr trail) log(names ...string) {
	tr.t.Helper()
	_, err := tr.db.Change(tr.t.Context(), commit.Itself.Actor(), func(tx *state.Tx) error {
		for _, name := range names {
			tx.Log(&pb.Event{Action: pb.Action_ACTION_CLEANED, Kind: pb.Kind_KIND_PUPPET, Name: name})
		}
		return nil
	})
	require.NoError(tr.t, err)
}

// find follows a search to its end.
func (tr trail) find(r *pb.FindEventsRequest) (names []string, calls int) {
	tr.t.Helper()
	for ; calls == 0 || r.GetFrom() != nil; calls++ {
		reply, err := tr.FindEvents(tr.t.Context(), viewer(), r)
		require.NoError(tr.t, err)
		require.LessOrEqual(tr.t, len(reply.GetItems()), 50)
		for _, item := range reply.GetItems() {
			names = append(names, item.GetEvent().GetName())
		}
		r.From = reply.GetNext()
	}
	return names, calls
}

func TestALongTrailIsSearchedInSteps(t *testing.T) {
	t.Parallel()
	tr, all := newTrail(t, time.Now), []string{}
	for i := range 2500 {
		all = append(all, fmt.Sprintf("web%04d", i))
	}
	for some := range slices.Chunk(all, 170) {
		tr.log(some...)
	}
	slices.Reverse(all)
	found, _ := tr.find(&pb.FindEventsRequest{Search: "WEB"})
	assert.Equal(t, all, found)

	for search, want := range map[string]int{"b0000": 3, "web0000": 1} {
		found, calls := tr.find(&pb.FindEventsRequest{Search: search})
		assert.Equal(t, []string{"web0000"}, found)
		assert.Equal(t, want, calls, search)
	}
}

func TestASearchByDateFindsWhatFollowsAClockThatWasAhead(t *testing.T) {
	t.Parallel()
	now := stoppedClock()
	tr := newTrail(t, func() time.Time { return time.Unix(now.Load(), 0) })
	start := now.Load()
	tr.log("web-before")
	now.Store(start + 3*86400)
	for range 8 {
		tr.log("web-ahead")
	}
	now.Store(start)
	tr.log("web-after")
	found, _ := tr.find(&pb.FindEventsRequest{Search: "web", Until: timestamppb.New(time.Unix(start, 0).Add(day))})
	assert.Equal(t, []string{"web-after", "web-before"}, found)
}

func TestASearchOfTheTrailTellsNothingOfOtherHosts(t *testing.T) {
	t.Parallel()
	tr := newTrail(t, time.Now)
	tr.log("db1")
	tr.log("web-db1", "web-db2")
	search := func(name string) *pb.FindEventsResponse {
		reply, err := tr.FindEvents(t.Context(), viewer("web*"), &pb.FindEventsRequest{Search: name})
		require.NoError(t, err)
		require.Len(t, reply.GetItems(), 1, name)
		return reply
	}
	assert.Equal(t, search("db2").GetReached().AsTime(), search("db1").GetReached().AsTime())
}
