package puppetfront

import (
	"errors"
	"io"
	"net/http"
	"sync/atomic"
	"time"
)

const (
	// clientPatience is how long a client may keep one read or write waiting.
	clientPatience = time.Minute
	// timePerByte is what a sender earns, so that one below 1 KB/s runs out of patience.
	timePerByte = time.Millisecond
)

// pacedBody bounds the time spent waiting for a client, and not that spent
// waiting for the compiler, so an upload may be of any size.
type pacedBody struct {
	io.ReadCloser
	setDeadline func(time.Time) error
	credit      time.Duration
	ended       bool
	// broken tells the client's failure from the compiler's.
	broken atomic.Bool
}

func (b *pacedBody) Read(p []byte) (int, error) {
	if b.ended {
		// The server now reads to notice a hang-up, and a deadline would pass for one.
		return 0, io.EOF
	}
	began := time.Now()
	_ = b.setDeadline(began.Add(b.credit))
	n, err := b.ReadCloser.Read(p)
	b.credit = min(b.credit-time.Since(began)+time.Duration(n)*timePerByte, clientPatience)
	b.ended = errors.Is(err, io.EOF)
	b.broken.Store(err != nil && !b.ended)
	return n, err
}

// pacedWriter gives each write a deadline of its own.
type pacedWriter struct{ http.ResponseWriter }

func (w pacedWriter) Write(p []byte) (int, error) {
	w.extend()
	return w.ResponseWriter.Write(p)
}

func (w pacedWriter) extend() {
	_ = http.NewResponseController(w.ResponseWriter).SetWriteDeadline(time.Now().Add(clientPatience))
}

func (w pacedWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }
