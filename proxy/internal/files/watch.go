package files

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/fsnotify/fsnotify"

	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/proxy/internal/worker"
)

// Loop runs round at once, and then again and again until ctx ends. The next round comes after the rest
// that the last one asked for, or sooner: after a failure, with a backoff of up to maxBackoff; when wake,
// a channel for [flow.Wake], is sent to; and when one of signals, each like [flow.Signal.Next], fires.
// Whatever fires during a round brings another.
func Loop(ctx context.Context, wake chan struct{}, maxBackoff time.Duration, round func(context.Context) (rest time.Duration, failed bool), signals ...func() <-chan struct{}) {
	var relays sync.WaitGroup
	defer relays.Wait()
	for _, signal := range signals {
		fired := signal()
		relays.Go(func() {
			for worker.Await(ctx, fired) {
				fired = signal()
				flow.Wake(wake)
			}
		})
	}
	for backoff := (worker.Backoff{Max: maxBackoff}); ctx.Err() == nil; {
		rest, failed := round(ctx)
		if failed {
			rest = min(rest, backoff.Next())
		} else {
			backoff.Reset()
		}
		select {
		case <-wake:
		case <-time.After(rest):
		case <-ctx.Done():
		}
	}
}

// Watcher tells of changes in directories.
type Watcher struct {
	events *fsnotify.Watcher
	// failure is why there are no events at all.
	failure error
	relay   sync.WaitGroup
}

// Watch calls onEvent, on one goroutine, for each change in the directories that are then added.
// An event without a name means that some were lost, so that anything may have changed.
// If the system gives no events, Add says why. The caller calls Close.
func Watch(logger *slog.Logger, onEvent func(fsnotify.Event)) *Watcher {
	w := &Watcher{}
	if w.events, w.failure = fsnotify.NewWatcher(); w.failure != nil {
		return w
	}
	w.relay.Go(func() {
		for {
			select {
			case event, open := <-w.events.Events:
				if !open {
					return
				}
				onEvent(event)
			case err, open := <-w.events.Errors:
				if !open {
					return
				}
				logger.Debug("file events were lost, so the files are read again", "cause", err)
				onEvent(fsnotify.Event{})
			}
		}
	})
	return w
}

// Add watches as many of dirs as it can, and reports whether one is new to it.
// A directory that was replaced has to be added again.
func (w *Watcher) Add(dirs ...string) (added bool, failure error) {
	if w.failure != nil {
		return false, w.failure
	}
	watched := w.events.WatchList()
	for _, dir := range dirs {
		if err := w.events.Add(dir); err != nil {
			failure = err
		} else if !slices.Contains(watched, dir) {
			added = true
		}
	}
	return added, failure
}

// Close returns once the last event has been handled.
func (w *Watcher) Close() {
	if w.failure == nil {
		_ = w.events.Close()
		w.relay.Wait()
	}
}

// Debounce returns a function that has fn called after grace, once for all the calls made meanwhile.
// That lets a program which writes in place finish, and paces a contest with one.
func Debounce(grace time.Duration, fn func()) func() {
	var due atomic.Bool
	return func() {
		if !due.Swap(true) {
			time.AfterFunc(grace, func() {
				due.Store(false)
				fn()
			})
		}
	}
}
