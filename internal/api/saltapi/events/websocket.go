package events

import (
	"context"
	"fmt"
	"net/http"
	"time"

	"github.com/coder/websocket"
)

// readyTimeout is how long a client may take to send its first message.
const readyTimeout = time.Minute

// ServeWS streams events as GET /ws does, from the client's first message on. Browsers
// must come from this server or one of origins.
func (h *Hub) ServeWS(w http.ResponseWriter, r *http.Request, viewer Viewer, origins []string) {
	ctx, s, err := h.subscribe(r.Context(), viewer)
	if err != nil {
		h.refuse(w, err)
		return
	}
	defer h.unsubscribe(ctx, s)
	// Accept answers a bad handshake itself.
	if conn, err := websocket.Accept(w, r, &websocket.AcceptOptions{OriginPatterns: origins}); err == nil {
		out := &socketSink{conn: conn, ready: make(chan struct{})}
		go func() { s.end(out.read(ctx)) }()
		h.pump(ctx, s, out)
		_ = conn.Close(websocket.StatusGoingAway, "the stream has ended")
	}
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
