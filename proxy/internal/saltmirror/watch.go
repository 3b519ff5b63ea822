package saltmirror

import (
	"context"
	"path/filepath"
	"slices"
	"time"

	"github.com/fsnotify/fsnotify"

	"github.com/fleetpki/fleetpki/keystore"
)

var (
	// decidedStates have the directories that we write, and offeredStates those that Salt does.
	decidedStates = []keystore.State{keystore.Accepted, keystore.Rejected}
	offeredStates = []keystore.State{keystore.Pending, keystore.Denied}
)

// newWatcher returns nil if there will be no events. Rescans then find everything, only later.
func (m *Mirror) newWatcher() *fsnotify.Watcher {
	if !m.events {
		return nil
	}
	w, err := fsnotify.NewWatcher()
	if err == nil {
		err = m.watchDirs(w)
	}
	if err != nil {
		m.opts.Logger.Warn("cannot watch Salt's key directories, so changes there are noticed late; on Linux, raise the fs.inotify limits", "cause", err)
	}
	return w
}

// watchDirs adds the directories that are not watched, as one that was replaced no longer is.
func (m *Mirror) watchDirs(w *fsnotify.Watcher) (err error) {
	watched := w.WatchList()
	for _, state := range slices.Concat(decidedStates, offeredStates) {
		if dir := m.opts.Master.keys.Dir(state); !slices.Contains(watched, dir) {
			if addErr := w.Add(dir); addErr != nil {
				err = addErr
			}
		}
	}
	// The master makes this one at its first start.
	if dir := m.opts.Master.permitDir(); !slices.Contains(watched, dir) && w.Add(dir) == nil {
		m.decided.signal()
	}
	return err
}

func (m *Mirror) forwardEvents(ctx context.Context, w *fsnotify.Watcher) {
	defer w.Close()
	rewatch := time.NewTicker(m.timing.rescan)
	defer rewatch.Stop()
	for {
		select {
		case event := <-w.Events:
			m.route(event)
		case err := <-w.Errors:
			m.opts.Logger.Debug("file events were lost, so Salt's key directories are read again", "cause", err)
			m.decided.addAll()
			m.offered.addAll()
		case <-rewatch.C:
			_ = m.watchDirs(w) // Rescans cover a directory that is still missing.
		case <-ctx.Done():
			return
		}
	}
}

func (m *Mirror) route(event fsnotify.Event) {
	keys, id := m.opts.Master.keys, filepath.Base(event.Name)
	switch filepath.Dir(event.Name) {
	case keys.Dir(keystore.Accepted), keys.Dir(keystore.Rejected):
		m.decided.add(id)
	case keys.Dir(keystore.Pending), keys.Dir(keystore.Denied):
		if event.Has(fsnotify.Create) || event.Has(fsnotify.Write) {
			m.offered.add(id)
		}
	case m.opts.Master.permitDir():
		m.decided.signal()
	default: // A whole directory was moved or removed.
		m.decided.addAll()
	}
}
