package catalog

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

func TestKeepDoesNotWaitForAQuery(t *testing.T) {
	c := New(nil, Source{})
	c.mu.Lock()
	c.Keep()
	c.mu.Unlock()
	require.NotZero(t, c.used.Load())
	c.Keep()
	require.Len(t, c.wanted, 1)
}

func TestAReadingRefreshesTheTableInUse(t *testing.T) {
	t.Parallel()
	entry := func(name string, seen int64) *pb.Entry {
		return &pb.Entry{Name: name, Kind: pb.Kind_KIND_PUPPET, State: pb.State_STATE_SIGNED, LastSeen: &timestamppb.Timestamp{Seconds: seen}}
	}
	var before, after []*pb.Entry
	for n := range int64(refreshBatch * 5 / 4) {
		before = append(before, entry(fmt.Sprint("web", n), n))
		if n%7 != 0 {
			after = append(after, entry(fmt.Sprint("web", n), n+n%3*1000))
		}
	}
	after = append(after, entry("New", 5))
	used, fresh, bySeen := &table{revision: 3}, &table{}, ordering{by: pb.Order_ORDER_LAST_SEEN}
	used.load(before)
	used.order(bySeen)
	fresh.load(after)
	meanwhile := func() { used.revision = 9 }
	c := New(nil, Source{All: func(_ context.Context, send func([]*pb.Entry) error) error {
		err := send(after[:100])
		meanwhile()
		return errors.Join(err, send(after[100:]), send(nil))
	}})
	c.table = used
	require.NoError(t, c.refresh(t.Context(), used, 5, time.Now()))
	require.True(t, slices.Equal(fresh.sorted(ordering{}), used.sorted(ordering{})))
	require.True(t, slices.Equal(fresh.sorted(bySeen), used.sorted(bySeen)))
	require.EqualValues(t, 5, used.revision, "what a query applied meanwhile is applied again")

	meanwhile = func() { c.table = nil }
	require.ErrorIs(t, c.refresh(t.Context(), used, 5, time.Now()), errDropped)
}
