package puppetapi

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"time"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

var statusOf = map[errkind.Kind]int{
	errkind.Internal:        http.StatusInternalServerError,
	errkind.Invalid:         http.StatusBadRequest,
	errkind.NotFound:        http.StatusNotFound,
	errkind.Conflict:        http.StatusConflict,
	errkind.Unauthenticated: http.StatusForbidden,
	errkind.Forbidden:       http.StatusForbidden,
	errkind.Unavailable:     http.StatusServiceUnavailable,
	errkind.Exhausted:       http.StatusTooManyRequests,
}

func (h *Handler) fail(c *call, err error) {
	kind, message := errkind.Of(err), err.Error()
	if kind == errkind.Internal {
		h.faults.Spend(h.Logger).Error("a Puppet request failed", "method", c.request.Method, "path", fmt.Sprintf("%.300s", c.request.URL.Path), "error", err)
		message = "the CA could not do this; its log has the cause"
	}
	// Only a host that is not enrolled has nothing better to do than wait for the CA.
	if (kind == errkind.Unavailable || kind == errkind.Exhausted) && !showsCertificate(c.request) {
		SuggestRetry(c, c.request, retryAfter)
	}
	c.text(statusOf[kind], []byte(message+"\n"))
}

// text replies in plain text. Even an empty reply needs a type, for Puppet 3.
func (c *call) text(status int, body []byte) { c.reply(status, "text/plain", body) }

func (c *call) reply(status int, mediaType string, body []byte) {
	header := c.Header()
	header.Set("Content-Type", mediaType)
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Content-Length", strconv.Itoa(len(body)))
	c.begin(status)
	_ = c.stream(body) // A client that has gone needs no answer.
}

// begin sends the status. Even without a body, a client that does not read could hold the connection.
func (c *call) begin(status int) {
	c.limitWrite()
	c.WriteHeader(status)
}

func (c *call) limitWrite() {
	_ = http.NewResponseController(c.ResponseWriter).SetWriteDeadline(time.Now().Add(transferTimeout))
}

// stream writes part of a reply, and gives the client a limited time to take it.
func (c *call) stream(part []byte) error {
	if len(part) == 0 {
		return nil
	}
	c.limitWrite()
	_, err := c.Write(part) //nolint:gosec // Replies are plain text or JSON, never HTML.
	return err
}

func replyJSON[T any](c *call, status int, value T) error {
	body, err := json.Marshal(value)
	if err == nil {
		c.reply(status, "application/json", body)
	}
	return err
}

// body reads the request's body, and stops as soon as it passes limit.
func (c *call) body(limit int64) ([]byte, error) {
	body, err := io.ReadAll(http.MaxBytesReader(c.ResponseWriter, c.request.Body, limit))
	if _, tooLong := errors.AsType[*http.MaxBytesError](err); tooLong {
		return nil, errkind.Invalid.Errorf("the body is over the limit of %d KiB; send less", limit>>10)
	}
	if err != nil {
		return nil, errkind.Invalid.Errorf("the body did not arrive whole; send it again")
	}
	// Left in place, the deadline would cancel a request that takes long to serve.
	_ = http.NewResponseController(c.ResponseWriter).SetReadDeadline(time.Time{})
	return body, nil
}
