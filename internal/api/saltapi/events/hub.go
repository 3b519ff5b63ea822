// Package events serves salt-api's event stream: changes in the authority, hooks,
// wheel calls and what upstream masters report. No event carries a secret, and each
// reaches only the user who caused it and those whose rules could fetch the same data.
package events

import (
	"cmp"
	"context"
	"encoding/json"
	"log/slog"
	"strings"
	"sync"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/upstream"
	"github.com/fleetpki/fleetpki/internal/authority"
)

const (
	keyTag    = "salt/key"
	authTag   = "salt/auth"
	ownPrefix = "fleetpki/"
	certTag   = ownPrefix + "cert"
	// heartbeat is well below the minute after which proxies commonly drop an idle stream.
	heartbeat  = 15 * time.Second
	retryPause = time.Second
)

// Stamp writes a time as Salt does in _stamp.
func Stamp(t time.Time) string { return t.UTC().Format("2006-01-02T15:04:05.000000") }

// Event is something that happened.
type Event struct {
	Tag  string
	Data map[string]lowstate.Value
	// Owner caused the event and always sees it. It may be nil.
	Owner *pb.Login
}

// message is an event ready to be sent, shared by all streams.
type message struct {
	tag      string
	json     []byte
	owner    *pb.Login
	audience audience
}

// Hub hands events to streams. It is safe for concurrent use.
type Hub struct {
	authority *authority.Authority
	log       *slog.Logger
	heartbeat time.Duration
	// since begins as the revision at which the hub was made, so that Run misses nothing by starting late.
	since    uint64
	sinceErr error
	stopped  chan struct{}

	mu      sync.Mutex
	streams map[*stream]bool
}

// NewHub returns a hub whose Run must be called once.
func NewHub(a *authority.Authority, logger *slog.Logger) *Hub {
	h := &Hub{
		authority: a, log: cmp.Or(logger, slog.New(slog.DiscardHandler)), heartbeat: heartbeat,
		stopped: make(chan struct{}), streams: map[*stream]bool{},
	}
	h.since, h.sinceErr = a.Revision(context.Background())
	return h
}

// Run publishes the authority's changes until ctx ends, and then ends every stream.
func (h *Hub) Run(ctx context.Context) error {
	defer close(h.stopped)
	if h.sinceErr != nil {
		return h.sinceErr
	}
	for failing := false; ; failing = true {
		err := h.authority.FollowChanges(ctx, h.since, func(revision uint64, change *pb.Change) error {
			for _, event := range eventsOf(change) {
				h.Publish(event)
			}
			h.since, failing = revision, false
			return nil
		})
		// Returning would stop the authority, which must outlast an outage of its database.
		if !failing && ctx.Err() == nil {
			h.log.Error("events of keys and certificates wait until the store can be read", "error", err)
		}
		select {
		case <-time.After(retryPause):
		case <-ctx.Done():
			return nil
		}
	}
}

// Publish sends a stamped copy of an event, without its secrets. It never waits for a reader.
func (h *Hub) Publish(event Event) {
	data := withoutSecrets(event.Data)
	if _, stamped := data["_stamp"]; !stamped {
		data["_stamp"] = Stamp(time.Now())
	}
	if _, named := data["user"]; named && event.Owner != nil {
		data["user"] = event.Owner.GetName()
	}
	text, err := json.Marshal(struct {
		Tag  string                    `json:"tag"`
		Data map[string]lowstate.Value `json:"data"`
	}{event.Tag, data})
	if err != nil {
		h.log.Error("an event cannot be encoded", "tag", event.Tag, "error", err)
		return
	}
	m := &message{event.Tag, text, event.Owner, audienceOf(event.Tag, data)}
	h.mu.Lock()
	defer h.mu.Unlock()
	for s := range h.streams {
		s.offer(m)
	}
}

// Relay publishes an upstream's event, in the name of the user who started its job.
func (h *Hub) Relay(tag string, data map[string]lowstate.Value) {
	// salt/job/error holds the master's root key. What became of keys and
	// certificates is the authority's to say, and no master's or minion's.
	if strings.HasPrefix(tag, "salt/job/error") || tag == keyTag || strings.HasPrefix(tag, ownPrefix) {
		return
	}
	event := Event{Tag: tag, Data: data}
	if jid := upstream.JobOf(tag); jid != "" {
		var err error
		if event.Owner, err = h.authority.JobOwner(context.Background(), jid); err != nil {
			h.log.Error("the owner of a job cannot be read", "jid", jid, "error", err)
		}
	}
	h.Publish(event)
}

// Recheck makes every stream ask its Viewer now. Call it after a logout.
func (h *Hub) Recheck() {
	h.mu.Lock()
	defer h.mu.Unlock()
	for s := range h.streams {
		s.wakeUp()
	}
}
