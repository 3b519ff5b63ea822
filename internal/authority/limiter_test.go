package authority

import (
	"fmt"
	"log/slog"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
)

func TestAFrontendCannotDodgeItsLimitByNamingSources(t *testing.T) {
	l, now := newLimiter(2), time.Now()
	ask := func(frontend, source string) error {
		done, err := l.admit(t.Context(), Caller{Frontend: frontend, Source: source}, now)
		if err == nil {
			done()
		}
		return err
	}
	for i := range 20 {
		require.NoError(t, ask("fe1", fmt.Sprint("192.0.2.", i)))
		require.NoError(t, l.allowOffers("fe1", now))
	}
	require.ErrorContains(t, ask("fe1", "192.0.2.99"), "the frontend fe1 sent more than 20")
	require.ErrorContains(t, l.allowOffers("fe1", now), "the frontend fe1")

	require.NoError(t, ask("fe2", "::ffff:192.0.2.1"))
	require.ErrorContains(t, ask("", "192.0.2.1"), "192.0.2.1 sent more than 2")
	require.NoError(t, ask("fe2", "a"))
	require.NoError(t, ask("fe2", "b"))
	require.Error(t, ask("fe2", "c"))
}

func TestStrangersTakeTurns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, began := newLimiter(1e6), time.Now()
		admit := func() (func(), error) { return l.admit(t.Context(), commit.Anyone("192.0.2.1"), began) }
		var done func()
		var err error
		for range maxAtWork {
			done, err = admit()
			require.NoError(t, err)
		}
		results := make(chan error, maxQueued)
		for range maxQueued {
			go func() {
				_, err := admit()
				results <- err
			}()
		}
		synctest.Wait()
		_, err = admit()
		require.ErrorIs(t, err, errBusy)
		done()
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

func TestRoomForWaitingKeys(t *testing.T) {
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
		err := newLimiter(1).checkKeyRoom(tt.waiting, pb.State_STATE_PENDING, tt.old, tt.next)
		if tt.refusal == "" {
			require.NoError(t, err, name)
		} else {
			require.ErrorContains(t, err, tt.refusal, name)
		}
		assert.NoError(t, newLimiter(0).checkKeyRoom(tt.waiting, pb.State_STATE_PENDING, tt.old, tt.next), name)
	}
}

func openFresh(t *testing.T, opts Options) *Authority {
	t.Helper()
	opts.Dir = filepath.Join(t.TempDir(), "authority")
	err := InitDir(t.Context(), opts.Dir)
	require.NoError(t, err)
	a, err := Open(t.Context(), opts)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, a.Close()) })
	return a
}

func TestALargeRequestDoesNotJoinALongQueue(t *testing.T) {
	a := openFresh(t, Options{RequestRate: 1})
	_, err := a.commit.Change(t.Context(), commit.Itself, func(tx *state.Tx) error {
		put := func(i, size int) error {
			request := &ca.Request{Subject: ca.Subject{Name: fmt.Sprint("web", i)}, DER: make([]byte, size)}
			return a.putRequest(tx, Caller{}, submission{Request: request}, "")
		}
		for i := range 100 {
			require.NoError(t, put(i, 9<<10))
		}
		assert.Equal(t, errkind.Exhausted, errkind.Of(put(100, 9<<10)))
		return put(100, 8<<10)
	})
	require.NoError(t, err)
}

func TestRefusalsDoNotFillTheLog(t *testing.T) {
	var log strings.Builder
	a := openFresh(t, Options{Logger: slog.New(slog.NewTextHandler(&log, nil))})
	for range 200 {
		require.Error(t, a.Submit(t.Context(), commit.Anyone("192.0.2.1"), "web1", nil))
	}
	assert.InDelta(t, 120, strings.Count(log.String(), "msg=refused"), 20)
}

func TestAPanicUndoesItsChangeAlone(t *testing.T) {
	a := openFresh(t, Options{})
	_, err := a.commit.Change(t.Context(), commit.Itself, func(tx *state.Tx) error {
		tx.PutHost(&pb.Host{Name: "web1", Request: &pb.Request{}})
		panic("a bug")
	})
	require.ErrorContains(t, err, "a bug")
	_, err = a.Host(t.Context(), "web1")
	require.Equal(t, errkind.NotFound, errkind.Of(err))
	_, err = a.commit.Change(t.Context(), commit.Itself, func(*state.Tx) error { return nil })
	require.NoError(t, err)
}
