package upstream_test

import (
	"context"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/upstream"
)

const (
	password = "service-password"
	someJID  = "20260102030405000006"
	patience = 30 * time.Second
)

type object = map[string]lowstate.Value

// salt is a stand-in for a stock salt-api.
type salt struct {
	*httptest.Server
	// answer serves every request but logins, streams and pings.
	answer               func(w http.ResponseWriter, r *http.Request, call object)
	logins, calls, buses atomic.Int32
	token                atomic.Pointer[string]
	lifetime             atomic.Int32
	masterDead, syndics  atomic.Bool
	listeners            sync.Map
}

func startSalt(t *testing.T, answer func(w http.ResponseWriter, r *http.Request, call object)) *salt {
	s := &salt{answer: answer}
	s.lifetime.Store(3600)
	s.restart()
	s.Server = httptest.NewTLSServer(s)
	t.Cleanup(s.Close)
	return s
}

func replying(body string) func(http.ResponseWriter, *http.Request, object) {
	return func(w http.ResponseWriter, _ *http.Request, _ object) { fmt.Fprint(w, body) }
}

// restart forgets the session and ends the streams.
func (s *salt) restart() {
	s.token.Store(new("no session"))
	s.write("")
}

func (s *salt) fire(tag, data string) {
	s.write(fmt.Sprintf("tag: %s\ndata: {\"tag\": %q, \"data\": %s}\n\n", tag, tag, data))
}

func (s *salt) write(frame string) {
	for listener := range s.listeners.Range {
		listener.(chan string) <- frame
	}
}

func (s *salt) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	var credentials map[string]string
	var calls []object
	switch {
	case r.URL.Path == "/login":
		token := fmt.Sprintf("%040x", s.logins.Add(1))
		if json.Unmarshal(body, &credentials) != nil || credentials["password"] != password {
			http.Error(w, string(body), http.StatusUnauthorized)
			return
		}
		s.token.Store(&token)
		fmt.Fprintf(w, `{"return": [{"token": %q, "start": 0.0, "expire": %d}]}`, token, s.lifetime.Load())
	case r.Header.Get("X-Auth-Token") != *s.token.Load():
		w.WriteHeader(http.StatusUnauthorized)
	case r.URL.Path == "/events":
		s.stream(w, r)
	case string(body) == "[]":
		fmt.Fprint(w, `{"return": []}`)
	case s.masterDead.Load():
		w.WriteHeader(http.StatusInternalServerError)
	case strings.Contains(string(body), `"tgt":[]`) && s.syndics.Load():
		fmt.Fprintf(w, `{"return": [{"jid": %q, "minions": []}]}`, someJID)
	case strings.Contains(string(body), `"tgt":[]`):
		fmt.Fprint(w, `{"return": [{}]}`)
	default:
		s.calls.Add(1)
		if json.Unmarshal(body, &calls) != nil {
			calls = []object{{"body": string(body)}}
		}
		s.answer(w, r, calls[0])
	}
}

func (s *salt) stream(w http.ResponseWriter, r *http.Request) {
	frames := make(chan string, 100)
	s.listeners.Store(frames, true)
	defer s.listeners.Delete(frames)
	s.buses.Add(1)
	for frame := "retry: 400\n"; frame != ""; {
		fmt.Fprint(w, frame)
		w.(http.Flusher).Flush()
		select {
		case frame = <-frames:
		case <-r.Context().Done():
			return
		}
	}
}

func (s *salt) awaitBuses(t *testing.T, count int32) {
	require.Eventually(t, func() bool { return s.buses.Load() >= count }, patience, time.Millisecond)
}

func configure(t *testing.T, servers ...*salt) (config upstream.Config, dir string) {
	dir = t.TempDir()
	ca := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: servers[0].Certificate().Raw})
	require.NoError(t, os.WriteFile(filepath.Join(dir, "ca.pem"), ca, 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "password"), []byte("\ufeff"+password+"\r\n"), 0o600))
	config = upstream.Config{CAFile: "ca.pem", Eauth: "file", Username: "service", PasswordFile: "password"}
	for _, s := range servers {
		config.URLs = append(config.URLs, s.URL+"/")
	}
	return config, dir
}

func open(t *testing.T, config upstream.Config, dir string) *upstream.Client {
	c, err := upstream.New(config, dir, slog.New(slog.DiscardHandler))
	require.NoError(t, err)
	return c
}

func connect(t *testing.T, servers ...*salt) *upstream.Client {
	config, dir := configure(t, servers...)
	return open(t, config, dir)
}

// watch runs Events until the test ends, and returns a function that waits for what describe made of the next.
func watch(t *testing.T, c *upstream.Client, describe func(tag string, data object) string) (next func() string) {
	ctx, cancel := context.WithCancel(t.Context())
	seen := make(chan string, 100)
	var running sync.WaitGroup
	running.Go(func() { c.Events(ctx, func(tag string, data object) { seen <- describe(tag, data) }) })
	t.Cleanup(func() { cancel(); running.Wait() })
	return func() string {
		select {
		case text := <-seen:
			return text
		case <-time.After(patience):
			return "no event"
		}
	}
}

func call(client lowstate.Client, function string, args ...lowstate.Value) lowstate.Call {
	return lowstate.Call{Client: client, Target: "*", TargetType: "glob", Functions: []lowstate.Function{{Name: function, Args: args}}}
}

func ping() lowstate.Call { return call(lowstate.Local, "test.ping") }

func ignore(string) error { return nil }
