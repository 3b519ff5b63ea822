package saltsign

import (
	"errors"
	"path/filepath"
	"sync"
	"time"

	"github.com/fsnotify/fsnotify"
)

// writerGrace lets Salt, which writes its keys in place, finish.
const writerGrace = 200 * time.Millisecond

// watch wakes the signer after a change beside the master's key, until stop is called.
func (s *Signer) watch() (stop func()) {
	const late = "cannot watch the Salt master's own key, so changes to it are noticed late; on Linux, raise the fs.inotify limits"
	watcher, err := fsnotify.NewWatcher()
	if err != nil {
		s.opts.Logger.Warn(late, "cause", err)
		return func() {}
	}
	files := s.opts.Files
	if err := errors.Join(watcher.Add(filepath.Dir(files.Pair)), watcher.Add(filepath.Dir(files.Signatures[0]))); err != nil {
		s.opts.Logger.Warn(late, "cause", err)
	}
	var forwarding sync.WaitGroup
	forwarding.Go(func() {
		var due <-chan time.Time
		for open := true; open; {
			select {
			case _, open = <-watcher.Events:
			case _, open = <-watcher.Errors:
			case <-due:
				due = nil
				s.signal()
				continue
			}
			if due == nil {
				due = time.After(writerGrace)
			}
		}
	})
	return func() {
		_ = watcher.Close()
		forwarding.Wait()
	}
}
