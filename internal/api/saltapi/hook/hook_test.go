package hook_test

import (
	"bufio"
	"context"
	"encoding/pem"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/acl"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/events"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/hook"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/upstream"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

const (
	secret = "a secret of the hook"
	body   = `{"ref": "main"}`
	// signature is from `openssl dgst -sha256 -hmac`.
	signature = "sha256=deca2e089fc6c0de61ee8f40ed3a46692e8eb59e698a9b88c66d419edb803fbb"
)

var alice = &pb.Login{Eauth: "ldap", Name: "alice", Groups: []string{"ops"}}

func setUp(t *testing.T) (hooks *hook.Hooks, hub *events.Hub, dir string) {
	dir = t.TempDir()
	_, err := authority.Init(t.Context(), authority.InitOptions{Dir: filepath.Join(dir, "ca"), KeyType: ca.ECP256})
	require.NoError(t, err)
	a, err := authority.Open(t.Context(), authority.Options{Dir: filepath.Join(dir, "ca")})
	require.NoError(t, err)
	t.Cleanup(func() { _ = a.Close() })
	require.NoError(t, os.WriteFile(filepath.Join(dir, "secret"), []byte("\ufeff"+secret+"\r\n"), 0o600))
	hooks, err = hook.New(hook.Config{
		"git": {SecretFile: "secret"}, "signed": {SecretFile: "secret", Users: []string{}},
		"deploy": {Users: []string{"ops%", "file:ci"}}, "deploy/test": {Users: []string{"bob"}}, "ci": {Users: []string{"alice"}},
	}, dir)
	require.NoError(t, err)
	return hooks, events.NewHub(a, nil), dir
}

func as(user *pb.Login) func() (*pb.Login, error) {
	return func() (*pb.Login, error) {
		if user == nil {
			return nil, errkind.Unauthenticated.Errorf("log in")
		}
		return user, nil
	}
}

func decoded(post any) func() (any, error) { return func() (any, error) { return post, nil } }

func TestWhoMayFireAHook(t *testing.T) {
	hooks, hub, _ := setUp(t)
	github, gitlab := http.Header{"X-Hub-Signature-256": {signature}}, http.Header{"X-Gitlab-Token": {secret}}
	bob := &pb.Login{Eauth: "file", Name: "bob"}
	for _, tt := range []struct {
		name, path, body string
		header           http.Header
		user             *pb.Login
		refusal          string
	}{
		{"a token, with no entry", "", body, nil, bob, "not among"},
		{"a token, on a path with no entry", "other/1", body, nil, alice, "not among"},
		{"a token, on a path with only a secret", "git", body, nil, alice, "not among"},
		{"nothing", "git", body, nil, nil, "log in"},
		{"GitHub", "git", body, github, nil, ""},
		{"GitLab", "/signed/", body, gitlab, nil, ""},
		{"body changed", "git", body + " ", github, bob, "signature"},
		{"wrong secret", "git", body, http.Header{"X-Gitlab-Token": {secret[1:]}}, nil, "signature"},
		{"another path's secret", "deploy", body, github, nil, "log in"},
		{"below the secret's path", "git/more", body, gitlab, nil, "log in"},
		{"token where only signatures count", "signed", body, nil, alice, "not among"},
		{"listed group", "deploy/web", body, nil, alice, ""},
		{"listed user", "deploy", body, nil, &pb.Login{Eauth: "file", Name: "ci"}, ""},
		{"namesake in another backend", "deploy", body, nil, &pb.Login{Eauth: "ldap", Name: "ci"}, "not among"},
		{"user named like the group", "deploy", body, nil, &pb.Login{Name: "ops%"}, "not among"},
		{"unlisted, below the path", "deploy/web", body, nil, bob, "not among"},
		{"a nearer list", "deploy/test/1", body, nil, bob, ""},
		{"path that climbs", "x/../deploy", body, nil, bob, "not a hook's path"},
	} {
		t.Run(tt.name, func(t *testing.T) {
			r := httptest.NewRequest(http.MethodPost, "/", nil)
			r.Header = tt.header
			err := hooks.Receive(r, tt.path, []byte(tt.body), decoded(nil), as(tt.user), hub, nil)
			if tt.refusal == "" {
				require.NoError(t, err)
			} else {
				require.ErrorContains(t, err, tt.refusal)
			}
		})
	}
}

func TestBadConfiguration(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "short"), []byte("short\n"), 0o600))
	listed := hook.Path{Users: []string{"bob"}}
	for want, config := range map[string]hook.Config{
		"at least 16": {"a": {SecretFile: "short"}}, "secret_file:": {"a": {SecretFile: "absent"}}, "or both": {"a": {}},
		"same path": {"a": listed, "/a": listed}, "after /hook/": {"/hook/a": listed}, "not a hook's path": {"a/*": listed},
	} {
		_, err := hook.New(config, dir)
		require.ErrorContains(t, err, want)
	}
}

func TestHookIsPassedOnWithoutCredentials(t *testing.T) {
	hooks, hub, dir := setUp(t)
	forwarded := make(chan string, 1)
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/login":
			fmt.Fprint(w, `{"return": [{"token": "0123456789abcdef"}]}`)
		case "/events":
			hub.ServeSSE(w, r, func(context.Context) (*pb.Login, acl.Rights, error) { return alice, acl.Rights{}, nil })
		case "/hook/ci/7":
			text, _ := io.ReadAll(r.Body)
			forwarded <- fmt.Sprint(r.Header, string(text))
			fmt.Fprint(w, `{"success": true}`)
		default:
			fmt.Fprint(w, `{"success": false}`)
		}
	}))
	defer server.Close()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "tls"), pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}), 0o600))
	up, err := upstream.New(upstream.Config{URLs: []string{server.URL}, CAFile: "tls", Eauth: "file", Username: "service", PasswordFile: "secret"}, dir, nil)
	require.NoError(t, err)
	client := server.Client()
	client.Timeout = time.Minute
	stream, err := client.Get(server.URL + "/events")
	require.NoError(t, err)
	defer stream.Body.Close()

	r := httptest.NewRequest(http.MethodPost, "/", nil)
	r.Header.Set("X-Build-Id", "seven")
	for _, name := range []string{"X-Auth-Token", "Cookie", "Authorization", "X-Gitlab-Token", "X-Hub-Signature", "X-Hub-Signature-256"} {
		r.Header.Set(name, "confidential")
	}
	require.ErrorContains(t, hooks.Receive(r, "ci/lost", nil, decoded(nil), as(alice), hub, up), "could not put the hook on its bus")
	require.NoError(t, hooks.Receive(r, "ci/7", []byte("the text"), decoded("the text"), as(alice), hub, up))
	lines := bufio.NewScanner(stream.Body)
	require.True(t, lines.Scan())
	require.Equal(t, "retry: 400", lines.Text())
	require.True(t, lines.Scan())
	require.Equal(t, "tag: salt/netapi/hook/ci/7", lines.Text())
	require.True(t, lines.Scan())
	for _, passed := range []string{lines.Text(), <-forwarded} {
		require.Contains(t, passed, "seven")
		require.Contains(t, passed, "the text")
		require.NotContains(t, passed, "confidential")
	}
}
