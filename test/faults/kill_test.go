//go:build faults && linux

package faults

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/test/support/pgtest"
)

// eachStore runs a test with the flags that choose each store. fresh makes an empty one.
func eachStore(t *testing.T, test func(t *testing.T, fresh func() []string)) {
	t.Run("embedded", func(t *testing.T) {
		t.Parallel()
		test(t, func() []string { return nil })
	})
	t.Run("postgres", func(t *testing.T) {
		t.Parallel()
		database := pgtest.Start(t)
		test(t, func() []string { return []string{"--store", database.NewDatabase()} })
	})
}

func TestKillsUnderLoad(t *testing.T) {
	t.Parallel()
	eachStore(t, func(t *testing.T, fresh func() []string) {
		f := startFleet(t, t.TempDir(), fresh()...)
		a, front := f.authority, f.addFrontend(f.authority.grpc)
		stopLoad, verifyCaload := f.startLoad(), f.startCaload()
		f.awaitMore(1, everyChange...)

		var starts []time.Duration
		kills, early, frontendKills := times(8, 200), 0, 0
		for killed := 0; killed < kills; {
			f.awaitMore(1, everyChange[killed%len(everyChange)])
			time.Sleep(rand.N(400 * time.Millisecond))
			a.kill()
			killed++
			if killed%4 == 3 {
				a.launch()
				time.Sleep(rand.N(slices.Min(starts)))
				a.kill()
				killed++
				if a.stdout.String() == "" {
					early++
				}
			}
			starts = append(starts, a.start())
			// This also ends its backoff, which would keep it out of most rounds.
			if killed%4 == 2 {
				front.kill()
				front.launch()
				frontendKills++
			}
		}
		f.awaitMore(1, everyChange...)
		stopLoad()
		verifyCaload()
		f.verify()
		slices.Sort(starts)
		t.Logf("%d kills of the authority, %d of them before it was ready, and %d of the frontend; a restart took %v at the median and %v at most",
			kills, early, frontendKills, starts[len(starts)/2].Round(time.Millisecond), slices.Max(starts).Round(time.Millisecond))
	})
}

func TestKillsWhileTheCAIsMade(t *testing.T) {
	t.Parallel()
	eachStore(t, func(t *testing.T, fresh func() []string) {
		first := newAuthority(t, t.TempDir(), slices.Concat(initFlags, fresh())...)
		took := first.start()
		first.kill()
		kills := times(2, 25)
		for range kills {
			a := newAuthority(t, t.TempDir(), slices.Concat(initFlags, fresh())...)
			a.launch()
			time.Sleep(rand.N(rand.N(took) + 1)) // The CA is made early in that time.
			a.kill()
			a.start()
			f := fleetOf(t, a)
			f.host(revoked)
			require.Empty(t, f.breaches())
			f.cli("audit", "verify")
			a.kill()
		}
		t.Logf("%d kills in the first %v of `serve --init`", kills, took.Round(time.Millisecond))
	})
}
