package lowstate

import (
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

const mib = 1 << 20

func TestNoClientTakesTheWholePool(t *testing.T) {
	pool := NewPool(12*mib, 8*mib)
	first := pool.Open("a")
	require.NoError(t, first.Charge(8*mib))
	refused := pool.Open("a")
	require.Equal(t, errkind.Exhausted, errkind.Of(refused.Charge(mib)))
	require.Error(t, refused.Charge(1), "a failure stays")
	require.NoError(t, pool.Open("b").Charge(4*mib))
	require.Error(t, pool.Open("c").Charge(mib))
	require.NoError(t, pool.Open("a").Charge(4<<10), "a login needs nothing of the pool")

	first.Close()
	require.NoError(t, pool.Open("c").Charge(8*mib))
	require.ErrorIs(t, pool.Open("d").Charge(17*mib), ErrTooLarge)
}

func TestABodyWaitsBrieflyForMemory(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pool := NewPool(8*mib, 8*mib)
		first := pool.Open("a")
		require.NoError(t, first.Await(t.Context(), 3*mib))
		require.Equal(t, errkind.Exhausted, errkind.Of(pool.Open("a").Await(t.Context(), 3*mib)))

		charged := make(chan error)
		go func() { charged <- pool.Open("a").Await(t.Context(), 3*mib) }()
		synctest.Wait()
		first.Close()
		require.NoError(t, <-charged)
	})
}
