package events_test

import (
	"bufio"
	"context"
	"encoding/json"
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
	"github.com/fleetpki/fleetpki/internal/api/saltapi/events"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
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

type object = map[string]lowstate.Value

type bench struct {
	*events.Hub
	authority *authority.Authority
	policy    *acl.Policy
	url       string
	loggedOut atomic.Bool
	stop      func()
}

func user(name string) *pb.Login { return &pb.Login{Eauth: "file", Name: name} }

// start serves a hub at /events and /ws to the user that the query names.
func start(t *testing.T, heartbeat time.Duration) *bench {
	dir := filepath.Join(t.TempDir(), "authority")
	_, err := authority.Init(t.Context(), authority.InitOptions{Dir: dir, KeyType: ca.ECP256})
	require.NoError(t, err)
	b := &bench{}
	b.authority, err = authority.Open(t.Context(), authority.Options{Dir: dir})
	require.NoError(t, err)
	var document yaml.Node
	require.NoError(t, yaml.Unmarshal([]byte(rules), &document))
	b.policy, err = acl.Load(document.Content[0], true)
	require.NoError(t, err)

	b.Hub = events.NewHub(b.authority, nil)
	b.SetHeartbeat(heartbeat)
	ctx, stop := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { assert.NoError(t, b.Run(ctx)) })
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/ws" {
			b.ServeWS(w, r, b.viewer(r.URL.RawQuery), []string{"https://gui.test"})
		} else {
			b.ServeSSE(w, r, b.viewer(r.URL.RawQuery))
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

func (b *bench) viewer(name string) events.Viewer {
	return func(context.Context) (*pb.Login, acl.Rights, error) {
		if b.loggedOut.Load() {
			return nil, acl.Rights{}, errkind.Unauthenticated.Errorf("log in again")
		}
		return user(name), b.policy.For(user(name)), nil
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
