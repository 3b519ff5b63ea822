package saltapi

import (
	"bufio"
	"context"
	"encoding/json"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/acl"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/offline"
)

const (
	patience = time.Minute
	rules    = `
file:
  bus: [{'@runner': [state.event]}]
  jobs: [{'@runner': [jobs.list_jobs, jobs.list_job]}]
  keys: [{'@wheel': [key.list_all]}]
  ci: [test.ping, {'@runner': [jobs.lookup_jid]}]
`
)

type bench struct {
	*hub
	authority *authority.Authority
	policy    *acl.Policy
	url       string
	loggedOut atomic.Bool
	stop      func()
}

func loginOf(name string) *pb.Login { return &pb.Login{Eauth: "file", Name: name} }

func openAuthority(t *testing.T, logger *slog.Logger) *authority.Authority {
	dir := filepath.Join(t.TempDir(), "authority")
	_, err := offline.Init(t.Context(), offline.InitOptions{Dir: dir, KeyType: ca.ECP256})
	require.NoError(t, err)
	a, err := authority.Open(t.Context(), authority.Options{Dir: dir, Logger: logger})
	require.NoError(t, err)
	return a
}

// start serves a hub at /events and /ws to the user that the query names.
func start(t *testing.T, heartbeat time.Duration) *bench {
	b := &bench{authority: openAuthority(t, nil)}
	var document yaml.Node
	require.NoError(t, yaml.Unmarshal([]byte(rules), &document))
	var err error
	b.policy, err = acl.Load(document.Content[0], true)
	require.NoError(t, err)

	b.hub, err = newHub(b.authority, heartbeat)
	require.NoError(t, err)
	ctx, stop := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { b.run(ctx) })
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var err error
		if r.URL.Path == "/ws" {
			err = b.serveWS(w, r, b.viewer(r.URL.RawQuery), []string{"https://gui.test"})
		} else {
			err = b.serveSSE(w, r, b.viewer(r.URL.RawQuery))
		}
		if err != nil {
			(&exchange{server: &Server{authority: b.authority}, writer: w}).fail(err)
		}
	}))
	b.url, b.stop = server.URL, stop
	t.Cleanup(func() {
		running.Wait()
		server.Close()
		assert.NoError(t, b.authority.Close())
	})
	return b
}

func (b *bench) viewer(name string) viewer {
	return func(context.Context) (user, error) {
		if b.loggedOut.Load() {
			return user{}, errkind.Unauthenticated.Errorf("log in again")
		}
		return user{loginOf(name), b.policy.For(loginOf(name))}, nil
	}
}

type reader struct {
	*bufio.Reader
	status int
}

func (b *bench) request(t *testing.T, name string) reader {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, b.url+"/events?"+name, nil)
	require.NoError(t, err)
	response, err := http.DefaultClient.Do(request)
	require.NoError(t, err)
	t.Cleanup(func() { _ = response.Body.Close() })
	return reader{bufio.NewReader(response.Body), response.StatusCode}
}

func (b *bench) listen(t *testing.T, name string) reader {
	r := b.request(t, name)
	require.Equal(t, "retry: 400\n", r.line(t))
	return r
}

func (r reader) line(t *testing.T) string {
	t.Helper()
	line, err := r.ReadString('\n')
	require.NoError(t, err)
	return line
}

// next reads one frame, and returns its data without the stamp.
func (r reader) next(t *testing.T) (tag string, data object) {
	t.Helper()
	tagLine := r.line(t)
	var event struct {
		Tag  string
		Data object
	}
	require.NoError(t, json.Unmarshal([]byte(strings.TrimPrefix(r.line(t), "data: ")), &event))
	require.Equal(t, "tag: "+event.Tag+"\n\n", tagLine+r.line(t))
	require.Regexp(t, `^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}$`, event.Data["_stamp"])
	delete(event.Data, "_stamp")
	return event.Tag, event.Data
}

const (
	ownJob     = "salt/job/20260102030405000001/ret/web1"
	foreignJob = "salt/job/20260102030405000002/ret/web1"
)

