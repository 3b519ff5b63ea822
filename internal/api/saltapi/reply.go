package saltapi

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"mime"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"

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
	if status == http.StatusFailedDependency && x.sendWithReason(status, x.gaps.reason(), body) {
		return
	}
	x.writer.WriteHeader(status)
	_, _ = x.writer.Write(body) // Nobody is left to tell.
}

// sendWithReason puts words of our own into the status line, which is all that pepper shows of an error.
// It takes over the connection, since net/http has fixed words, and reports whether it could: HTTP/2 has none.
func (x *exchange) sendWithReason(status int, reason string, body []byte) bool {
	conn, _, err := http.NewResponseController(x.writer).Hijack()
	if err != nil {
		return false
	}
	defer conn.Close()
	if counter, ok := x.writer.(interface{ RecordStatus(int) }); ok {
		counter.RecordStatus(status)
	}
	response := http.Response{
		StatusCode: status, Status: reason, ProtoMajor: 1, ProtoMinor: 1, Close: true,
		Header: x.writer.Header(), ContentLength: int64(len(body)), Body: io.NopCloser(bytes.NewReader(body)),
	}
	if conn.SetWriteDeadline(time.Now().Add(bodyTimeout)) == nil {
		_ = response.Write(conn) // Nobody is left to tell.
	}
	return true
}

func (x *exchange) fail(err error) {
	status, body := statusOfKind[errkind.Of(err)], object{}
	if refusal, ok := errors.AsType[statusError](err); ok {
		status = refusal.status
	} else if errors.Is(err, lowstate.ErrMediaType) {
		status = http.StatusUnsupportedMediaType
	} else if errors.Is(err, lowstate.ErrTooLarge) {
		status = http.StatusRequestEntityTooLarge
	}
	if late, ok := errors.AsType[upstream.TimeoutError](err); ok {
		status, body["jid"], body["_links"] = http.StatusGatewayTimeout, late.JID, jobLinks(late.JID)
		body["return"] = "the call timed out, but its job goes on; fetch the result from " + jobPath(late.JID)
	} else {
		body["return"] = x.server.explain(err)
	}
	if incomplete, ok := errors.AsType[incompleteError](err); ok {
		// Unlike 503, this is no status after which a client or a proxy sends the call again by itself.
		status, body["jid"], body["_links"] = http.StatusFailedDependency, incomplete.jid, jobLinks(incomplete.jid)
		if incomplete.partial != nil {
			body["partial"] = incomplete.partial
		}
	}
	x.gaps.addTo(body)
	if partial, ok := errors.AsType[partialError](err); ok && len(partial.completed) > 0 {
		body["completed"] = partial.completed
	}
	switch body["status"] = status; status {
	case http.StatusUnauthorized:
		x.writer.Header().Set("WWW-Authenticate", "Session")
		// The status cannot say whether a new login would help, since Salt's clients know no 403.
		body["reason"] = "unauthenticated"
		if errkind.Of(err) == errkind.Forbidden {
			body["reason"] = "forbidden"
		}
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

type (
	object = map[string]lowstate.Value
	list   = []lowstate.Value
)

// format is the media type of a reply.
type format string

const (
	jsonFormat format = "application/json"
	yamlFormat format = "application/x-yaml"
)

func negotiate(headers []string) (format, error) {
	accept := strings.Join(headers, ",")
	forJSON, forYAML := jsonFormat.quality(accept), yamlFormat.quality(accept)
	switch {
	case forYAML > forJSON:
		return yamlFormat, nil
	case forJSON > 0 || strings.TrimSpace(accept) == "":
		return jsonFormat, nil
	default:
		return "", statusErrorf(http.StatusNotAcceptable, "set Accept to %s or %s", jsonFormat, yamlFormat)
	}
}

// quality returns the q-value of the most specific range that covers f.
func (f format) quality(accept string) (quality float64) {
	ranges, best := []string{"*/*", "application/*", string(f)}, -1
	for item := range strings.SplitSeq(accept, ",") {
		name, parameters, _ := mime.ParseMediaType(item)
		if rank := slices.Index(ranges, name); rank > best {
			best, quality = rank, 1
			if q, err := strconv.ParseFloat(parameters["q"], 64); err == nil {
				quality = q
			}
		}
	}
	return quality
}

func (f format) encode(value lowstate.Value) ([]byte, error) {
	var out bytes.Buffer
	var err error
	if f == jsonFormat {
		encoder := json.NewEncoder(&out)
		encoder.SetEscapeHTML(false)
		err = encoder.Encode(value)
	} else {
		encoder := yaml.NewEncoder(&out)
		encoder.SetIndent(2)
		encoder.CompactSeqIndent()
		err = errors.Join(encoder.Encode(withYAMLTypes(value)), encoder.Close())
	}
	return out.Bytes(), err
}

// yamlText is a string that every reader takes for one. The encoder quotes only what Go would
// misread, while Python also reads long hexadecimal numbers, more forms of dates, = and <<.
type yamlText string

func (t yamlText) MarshalYAML() (any, error) {
	text := string(t)
	if strings.IndexAny(text, "0123456789+-.=<") == 0 && !strings.Contains(text, "\n") && utf8.ValidString(text) {
		return &yaml.Node{Kind: yaml.ScalarNode, Style: yaml.DoubleQuotedStyle, Value: text}, nil
	}
	return text, nil
}

// withYAMLTypes keeps text as text, and keeps the encoder from quoting or rounding numbers.
func withYAMLTypes(value lowstate.Value) lowstate.Value {
	switch value := value.(type) {
	case string:
		return yamlText(value)
	case json.Number:
		return &yaml.Node{Kind: yaml.ScalarNode, Value: value.String()}
	case object:
		fields := make(map[yamlText]lowstate.Value, len(value))
		for name, field := range value {
			fields[yamlText(name)] = withYAMLTypes(field)
		}
		return fields
	default:
		return lowstate.WithMembers(value, withYAMLTypes)
	}
}
