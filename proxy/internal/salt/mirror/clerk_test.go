package mirror

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/salt/saltwire"
	"github.com/fleetpki/fleetpki/keystore"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

// startWithKeys mirrors web0 and on. With a calm of an hour, files go together however slowly a test removes them.
func startWithKeys(t *testing.T, n int, calm time.Duration) *bench {
	t.Helper()
	b := newBench(t)
	b.mirror.timing.calm = calm
	b.start()
	var revision uint64
	for i := range n {
		revision = b.decide(fmt.Sprint("web", i), fleettest.SaltKey(t, i), pb.State_STATE_ACCEPTED)
	}
	b.await(func() bool { return b.report().GetSaltFilesRevision() == revision })
	return b
}

func (b *bench) remove(n int) {
	for i := range n {
		require.NoError(b.t, os.Remove(filepath.Join(b.pki, fmt.Sprint("minions/web", i))))
	}
}

func (b *bench) awaitRepair(n int) {
	for i := range n {
		b.await(b.holds(fmt.Sprint("minions/web", i), fleettest.SaltKey(b.t, i)))
	}
}

func (b *bench) requests() []string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Clone(b.requested)
}

func TestFilesThatVanishInBulkAreNoRequests(t *testing.T) {
	t.Parallel()
	for name, tt := range map[string]struct {
		keys int
		lose func(*bench)
	}{
		"two of many": {6, func(b *bench) { b.remove(2) }},
		"one that rsync deletes": {6, func(b *bench) {
			b.remove(1)
			yesterday := time.Now().Add(-24 * time.Hour)
			require.NoError(t, os.Chtimes(filepath.Join(b.pki, "minions"), yesterday, yesterday))
		}},
		"a backup that lacks one": {6, func(b *bench) {
			b.remove(6)
			for i := 1; i < 6; i++ {
				b.write(fmt.Sprint("minions/web", i), fleettest.SaltKey(t, i))
			}
		}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := startWithKeys(t, tt.keys, time.Hour)
			tt.lose(b)
			b.awaitRepair(tt.keys)
			b.await(b.reports("vanished in bulk"))
			assert.Empty(t, b.requests())
		})
	}
}

func TestAKeyThatGoesWithItsDirectoryIsNoRequest(t *testing.T) {
	t.Parallel()
	b := startWithKeys(t, 1, time.Second)
	require.NoError(t, os.Rename(filepath.Join(b.pki, "minions"), filepath.Join(b.pki, "old")))
	require.NoError(t, os.MkdirAll(filepath.Join(b.pki, "minions"), 0o700))
	b.awaitRepair(1)
	b.await(b.reports("not taken for a request"))
	assert.Empty(t, b.requests())
}

func TestAnyNumberOfAnnouncedRemovalsAreRequests(t *testing.T) {
	t.Parallel()
	b := startWithKeys(t, 5, time.Hour)
	for i := range 5 {
		b.mirror.Hear(saltwire.Event{Destroyed: fmt.Sprint("web", i)})
	}
	b.remove(5)
	b.awaitRepair(5)
	b.await(b.reports("has been put back (no rule)"))
	assert.ElementsMatch(t, []string{"web0", "web1", "web2", "web3", "web4"}, b.requests())
}

func TestARequestOutsideTheScopeIsRefusedUnasked(t *testing.T) {
	t.Parallel()
	b := newBench(t)
	b.mirror.opts.Scope = []string{"eu-*"}
	results, err := b.mirror.Request(t.Context(), []*pb.KeyRequest{{Id: "us-1"}, {Id: "eu-1"}, {Id: "us-2"}})
	require.NoError(t, err)
	require.Len(t, results, 3)
	for i, want := range []string{"--salt-keys", "no rule", "--salt-keys"} {
		assert.Contains(t, results[i].GetRefusal(), want)
	}
	assert.Equal(t, []string{"eu-1"}, b.requested)
}

func TestARemovalSoonAfterAWipeWaitsForItsEvent(t *testing.T) {
	t.Parallel()
	c := newBench(t).mirror.clerk
	synctest.Test(t, func(t *testing.T) {
		c.noteVanished("")
		removal := &ticket{request: &pb.KeyRequest{Action: pb.KeyAction_KEY_ACTION_DELETE, Id: "web0"}, replaces: true, opened: time.Now()}
		c.tickets["web0"] = removal
		time.Sleep(eventDelay - time.Millisecond)
		assert.True(t, c.dispatch(t.Context()))
		c.mirror.Hear(saltwire.Event{Removed: "web0"})
		c.dispatch(t.Context())
		c.calls.Wait()
		assert.Equal(t, "no rule", removal.refusal)
	})
}

// racingDir loses a file just after it has been read, once it is armed.
type racingDir struct {
	keyDir
	armed *atomic.Bool
}

func (d racingDir) Read(state keystore.State, id string) ([]byte, error) {
	text, err := d.keyDir.Read(state, id)
	if err == nil && d.armed.Swap(false) {
		err = d.Remove(state, id)
	}
	return text, err
}

func TestARemovalDuringARoundIsNotUndoneInSilence(t *testing.T) {
	t.Parallel()
	b, armed := newBench(t), &atomic.Bool{}
	b.mirror.opts.Master.keys = racingDir{b.mirror.opts.Master.keys, armed}
	b.start()
	revision := b.decide("web0", fleettest.SaltKey(t, 0), pb.State_STATE_ACCEPTED)
	b.await(func() bool { return b.report().GetSaltFilesRevision() == revision })
	armed.Store(true)
	b.await(b.reports("was removed locally"))
}
