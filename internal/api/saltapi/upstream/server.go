package upstream

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptrace"
	"regexp"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

const maxReplySize = 64 << 20

// server is one stock salt-api.
type server struct {
	url string
	// transport is used without an http.Client, so no redirect is ever followed.
	transport *http.Transport
	account   account
	session   atomic.Pointer[session]
	failedAt  atomic.Pointer[time.Time]
	// hasSyndics is Salt's order_masters, as the latest ping of the master showed it.
	hasSyndics atomic.Bool
	// awaited counts the calls that wait for a job, and lost tells them that the probes find the master gone.
	awaited atomic.Int32
	lost    flow.Signal
	// failedProbes counts those since the master last answered.
	failedProbes atomic.Int32
	// finding is nil if the latest probe passed.
	finding atomic.Pointer[pb.HealthFinding]

	// loggingIn is a lock that a caller can stop waiting for. It guards refusedAt.
	loggingIn *semaphore.Weighted
	refusedAt time.Time
}

type request struct {
	method, path string
	header       http.Header
	body         []byte
	// once means that even a 401 may come after the work has begun.
	once bool
}

// statusError is an answer other than 200. Its body is never read: Salt's error
// pages may quote the request, credentials included.
type statusError struct {
	url    string
	status int
}

var statusHints = map[int]string{
	http.StatusBadRequest:          "check the call, and netapi_enable_clients on that master",
	http.StatusUnauthorized:        "check the service account's password, and its external_auth rules on that master",
	http.StatusInternalServerError: "check the function's name and arguments, and that master's log",
	http.StatusServiceUnavailable:  "check that its salt-master is running",
}

func (e statusError) Error() string {
	text := fmt.Sprintf("the salt-api at %s answered %d %s", e.url, e.status, http.StatusText(e.status))
	if hint, ok := statusHints[e.status]; ok {
		return text + "; " + hint
	}
	return text
}

func hasStatus(err error, status int) bool {
	answer, ok := errors.AsType[statusError](err)
	return ok && answer.status == status
}

func (s *server) avoided() bool {
	at := s.failedAt.Load()
	return at != nil && time.Since(*at) < avoidFor
}

// exchange sends one request once, and returns the body of a 200.
func (s *server) exchange(ctx context.Context, r request, token string) (io.ReadCloser, error) {
	var connected atomic.Bool
	traced := httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) { connected.Store(true) }})
	out, err := http.NewRequestWithContext(traced, r.method, s.url+r.path, bytes.NewReader(r.body))
	if err != nil {
		return nil, err
	}
	out.Header.Set("Content-Type", "application/json")
	maps.Copy(out.Header, r.header)
	out.Header.Set("Accept", "application/json, */*;q=0.1")
	if token != "" {
		out.Header.Set("X-Auth-Token", token)
	}
	response, err := s.transport.RoundTrip(out)
	if err != nil {
		if ctx.Err() == nil {
			s.failedAt.Store(new(time.Now()))
		}
		err = errkind.Unavailable.Errorf("the salt-api at %s: %w", s.url, err)
		if !connected.Load() {
			return nil, notSentError{err}
		}
		return nil, err
	}
	if response.StatusCode == http.StatusOK {
		return response.Body, nil
	}
	_ = response.Body.Close()
	kind := errkind.Unavailable
	switch response.StatusCode {
	case http.StatusBadRequest:
		kind = errkind.Invalid
	case http.StatusBadGateway, http.StatusServiceUnavailable:
		s.failedAt.Store(new(time.Now()))
	}
	return nil, kind.Wrap(statusError{s.url, response.StatusCode})
}

// open sends a request as the service account. A restart of salt-api ends its
// sessions, so a 401 for a cached session token leads to one more try after a new login.
func (s *server) open(ctx context.Context, r request) (body io.ReadCloser, token string, err error) {
	for again := !r.once; ; again = false {
		current, fresh, err := s.currentSession(ctx)
		if err != nil {
			return nil, "", notSentError{err}
		}
		body, err := s.exchange(ctx, r, current.token)
		if !hasStatus(err, http.StatusUnauthorized) {
			return body, current.token, err
		}
		s.session.CompareAndSwap(current, nil)
		if fresh || !again {
			return nil, "", err
		}
	}
}

// fetch is open for a reply that is one JSON object.
func (s *server) fetch(ctx context.Context, r request, limit time.Duration) (map[string]lowstate.Value, error) {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	body, token, err := s.open(ctx, r)
	if err != nil {
		return nil, err
	}
	return s.readReply(body, token)
}

