package events

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"
)

// oneLine keeps a tag, which a minion may have chosen, from starting a field of its own.
var oneLine = strings.NewReplacer("\n", `\n`, "\r", `\r`)

// ServeSSE streams events as GET /events does.
func (h *Hub) ServeSSE(w http.ResponseWriter, r *http.Request, viewer Viewer) {
	ctx, s, err := h.subscribe(r.Context(), viewer)
	if err != nil {
		h.refuse(w, err)
		return
	}
	defer h.unsubscribe(ctx, s)
	w.Header().Set("Content-Type", "text/event-stream")
	w.Header().Set("Cache-Control", "no-store")
	w.Header().Set("X-Accel-Buffering", "no")
	out := sseSink{w, http.NewResponseController(w)}
	// The server's time limits are meant for requests that end.
	_ = out.control.SetReadDeadline(time.Time{})
	if out.line("retry: 400\n") == nil {
		h.pump(ctx, s, out)
	}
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