func TestEventsReachOnlyThoseEntitled(t *testing.T) {
	b := start(t, time.Hour)
	require.NoError(t, b.authority.Sessions().RecordJob(t.Context(), "20260102030405000001", loginOf("ci")))
	const hook, listing, config, beacon = "salt/netapi/hook/a", "salt/wheel/20260102030405000003/ret", "salt/wheel/20260102030405000004/ret", "salt/beacon/web1"
	want := map[string][]string{
		"bus":    {ownJob, foreignJob, listing, config, "salt/auth", beacon, "salt/key", hook},
		"jobs":   {ownJob, foreignJob, hook},
		"keys":   {listing, "salt/key"},
		"ci":     {ownJob},
		"nobody": nil,
	}
	readers := map[string]reader{}
	for name := range want {
		readers[name] = b.listen(t, name)
	}
	for _, tag := range []string{"salt/job/error", "salt/key", "fleetpki/cert", ownJob, foreignJob} {
		b.relay(tag, object{"user": "service"})
	}
	b.relay(listing, object{"fun": "wheel.key.list_all"})
	b.relay(config, object{"fun": "wheel.config.values"})
	b.relay("salt/auth", nil)
	b.relay(beacon, nil)
	b.publish(event{Tag: "salt/key"})
	b.publish(event{Tag: hook, Owner: &pb.Login{Eauth: "ldap", Name: "ci"}})
	for name, r := range readers {
		b.publish(event{Tag: "end/" + name, Owner: loginOf(name)})
		var got []string
		for tag, data := r.next(t); tag[:4] != "end/"; tag, data = r.next(t) {
			got = append(got, tag)
			if owner, ok := map[string]string{ownJob: "ci", foreignJob: "service"}[tag]; ok {
				require.Equal(t, owner, data["user"])
			}
		}
		require.Equal(t, want[name], got, name)
	}
}

func TestSecretsAreStripped(t *testing.T) {
	b := start(t, time.Hour)
	r := b.listen(t, "bus")
	for _, tt := range []struct{ name, data, want string }{
		{"generated key", `{"return": {"priv": "x", "pub": "y"}}`, `{"return": {"pub": "y"}}`},
		{"key in any text", `{"arg": ["a -----BEGIN RSA PRIVATE KEY-----\nx\n-----END RSA PRIVATE KEY----- b"]}`, `{"arg": ["a REDACTED b"]}`},
		{"new token", `{"fun": "runner.auth.mk_token", "fun_args": ["x"], "return": {"token": "x"}}`, `{"fun": "runner.auth.mk_token", "return": {}}`},
		{"keywords", `{"arg": ["db_password=x", "name=y", {"Password": "x"}]}`, `{"arg": ["db_password=REDACTED", "name=y", {}]}`},
		{"hook's headers", `{"body": "b", "post": "b", "headers": {"X-Auth-Token": "x", "Cookie": "x", "Host": "y"}}`, `{"body": "b", "post": "b", "headers": {"Host": "y"}}`},
		{"hook's body", `{"body": "token=x&a=y", "post": {"token": "x", "a": "y"}}`, `{"body": "REDACTED", "post": {"a": "y"}}`},
	} {
		var data, want object
		require.NoError(t, json.Unmarshal([]byte(tt.data), &data))
		require.NoError(t, json.Unmarshal([]byte(tt.want), &want))
		b.relay("any", data)
		_, got := r.next(t)
		require.Equal(t, want, got, tt.name)
		kept, err := json.Marshal(data)
		require.NoError(t, err)
		require.JSONEq(t, tt.data, string(kept), "the caller still needs its own copy")
	}
}

func TestHubOutlastsAStoreThatCannotBeRead(t *testing.T) {
	log, logWriter := io.Pipe()
	a := openAuthority(t, slog.New(slog.NewTextHandler(logWriter, &slog.HandlerOptions{Level: slog.LevelError})))
	hub, err := newHub(a, heartbeat)
	require.NoError(t, err)
	require.NoError(t, a.Close())

	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	go func() {
		hub.run(ctx)
		_ = logWriter.Close()
	}()
	lines := bufio.NewScanner(log)
	require.True(t, lines.Scan(), "the hub gave up: %v", lines.Err())
	require.Contains(t, lines.Text(), "wait until the store can be read")
	stop()
	require.False(t, lines.Scan())
	require.NoError(t, lines.Err())
}
