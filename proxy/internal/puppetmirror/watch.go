package puppetmirror

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/fsnotify/fsnotify"
)

// writerGrace lets a program that writes in place finish, and paces a contest with one.
const writerGrace = 100 * time.Millisecond

func errUnwatched(cause error) error {
	return fmt.Errorf("cannot watch the ssldir, so changes there are noticed late: %w", cause)
}

// startWatcher returns nil if there will be no events. Rescans then find everything, only later.
func (m *Mirror) startWatcher(ctx context.Context) *fsnotify.Watcher {
	watcher, err := fsnotify.NewWatcher()
	if err != nil {
		m.problems.Set(watchCheck, errUnwatched(err))
		return nil
	}
	m.workers.Go(func() { m.forwardEvents(ctx, watcher) })
	return watcher
}

// rewatch adds the directories that are not watched, as one that was replaced no longer is.
func (m *Mirror) rewatch() {
	if m.watcher == nil {
		return
	}
	var failure error
	for _, dir := range directories {
		if err := m.watcher.Add(m.dir.join(dir.name)); err != nil {
			failure = errUnwatched(err)
		}
	}
	m.problems.Set(watchCheck, failure)
}

func (m *Mirror) forwardEvents(ctx context.Context, watcher *fsnotify.Watcher) {
	ours := []string{m.dir.bundle(), m.dir.crls(), m.dir.certificate(m.opts.Name), m.dir.key(m.opts.Name), m.dir.join("ca")}
	for _, dir := range directories {
		ours = append(ours, m.dir.join(dir.name))
	}
	var due <-chan time.Time
	for {
		var relevant bool
		select {
		case event := <-watcher.Events:
			relevant = slices.Contains(ours, event.Name)
		case err := <-watcher.Errors:
			m.opts.Logger.Debug("file events were lost, so the ssldir is read again", "cause", err)
			relevant = true
		case <-due:
			due = nil
			m.wake()
		case <-ctx.Done():
			_ = watcher.Close()
			return
		}
		if relevant && due == nil {
			due = time.After(writerGrace)
		}
	}
}
