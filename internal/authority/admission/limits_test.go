package admission

import (
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"

	"github.com/fleetpki/fleetpki/internal/authority/commit"
)

func TestAFrontendCannotDodgeItsLimitByNamingSources(t *testing.T) {
	l, now := NewLimiter(2), time.Now()
	ask := func(frontend, source string) error {
		slot, err := l.Enter(t.Context(), commit.Caller{Frontend: frontend, Source: source}, now)
		if err == nil {
			slot.Release()
		}
		return err
	}
	for i := range 20 {
		require.NoError(t, ask("fe1", fmt.Sprint("192.0.2.", i)))
		require.NoError(t, l.AllowOffers("fe1", now))
	}
	require.ErrorContains(t, ask("fe1", "192.0.2.99"), "the frontend fe1 sent more than 20")
	require.ErrorContains(t, l.AllowOffers("fe1", now), "the frontend fe1")

	require.NoError(t, ask("fe2", "::ffff:192.0.2.1"))
	require.ErrorContains(t, ask("", "192.0.2.1"), "192.0.2.1 sent more than 2")
	require.NoError(t, ask("fe2", "a"))
	require.NoError(t, ask("fe2", "b"))
	require.Error(t, ask("fe2", "c"))
}

func TestUnauthenticatedClientsShareAFewSlots(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, began := NewLimiter(1e6), time.Now()
		enter := func() (*Slot, error) { return l.Enter(t.Context(), commit.Anyone("192.0.2.1"), began) }
		var slot *Slot
		var err error
		for range maxSlots {
			slot, err = enter()
			require.NoError(t, err)
		}
		results := make(chan error, maxQueued)
		for range maxQueued {
			go func() {
				_, err := enter()
				results <- err
			}()
		}
		synctest.Wait()
		_, err = enter()
		require.ErrorIs(t, err, errBusy)
		slot.Release()
		require.NoError(t, <-results)
		require.Zero(t, time.Since(began))
		for range maxQueued - 1 {
			require.ErrorIs(t, <-results, errBusy)
		}
		require.Equal(t, maxQueueTime, time.Since(began))
	})
}

type fixedCensus uint64

func (n fixedCensus) Count(pb.State) uint64 { return uint64(n) }

func TestQuotaForWaitingKeys(t *testing.T) {
	keys := func(sizes ...int) *pb.Minion {
		minion := &pb.Minion{}
		for _, size := range sizes {
			minion.Keys = append(minion.Keys, &pb.SaltKey{Text: strings.Repeat("k", size)})
		}
		return minion
	}
	for name, tt := range map[string]struct {
		waiting   fixedCensus
		old, next *pb.Minion
		refusal   string
	}{
		"the last place":          {19_999, nil, keys(451), ""},
		"no place":                {20_000, nil, keys(451), "20000 names are already pending"},
		"a known key":             {20_000, keys(9000), keys(9000), ""},
		"respelt as Salt writes":  {20_000, keys(426), keys(451), ""},
		"a rebuilt host":          {5000, keys(800), keys(800, 800), ""},
		"a padded key among few":  {99, nil, keys(16_000), ""},
		"a padded key among many": {100, nil, keys(16_000), "fewer than 100"},
		"padded by respelling":    {100, keys(451), keys(16_000), "fewer than 100"},
		"a third key":             {100, keys(451, 451), keys(451, 451, 451), "fewer than 100"},
		"too much under one id":   {1, keys(16_000, 16_000), keys(16_000, 16_000, 800), "32 KiB"},
	} {
		err := NewLimiter(1).CheckKeyQuota(tt.waiting, pb.State_STATE_PENDING, tt.old, tt.next)
		if tt.refusal == "" {
			require.NoError(t, err, name)
		} else {
			require.ErrorContains(t, err, tt.refusal, name)
		}
		assert.NoError(t, NewLimiter(0).CheckKeyQuota(tt.waiting, pb.State_STATE_PENDING, tt.old, tt.next), name)
	}
}

func TestOneFrontendAndRepeatsLeaveThePolicyQueueOpen(t *testing.T) {
	var q policyQueue
	fill := func(frontend string, repeat bool) (entered int, leave func()) {
		for {
			last, ok := q.enter(frontend, maxAskingPerFrontend, repeat)
			if !ok {
				return entered, leave
			}
			entered, leave = entered+1, last
		}
	}
	repeats, _ := fill("", true)
	forwarded, leave := fill("fe1", false)
	direct, _ := fill("", false)
	assert.Equal(t, []int{32, 96, 896}, []int{repeats, forwarded, direct})
	leave()
	forwarded, _ = fill("fe1", false)
	assert.Equal(t, 1, forwarded)
}
