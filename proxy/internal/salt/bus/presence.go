package bus

import (
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/link/sighting"
	"github.com/fleetpki/fleetpki/internal/salt/saltwire"
	"github.com/fleetpki/fleetpki/keystore"
)

func (w *Watcher) sight(event saltwire.Event) {
	key := sighting.Key{Kind: pb.Kind_KIND_SALT, Listed: event.Listed, SigningKey: event.SigningKey, Holds: event.HoldsSigningKey}
	if event.Key != "" {
		parsed, _ := keystore.ParseKey([]byte(event.Key)) // The master has accepted it, so without its identity it is the id's key.
		key.Identity = parsed.Identity
	}
	for _, key.Name = range event.Minions {
		w.opts.Sightings.Note(key)
	}
	if !event.Listed {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.listing() {
		w.firstList = time.Now()
	}
	w.lastList = time.Now()
}

// listing reports whether the master lists who is present as often as it should, which is once in each loop_interval.
func (w *Watcher) listing() bool {
	return time.Since(w.lastList) < 2*max(w.opts.Settings.LoopInterval, w.state.Settings.LoopInterval)+2*interval
}

func (w *Watcher) breakLists() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.lastList = time.Time{}
}

// Lookout says how well minions are seen here. One that is connected may neither sign in nor
// return a job for weeks, so only the master's lists of who is present make its silence mean anything.
func (w *Watcher) Lookout() *pb.Lookout {
	w.mu.Lock()
	defer w.mu.Unlock()
	l := &pb.Lookout{Kind: pb.Kind_KIND_SALT}
	switch {
	case !w.state.Alive:
		l.Blind = "the Salt master's event bus cannot be read; `fleetpki status` says why"
	case !w.listing():
		l.Blind = "the Salt master does not list who is present; set `presence_events: True` there, restart it, and wait for its loop_interval"
	default:
		l.Unbroken, l.Lag = durationpb.New(time.Since(w.firstList)), durationpb.New(time.Since(w.lastList))
	}
	return l
}
