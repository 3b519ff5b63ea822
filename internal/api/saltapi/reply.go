package saltapi

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"time"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/budget"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/events"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/upstream"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

const retryAfterSeconds = "30"

var statusOfKind = map[errkind.Kind]int{
	errkind.Internal:        http.StatusInternalServerError,
	errkind.Invalid:         http.StatusBadRequest,
	errkind.NotFound:        http.StatusNotFound,
	errkind.Conflict:        http.StatusConflict,
	errkind.Unauthenticated: http.StatusUnauthorized,
	// Salt's clients know no 403.
	errkind.Forbidden:   http.StatusUnauthorized,
	errkind.Unavailable: http.StatusServiceUnavailable,
	errkind.Exhausted:   http.StatusTooManyRequests,
}

// statusError is a refusal that only HTTP has a word for.
type statusError struct {
	error
	status int
}

func statusErrorf(status int, format string, args ...any) error {
	return errkind.Invalid.Wrap(statusError{fmt.Errorf(format, args...), status})
}

// partialError is the failure of a call, with the results of those before it.
type partialError struct {
	error
	completed list
}

func (e partialError) Unwrap() error { return e.error }

func (x *exchange) reply(status int, value lowstate.Value) error {
	body, err := x.format.encode(value)
	if err == nil {
		x.send(status, string(x.format), body)
	}
	return err
}

func (x *exchange) send(status int, mediaType string, body []byte) {
	x.writer.Header().Set("Content-Type", mediaType)
	x.writer.Header().Set("Content-Length", strconv.Itoa(len(body)))
	x.writer.WriteHeader(status)
	_, _ = x.writer.Write(body) // Nobody is left to tell.
}

func (x *exchange) fail(err error) {
	status, body := statusOfKind[errkind.Of(err)], object{}
	if refusal, ok := errors.AsType[statusError](err); ok {
		status = refusal.status
	} else if errors.Is(err, lowstate.ErrMediaType) {
		status = http.StatusUnsupportedMediaType
	} else if errors.Is(err, budget.ErrTooLarge) {
		status = http.StatusRequestEntityTooLarge
	}
	if late, ok := errors.AsType[upstream.TimeoutError](err); ok {
		status, body["jid"], body["_links"] = http.StatusGatewayTimeout, late.JID, jobLinks(late.JID)
		body["return"] = "the call timed out, but its job goes on; fetch the result from " + jobPath(late.JID)
	} else {
		body["return"] = x.server.explain(err)
	}
	if partial, ok := errors.AsType[partialError](err); ok && len(partial.completed) > 0 {
		body["completed"] = partial.completed
	}
	switch body["status"] = status; status {
	case http.StatusUnauthorized:
		x.writer.Header().Set("WWW-Authenticate", "Session")
		body["reason"] = events.Reason(err)
	case http.StatusTooManyRequests: // Not 503, after which a job may have run.
		x.writer.Header().Set("Retry-After", retryAfterSeconds)
	}
	x.format = jsonFormat
	if err := x.reply(status, body); err != nil {
		http.Error(x.writer, x.server.explain(err), http.StatusInternalServerError)
	}
}

// explain returns what a client may be told of err, and logs what it may not.
func (s *Server) explain(err error) string {
	if errkind.Of(err) != errkind.Internal {
		return err.Error()
	}
	s.authority.Logger().Error("a salt-api request failed", "error", err)
	return "the request failed on the server; its log has the cause"
}

func epochSeconds(t time.Time) json.Number {
	return json.Number(fmt.Sprintf("%d.%06d", t.Unix(), t.Nanosecond()/int(time.Microsecond)))
}