func (s *server) readReply(body io.ReadCloser, token string) (map[string]lowstate.Value, error) {
	defer body.Close()
	text, err := io.ReadAll(io.LimitReader(body, maxReplySize+1))
	if err != nil {
		return nil, errkind.Unavailable.Errorf("the salt-api at %s broke off its reply: %w", s.url, err)
	}
	if len(text) > maxReplySize {
		return nil, errkind.Unavailable.Errorf("the reply of the salt-api at %s is over %d MiB; ask for less at a time", s.url, maxReplySize>>20)
	}
	reply, ok := decode(text, token)
	if !ok {
		return nil, s.oddReply()
	}
	return reply, nil
}

var errOddReply = errors.New("is not salt-api's")

func (s *server) oddReply() error {
	return errkind.Unavailable.Errorf("the reply from %s %w; check that rest_cherrypy serves that URL", s.url, errOddReply)
}

var stringOrNonNumber = regexp.MustCompile(`"(?:[^"\\]|\\.)*"|-?Infinity|NaN`)

// decode reads an object with its numbers exact. It blanks our session token, which
// Salt puts into hook events, from where reactors copy it into jobs.
func decode(text []byte, token string) (object map[string]lowstate.Value, ok bool) {
	if token != "" {
		text = bytes.ReplaceAll(text, []byte(token), []byte("REDACTED"))
	}
	if !json.Valid(text) {
		// Python writes floats that JSON has no words for.
		text = stringOrNonNumber.ReplaceAllFunc(text, func(word []byte) []byte {
			if word[0] == '"' {
				return word
			}
			return []byte("null")
		})
	}
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.UseNumber()
	err := decoder.Decode(&object)
	return object, err == nil && object != nil
}

// firstOf returns the object at the head of one of a reply's lists, or nil.
func firstOf(reply map[string]lowstate.Value, list string) map[string]lowstate.Value {
	items, _ := reply[list].([]lowstate.Value)
	if len(items) == 0 {
		return nil
	}
	object, _ := items[0].(map[string]lowstate.Value)
	return object
}

const (
	loginTimeout = 30 * time.Second
	// refusalPause keeps a wrong password from being tried once for every call.
	refusalPause = 5 * time.Second
)

type account struct{ eauth, name, passwordFile string }

// password reads the file each time, so that it can be changed without a restart.
func (a account) password() (string, error) {
	password, err := textfile.ReadSecret(a.passwordFile)
	if err != nil {
		cause, _ := errkind.CauseAndFix(err)
		return "", errkind.WithFix("put the password alone, on one line, into the file that password_file names", "password_file: %s", cause)
	}
	return password, nil
}

type session struct {
	token string
	// password is the one that it was opened with.
	password string
	renewAt  time.Time
}

// currentSession returns the cached session, or logs in and says so.
func (s *server) currentSession(ctx context.Context) (current *session, fresh bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, loginTimeout)
	defer cancel()
	if err := s.loggingIn.Acquire(ctx, 1); err != nil {
		return nil, false, fmt.Errorf("waiting to log in at %s: %w", s.url, err)
	}
	defer s.loggingIn.Release(1)
	if cached := s.session.Load(); cached != nil && time.Now().Before(cached.renewAt) {
		return cached, false, nil
	}
	if time.Since(s.refusedAt) < refusalPause {
		return nil, false, errkind.Unavailable.Wrap(statusError{s.url, http.StatusUnauthorized})
	}
	if current, err = s.login(ctx); err != nil {
		s.failedAt.Store(new(time.Now()))
		if hasStatus(err, http.StatusUnauthorized) {
			s.refusedAt = time.Now()
		}
		return nil, false, errkind.Unavailable.Wrap(err)
	}
	s.session.Store(current)
	return current, true, nil
}

func (s *server) login(ctx context.Context) (*session, error) {
	password, err := s.account.password()
	if err != nil {
		return nil, err
	}
	body, err := textfile.TrySecret(password, func(password string) (io.ReadCloser, error) {
		credentials, err := json.Marshal(map[string]string{"eauth": s.account.eauth, "username": s.account.name, "password": password})
		if err != nil {
			return nil, err
		}
		return s.exchange(ctx, request{method: http.MethodPost, path: "/login", body: credentials}, "")
	})
	if err != nil {
		return nil, err
	}
	reply, err := s.readReply(body, "")
	if err != nil {
		return nil, err
	}
	granted := firstOf(reply, "return")
	token, _ := granted["token"].(string)
	if token == "" {
		return nil, s.oddReply()
	}
	// Both times are the master's, so its clock need not agree with ours.
	life := seconds(number(granted["expire"]) - number(granted["start"]))
	return &session{token, password, time.Now().Add(life / 2)}, nil
}

func number(value lowstate.Value) float64 {
	text, _ := value.(json.Number)
	parsed, _ := text.Float64()
	return parsed
}
