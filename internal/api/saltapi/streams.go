package saltapi

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/coder/websocket"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
)

func (x *exchange) streamEvents() error {
	query := x.request.URL.Query()
	return x.server.hub.serveSSE(x.writer, x.request, x.viewer(cmp.Or(query.Get("token"), query.Get("salt_token"), x.token())))
}

func (x *exchange) streamWebSocket() error {
	return x.server.hub.serveWS(x.writer, x.request, x.viewer(cmp.Or(x.rest, x.token())), x.origins.allowed)
}

// viewer keeps a stream open for as long as a session token is valid.
func (x *exchange) viewer(token string) viewer {
	return func(ctx context.Context) (user, error) { return x.server.userOf(ctx, token) }
}

const (
	maxStreams        = 512
	maxStreamsPerUser = 32
	// maxBacklog is in bytes, so that a decision about a whole fleet fits.
	maxBacklog   = 16 << 20
	writeTimeout = 30 * time.Second
)

var errTooSlow = errors.New("the reader fell too far behind")

// viewer says who is reading. It is asked again before events and at heartbeats,
// and its error, as after a logout, ends the stream.
type viewer func(ctx context.Context) (user, error)

// stream is the queue of one reader.
type stream struct {
	login  *pb.Login
	viewer viewer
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
func (h *hub) subscribe(ctx context.Context, viewer viewer) (context.Context, *stream, error) {
	reader, err := viewer(ctx)
	if err != nil {
		return nil, nil, err
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	own := 0
	for s := range h.streams {
		if sameUser(s.login, reader.login) {
			own++
		}
	}
	switch {
	case own >= maxStreamsPerUser:
		return nil, nil, errkind.Exhausted.Errorf("one user may have %d event streams open; close one first", maxStreamsPerUser)
	case len(h.streams) >= maxStreams:
		return nil, nil, errkind.Exhausted.Errorf("this server has its %d event streams open; try again later", maxStreams)
	}
	s := &stream{login: reader.login, viewer: viewer, wake: make(chan struct{}, 1)}
	ctx, s.end = context.WithCancelCause(ctx)
	h.streams[s] = true
	return ctx, s, nil
}

func (h *hub) unsubscribe(ctx context.Context, s *stream) {
	if errors.Is(context.Cause(ctx), errTooSlow) {
		h.authority.Logger().Warn("closed an event stream whose reader fell too far behind", "user", s.login.GetName())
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
	reader, err := s.viewer(ctx)
	if err != nil {
		return nil, err
	}
	return slices.DeleteFunc(backlog, func(m *message) bool { return !m.isFor(reader) }), context.Cause(ctx)
}

// pump feeds a sink until the reader, its session or the hub is gone.
func (h *hub) pump(ctx context.Context, s *stream, out sink) {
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

// oneLine keeps a tag, which a minion may have chosen, from starting a field of its own.
var oneLine = strings.NewReplacer("\n", `\n`, "\r", `\r`)

// serveSSE streams events as GET /events does. It fails only before it has written anything.
func (h *hub) serveSSE(w http.ResponseWriter, r *http.Request, viewer viewer) error {
	ctx, s, err := h.subscribe(r.Context(), viewer)
	if err != nil {
		return err
	}
	defer h.unsubscribe(ctx, s)
	w.Header().Set("Content-Type", "text/event-stream")
	w.Header().Set("X-Accel-Buffering", "no")
	out := sseSink{w, http.NewResponseController(w)}
	// The server's time limits are meant for requests that end.
	_ = out.control.SetReadDeadline(time.Time{})
	if out.line("retry: 400\n") == nil {
		h.pump(ctx, s, out)
	}
	return nil
}

type sseSink struct {
	w       http.ResponseWriter
	control *http.ResponseController
}

func (s sseSink) send(ctx context.Context, messages []*message) error {
	for _, m := range messages {
		if err := errors.Join(ctx.Err(), s.write("tag: %s\ndata: %s\n\n", oneLine.Replace(m.tag), m.json)); err != nil {
			return err
		}
	}
	return s.flush()
}

func (s sseSink) keepAlive(context.Context) error { return s.line(":\n\n") }

func (s sseSink) line(text string) error {
	return errors.Join(s.write("%s", text), s.flush())
}

func (s sseSink) write(format string, args ...any) error {
	_ = s.control.SetWriteDeadline(time.Now().Add(writeTimeout))
	_, err := fmt.Fprintf(s.w, format, args...)
	return err
}

func (s sseSink) flush() error {
	err := s.control.Flush()
	// HTTP/2 would act on the deadline even while nothing is being written.
	_ = s.control.SetWriteDeadline(time.Time{})
	return err
}

// readyTimeout is how long a client may take to send its first message.
const readyTimeout = time.Minute

// serveWS streams events as GET /ws does, from the client's first message on. Browsers
// must come from this server or one of origins.
func (h *hub) serveWS(w http.ResponseWriter, r *http.Request, viewer viewer, origins []string) error {
	ctx, s, err := h.subscribe(r.Context(), viewer)
	if err != nil {
		return err
	}
	defer h.unsubscribe(ctx, s)
	// Accept answers a bad handshake itself.
	if conn, err := websocket.Accept(w, r, &websocket.AcceptOptions{OriginPatterns: origins}); err == nil {
		out := &socketSink{conn: conn, ready: make(chan struct{})}
		go func() { s.end(out.read(ctx)) }()
		h.pump(ctx, s, out)
		_ = conn.Close(websocket.StatusGoingAway, "the stream has ended")
	}
	return nil
}

type socketSink struct {
	conn  *websocket.Conn
	ready chan struct{}
}

// read takes the client's messages, of which only the arrival of the first matters.
func (s *socketSink) read(ctx context.Context) error {
	first, cancel := context.WithTimeout(ctx, readyTimeout)
	defer cancel()
	_, _, err := s.conn.Read(first)
	if err == nil {
		close(s.ready)
	}
	for err == nil {
		_, _, err = s.conn.Read(ctx)
	}
	return err
}

func (s *socketSink) send(ctx context.Context, messages []*message) error {
	select {
	case <-s.ready:
	case <-ctx.Done():
		return ctx.Err()
	}
	for _, m := range messages {
		limited, cancel := context.WithTimeout(ctx, writeTimeout)
		err := s.conn.Write(limited, websocket.MessageText, fmt.Appendf(nil, "data: %s\n\n", m.json))
		cancel()
		if err != nil {
			return err
		}
	}
	return nil
}

// keepAlive does not wait for the pong, which a client sends only when it next reads.
func (s *socketSink) keepAlive(ctx context.Context) error {
	go func() {
		ctx, cancel := context.WithTimeout(ctx, writeTimeout)
		defer cancel()
		_ = s.conn.Ping(ctx)
	}()
	return nil
}
