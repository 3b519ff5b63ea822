package saltapi

import (
	"encoding/base64"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/upstream"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

const (
	secret = "a secret of the hook"
	body   = `{"ref": "main"}`
	// signature is from `openssl dgst -sha256 -hmac`.
	signature = "sha256=deca2e089fc6c0de61ee8f40ed3a46692e8eb59e698a9b88c66d419edb803fbb"
)

var alice = &pb.Login{Eauth: "ldap", Name: "alice", Groups: []string{"ops"}}

func someHooks(t *testing.T) *hooks {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "secret"), []byte("\ufeff"+secret+"\r\n"), 0o600))
	h, err := newHooks(hookConfig{
		"git": {SecretFile: "secret"}, "signed": {SecretFile: "secret", Users: []string{}},
		"deploy": {Users: []string{"ops%", "file:ci"}}, "deploy/test": {Users: []string{"bob"}}, "ci": {Users: []string{"alice"}},
	}, dir)
	require.NoError(t, err)
	return h
}

func as(login *pb.Login) func() (user, error) {
	return func() (user, error) {
		if login == nil {
			return user{}, errkind.Unauthenticated.Errorf("log in")
		}
		return user{login: login}, nil
	}
}

func TestWhoMayFireAHook(t *testing.T) {
	hooks := someHooks(t)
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
			path, err := upstream.HookPath(tt.path)
			if err == nil {
				_, err = hooks.authorize(tt.header, path, []byte(tt.body), time.Now(), as(tt.user))
			}
			if tt.refusal == "" {
				require.NoError(t, err)
			} else {
				require.ErrorContains(t, err, tt.refusal)
			}
		})
	}
}

func TestHookUnderASigningToken(t *testing.T) {
	// The signature is from `openssl dgst -sha256 -hmac`, over "id-1.1700000000." and the body.
	const good = "v1,zO00XX5MIoOEtC39BncO/qgdG4wJwLcRqx3Um+o7ZS0="
	h := &hooks{secrets: map[string][]byte{"/git": []byte("whsec_" + base64.StdEncoding.EncodeToString([]byte(secret))), "/old": []byte(secret)}}
	for _, tt := range []struct {
		name, path, id, time, signature, body string
		age                                   time.Duration
		refusal                               string
	}{
		{"good", "/git", "id-1", "1700000000", good, body, maxHookAge, ""},
		{"one of several", "/git", "id-1", "1700000000", "v1,AAAA " + good, body, 0, ""},
		{"old", "/git", "id-1", "1700000000", good, body, maxHookAge + time.Second, "clocks"},
		{"from the future", "/git", "id-1", "1700000000", good, body, -maxHookAge - time.Second, "clocks"},
		{"time changed", "/git", "id-1", "1700000001", good, body, 0, "does not hold"},
		{"id changed", "/git", "id-2", "1700000000", good, body, 0, "does not hold"},
		{"body changed", "/git", "id-1", "1700000000", good, body + " ", 0, "does not hold"},
		{"another version", "/git", "id-1", "1700000000", "v2" + good[2:], body, 0, "does not hold"},
		{"the file holds no signing token", "/old", "id-1", "1700000000", good, body, 0, "signing token"},
	} {
		header := http.Header{"Webhook-Id": {tt.id}, "Webhook-Timestamp": {tt.time}, "Webhook-Signature": {tt.signature}}
		_, err := h.authorize(header, tt.path, []byte(tt.body), time.Unix(1700000000, 0).Add(tt.age), as(nil))
		if tt.refusal == "" {
			require.NoError(t, err, tt.name)
		} else {
			require.ErrorContains(t, err, tt.refusal, tt.name)
		}
	}
	_, err := h.authorize(http.Header{"Webhook-Signature": {good}, "X-Gitlab-Token": {secret}}, "/old", nil, time.Now(), as(nil))
	require.NoError(t, err, "GitLab sends both while a site moves to signing")
}

func TestADeliveryIsFiredOnce(t *testing.T) {
	var d deliveries
	now, fired := time.Now(), 0
	send := func(id string, outcome error) error {
		return d.once(id, now, func() error { fired++; return outcome })
	}
	require.Error(t, send("a", upstream.ErrNothingRan))
	require.NoError(t, send("a", nil))
	require.NoError(t, send("a", nil))
	require.Equal(t, 2, fired)
	require.Error(t, send("b", io.ErrUnexpectedEOF))
	require.Equal(t, errkind.Conflict, errkind.Of(send("b", nil)))
	require.Equal(t, 3, fired)
	now = now.Add(2*maxHookAge + time.Second)
	require.NoError(t, send("c", nil))
	require.Len(t, d.known, 1)
}

func TestBadHookConfiguration(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "short"), []byte("short\n"), 0o600))
	listed := hookEntry{Users: []string{"bob"}}
	for want, config := range map[string]hookConfig{
		"at least 16": {"a": {SecretFile: "short"}}, "secret_file:": {"a": {SecretFile: "absent"}}, "or both": {"a": {}},
		"same path": {"a": listed, "/a": listed}, "after /hook/": {"/hook/a": listed}, "not a hook's path": {"a/*": listed},
	} {
		_, err := newHooks(config, dir)
		require.ErrorContains(t, err, want)
	}
}

func TestAPanicInAHookLeavesItsOutcomeUnknown(t *testing.T) {
	t.Parallel()
	var d deliveries
	fire := func() error { panic("a bug") }
	require.Panics(t, func() { _ = d.once("1", time.Time{}, fire) })
	require.ErrorContains(t, d.once("1", time.Time{}, fire), "may have reached a master")
}
