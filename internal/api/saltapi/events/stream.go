package events

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"sync"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/acl"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
)

const (
	maxStreams        = 512
	maxStreamsPerUser = 32
	// maxBacklog is in bytes, so that a decision about a whole fleet fits.
	maxBacklog   = 16 << 20
	writeTimeout = 30 * time.Second
)

var errTooSlow = errors.New("the reader fell too far behind")

// Viewer says who is reading. It is asked again before events and at heartbeats,
// and its error, as after a logout, ends the stream.
type Viewer func(ctx context.Context) (*pb.Login, acl.Rights, error)

// stream is the queue of one reader.
type stream struct {
	login  *pb.Login
	viewer Viewer
	wake   chan struct{}
	end    context.CancelCauseFunc

	mu      sync.Mutex
	backlog []*message
	size    int
}

// sink is how a protocol writes.
type sink interface {
	send(ctx context.Context, messages []*message) error
	keepAlive(ctx context.Context) error
}

// subscribe returns a stream, which must be unsubscribed, and a context that ends with it.
func (h *Hub) subscribe(ctx context.Context, viewer Viewer) (context.Context, *stream, error) {
	login, _, err := viewer(ctx)
	if err != nil {
		return nil, nil, err
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	own := 0
	for s := range h.streams {
		if sameUser(s.login, login) {
			own++
		}
	}
	switch {
	case own >= maxStreamsPerUser:
		return nil, nil, errkind.Exhausted.Errorf("one user may have %d event streams open; close one first", maxStreamsPerUser)
	case len(h.streams) >= maxStreams:
		return nil, nil, errkind.Exhausted.Errorf("this server has its %d event streams open; try again later", maxStreams)
	}
	s := &stream{login: login, viewer: viewer, wake: make(chan struct{}, 1)}
	ctx, s.end = context.WithCancelCause(ctx)
	h.streams[s] = true
	return ctx, s, nil
}

// refuse answers a request that subscribe turned down.
func (h *Hub) refuse(w http.ResponseWriter, cause error) {
	status, text := http.StatusUnauthorized, cause.Error()
	switch errkind.Of(cause) {
	case errkind.Unauthenticated, errkind.Forbidden:
	case errkind.Exhausted:
		status = http.StatusTooManyRequests
	default:
		h.log.Error("an event stream cannot be opened", "error", cause)
		status, text = http.StatusServiceUnavailable, "the session cannot be checked now; try again"
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	body := map[string]lowstate.Value{"status": status, "return": text}
	if status == http.StatusUnauthorized {
		body["reason"] = Reason(cause)
	}
	_ = json.NewEncoder(w).Encode(body)
}

// Reason tells the client of a 401 whether a new login would help. The status cannot, since Salt's clients know no 403.
func Reason(refusal error) string {
	if errkind.Of(refusal) == errkind.Forbidden {
		return "forbidden"
	}
	return "unauthenticated"
}

func (h *Hub) unsubscribe(ctx context.Context, s *stream) {
	if errors.Is(context.Cause(ctx), errTooSlow) {
		h.log.Warn("closed an event stream whose reader fell too far behind", "user", s.login.GetName())
	}
	s.end(nil)
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.streams, s)
}

// offer ends a stream rather than skip an event, so that its reader knows to catch up.
func (s *stream) offer(m *message) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.size > maxBacklog {
		s.backlog = nil
		s.end(errTooSlow)
		return
	}
	s.backlog, s.size = append(s.backlog, m), s.size+len(m.json)
	s.wakeUp()
}

func (s *stream) wakeUp() { flow.Wake(s.wake) }

// take empties the backlog, and returns what the reader may see of it by today's rules.
func (s *stream) take(ctx context.Context) ([]*message, error) {
	s.mu.Lock()
	backlog := s.backlog
	s.backlog, s.size = nil, 0
	s.mu.Unlock()
	login, rights, err := s.viewer(ctx)
	if err != nil {
		return nil, err
	}
	var visible []*message
	for _, m := range backlog {
		if m.isFor(login, rights) {
			visible = append(visible, m)
		}
	}
	return visible, context.Cause(ctx)
}

// pump feeds a sink until the reader, its session or the hub is gone.
func (h *Hub) pump(ctx context.Context, s *stream, out sink) {
	ticker := time.NewTicker(h.heartbeat)
	defer ticker.Stop()
	for {
		beat := false
		select {
		case <-s.wake:
		case <-ticker.C:
			beat = true
		case <-ctx.Done():
			return
		case <-h.stopped:
			return
		}
		messages, err := s.take(ctx)
		switch {
		case err != nil:
		case len(messages) > 0:
			err = out.send(ctx, messages)
		case beat:
			err = out.keepAlive(ctx)
		}
		if err != nil {
			return
		}
	}
}
