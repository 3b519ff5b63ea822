package saltapi_test

import (
	"context"
	"encoding/json"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/crypto/bcrypt"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/api/saltapi"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

const (
	password = "a password for tests"
	rules    = `
cors_origins: [https://portal.example]
external_auth:
  file:
    ^filename: users
    alice: ['test\..*', '@key', '@jobs']
    bob:
      - test.ping
      - '@wheel': [key.gen, key.accept: {kwargs: {match: 'web.*'}}]
`
	listAll = `{"client": "wheel", "fun": "key.list_all"}`
)

// api is a running salt-api. Its user carol has a password but no rules.
type api struct {
	*saltapi.Server
	t                      *testing.T
	authority              *authority.Authority
	dir, authFile, address string
	client                 *http.Client
	stop                   func()
}

func write(t *testing.T, path, text string) string {
	t.Helper()
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func startAPI(t *testing.T, config string, prepare ...func(*fleettest.Authority)) *api {
	t.Helper()
	made, dir := fleettest.StartAuthority(t), t.TempDir()
	for _, step := range prepare {
		step(made)
	}
	made.Stop()
	hash, err := bcrypt.GenerateFromPassword([]byte(password), bcrypt.MinCost)
	require.NoError(t, err)
	write(t, filepath.Join(dir, "users"), strings.ReplaceAll("alice:H\nbob:H\ncarol:H\n", "H", string(hash)))
	a := &api{t: t, dir: made.Dir, authFile: write(t, filepath.Join(dir, "auth.yaml"), config), client: made.HTTP()}
	a.client.Timeout = 2 * time.Minute
	a.start()
	return a
}

func (a *api) start() {
	ctx, cancel := context.WithCancel(context.WithoutCancel(a.t.Context()))
	var err error
	a.authority, err = authority.Open(ctx, authority.Options{Dir: a.dir})
	require.NoError(a.t, err)
	a.Server, err = saltapi.New(a.authority, a.authFile)
	require.NoError(a.t, err)
	port, err := new(net.ListenConfig).Listen(ctx, "tcp", "127.0.0.1:0")
	require.NoError(a.t, err)
	a.address = port.Addr().String()
	ended := make(chan error, 1)
	go func() { ended <- a.Serve(ctx, port) }()
	a.stop = sync.OnceFunc(func() {
		cancel()
		require.NoError(a.t, <-ended)
		require.NoError(a.t, a.authority.Close())
	})
	a.t.Cleanup(a.stop)
}

// open sends a request such as "POST /", with pairs of a header's name and value.
func (a *api) open(line, token, body string, headers ...string) (reply, io.Reader) {
	a.t.Helper()
	method, path, _ := strings.Cut(line, " ")
	request, err := http.NewRequestWithContext(a.t.Context(), method, "https://"+a.address+path, strings.NewReader(body))
	require.NoError(a.t, err)
	for pair := range slices.Chunk(append([]string{"Content-Type", "application/json", "X-Auth-Token", token}, headers...), 2) {
		request.Header.Set(pair[0], pair[1])
	}
	response, err := a.client.Do(request)
	require.NoError(a.t, err)
	a.t.Cleanup(func() { _ = response.Body.Close() })
	return reply{status: response.StatusCode, header: response.Header}, response.Body
}

type reply struct {
	status int
	header http.Header
	body   string
}

func (a *api) send(line, token, body string, headers ...string) reply {
	a.t.Helper()
	r, stream := a.open(line, token, body, headers...)
	text, err := io.ReadAll(stream)
	require.NoError(a.t, err)
	r.body = string(text)
	return r
}

func credentials(name string) string {
	return `"eauth": "file", "username": "` + name + `", "password": "` + password + `"`
}

func (a *api) login(name string) string {
	a.t.Helper()
	r := a.send("POST /login", "", "{"+credentials(name)+"}")
	require.Equal(a.t, http.StatusOK, r.status, r.body)
	return r.header.Get("X-Auth-Token")
}

// wheel returns the value of a call that is written as YAML fields, in JSON.
func (a *api) wheel(token, fields string) (value string, success bool) {
	a.t.Helper()
	r := a.send("POST /", token, "{client: wheel, "+fields+"}", "Content-Type", "text/yaml")
	require.Equal(a.t, http.StatusOK, r.status, r.body)
	var body struct {
		Return []struct {
			Data struct {
				Return  json.RawMessage
				Success bool
			}
		}
	}
	require.NoError(a.t, json.Unmarshal([]byte(r.body), &body))
	return string(body.Return[0].Data.Return), body.Return[0].Data.Success
}

func (a *api) keys(token string) string {
	a.t.Helper()
	value, _ := a.wheel(token, "fun: key.name_match, match: '*'")
	return value
}

func (a *api) offer(ids ...string) {
	a.t.Helper()
	for n, id := range ids {
		_, err := a.authority.EnrolMinion(a.t.Context(), commit.Anyone("192.0.2.1"), &pb.EnrolMinionRequest{Id: id, PublicKey: fleettest.SaltKey(a.t, n)})
		require.NoError(a.t, err)
	}
}

// stored stops the server and returns the bytes of its store.
func (a *api) stored() string {
	a.t.Helper()
	a.stop()
	var all strings.Builder
	paths, err := filepath.Glob(filepath.Join(a.dir, "*.db"))
	require.NoError(a.t, err)
	for _, path := range paths {
		data, err := os.ReadFile(path)
		require.NoError(a.t, err)
		all.Write(data)
	}
	require.Contains(a.t, all.String(), "alice", "this is not the store")
	return all.String()
}
