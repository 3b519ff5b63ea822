package authority_test

import (
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
	"github.com/fleetpki/fleetpki/test/support/pgtest"
)

func ahead(t *testing.T, of pb.FrontendServiceClient) []string {
	t.Helper()
	reply, err := of.QueueReload(t.Context(), &pb.QueueReloadRequest{})
	require.NoError(t, err)
	return reply.GetAhead()
}

func leaveQueue(t *testing.T, f pb.FrontendServiceClient) {
	t.Helper()
	_, err := f.QueueReload(t.Context(), &pb.QueueReloadRequest{Leave: true})
	require.NoError(t, err)
}

func TestReloadsAreQueued(t *testing.T) {
	t.Parallel()
	var clock clock
	a := fleettest.StartAuthority(t, clock.install)
	c1, c2, c3 := frontend(a, "c1"), frontend(a, "c2"), frontend(a, "c3")
	before := revision(t, a)
	assert.Empty(t, ahead(t, c1))
	assert.Equal(t, []string{"c1"}, ahead(t, c2))
	assert.Equal(t, []string{"c1", "c2"}, ahead(t, c3))

	leaveQueue(t, c1)
	assert.Equal(t, []string{"c2", "c3"}, ahead(t, c1), "one that asks again goes last")
	assert.Empty(t, ahead(t, c2))
	leaveQueue(t, c1)

	clock.advance(20 * time.Second)
	assert.Equal(t, []string{"c2"}, ahead(t, c3))
	clock.advance(20 * time.Second)
	assert.Empty(t, ahead(t, c3), "c2 died at the head of the queue")

	var waited time.Duration
	for ; len(ahead(t, c1)) > 0 && waited < time.Hour; waited += 20 * time.Second {
		ahead(t, c3)
		clock.advance(20 * time.Second)
	}
	assert.InDelta(t, 6, waited.Minutes(), 0.5, "c3 never left the queue")
	assert.Equal(t, before, revision(t, a), "the queue is no part of the log")
}

func testReloadQueueAtBoth(t *testing.T, server *pgtest.Server) {
	a, b := startPair(t, server.NewDatabase())
	var reloading atomic.Int32
	var pool sync.WaitGroup
	for i := range 4 {
		f := frontend([]*fleettest.Authority{a, b}[i%2], fmt.Sprint("c", i))
		pool.Go(func() {
			for range 5 {
				for len(ahead(t, f)) > 0 {
					time.Sleep(time.Millisecond)
				}
				assert.EqualValues(t, 1, reloading.Add(1))
				time.Sleep(10 * time.Millisecond)
				reloading.Add(-1)
				leaveQueue(t, f)
			}
		})
	}
	pool.Wait()
}
