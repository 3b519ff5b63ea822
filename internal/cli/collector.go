package cli

import (
	"runtime"
	"runtime/debug"
	"runtime/metrics"
)

// Go's collector runs whenever the heap has doubled. That is too often for a small heap, and too seldom for a large one.
const (
	// ballastSize is heap that a server holds and never touches, so it takes no memory. For the little
	// that a server really keeps, the collector would else run every few dozen requests. A higher GOGC
	// would also multiply the peaks.
	ballastSize = 18 << 20
	// maxGarbage is what a large heap may grow by between collections, as when a console has a million hosts indexed.
	maxGarbage = 40 << 20
	// leastGCPercent bounds the collector's share of the CPU, however large the heap is.
	leastGCPercent = 25
)

func gcPercentFor(live uint64) int {
	return int(min(max(100*maxGarbage/max(live, 1), leastGCPercent), 100)) //nolint:gosec // It is 100 at most.
}

// paceCollector sets GOGC anew after each collection, for as long as the process runs.
func paceCollector() {
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	var pace func(inForce int)
	pace = func(inForce int) {
		metrics.Read(live)
		percent := gcPercentFor(live[0].Value.Uint64())
		if percent != inForce {
			debug.SetGCPercent(percent)
		}
		// The next collection frees this. With a pointer in it, it shares its block with nothing that lives on.
		runtime.AddCleanup(new(*byte), pace, percent)
	}
	pace(100)
}
