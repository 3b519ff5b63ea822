package mirror

import (
	"maps"
	"slices"
	"sync"

	"github.com/fleetpki/fleetpki/internal/base/flow"
)

// maxQueued keeps memory flat: past it, the queue only remembers that everything is due.
const maxQueued = 10_000

// work is what a queue has collected.
type work struct {
	ids []string
	all bool
	// revision is how far the log will have been applied once this work is done.
	revision uint64
}

// queue collects minion ids without repeats, and never blocks its senders.
type queue struct {
	wake chan struct{}

	mu       sync.Mutex
	ids      map[string]struct{}
	all      bool
	revision uint64
}

func newQueue() *queue { return &queue{wake: make(chan struct{}, 1), ids: map[string]struct{}{}} }

func (q *queue) add(ids ...string) {
	q.keep(ids...)
	q.signal()
}

func (q *queue) addAll() {
	q.keepAll()
	q.signal()
}

// keep is add for work that can wait for the next round.
func (q *queue) keep(ids ...string) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, id := range ids {
		if len(q.ids) == maxQueued {
			q.all = true
			return
		}
		q.ids[id] = struct{}{}
	}
}

func (q *queue) keepAll() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.all = true
}

// reach says that every id touched up to revision has been added.
func (q *queue) reach(revision uint64) {
	q.mu.Lock()
	q.revision = max(q.revision, revision)
	q.mu.Unlock()
	q.signal()
}

// restart is for a new copy of the log, which may end before the old one did.
func (q *queue) restart() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.all, q.revision = true, 0
}

func (q *queue) signal() { flow.Wake(q.wake) }

func (q *queue) take() work {
	q.mu.Lock()
	defer q.mu.Unlock()
	w := work{ids: slices.Collect(maps.Keys(q.ids)), all: q.all, revision: q.revision}
	clear(q.ids)
	q.all = false
	return w
}

// takeIDs leaves the rest of the work for a later take.
func (q *queue) takeIDs() []string {
	q.mu.Lock()
	defer q.mu.Unlock()
	ids := slices.Collect(maps.Keys(q.ids))
	clear(q.ids)
	return ids
}
