package events_test

import (
	"encoding/json"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/events"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

const (
	ownJob     = "salt/job/20260102030405000001/ret/web1"
	foreignJob = "salt/job/20260102030405000002/ret/web1"
)

func TestChangesBecomeEvents(t *testing.T) {
	b := start(t, time.Hour)
	r, a, ctx := b.listen(t, "bus"), b.authority, t.Context()
	offer := func(frontend string, key int) {
		grant := &pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: frontend}
		_, err := a.Offer(ctx, commit.CallerOf(state.Peer{Issuance: &pb.Issuance{Grant: grant}}, ""),
			[]*pb.OfferedKey{{Id: []byte("web1"), Text: []byte(fleettest.SaltKey(t, key))}})
		require.NoError(t, err)
	}
	must := func(_ *pb.Decision, err error) { require.NoError(t, err) }
	admin := commit.User(user("keys"), "")

	offer("m1", 1)
	tag, data := r.next(t)
	require.Equal(t, "salt/auth", tag)
	require.Equal(t, object{"act": "pend", "id": "web1", "result": true, "pub": fleettest.SaltKey(t, 1)}, data)

	offer("m2", 1)
	must(a.Accept(ctx, admin, fleettest.Names("web1")))
	must(a.Accept(ctx, admin, fleettest.Names("web1")))
	must(a.Revoke(ctx, admin, fleettest.Names("web1"), 0))
	must(a.Clean(ctx, admin, fleettest.Names("web1")))
	_, err := a.AcceptNewKey(ctx, admin, "web1", fleettest.SaltKey(t, 2), false)
	require.NoError(t, err)
	offer("m1", 3)
	require.NoError(t, a.Submit(ctx, commit.Anyone(""), "db1", fleettest.CSR(t, "db1", fleettest.NewKey(t))))
	for _, want := range []string{
		"salt/key accept web1 true", "salt/key reject web1 true", "salt/key delete web1 true", "salt/key accept web1 true",
		"salt/auth denied web1 false", "fleetpki/cert request db1 <nil>",
	} {
		tag, data := r.next(t)
		require.Equal(t, want, fmt.Sprintf("%s %s %s %v", tag, data["act"], data["id"], data["result"]))
	}
}

func TestEventsReachOnlyThoseEntitled(t *testing.T) {
	b := start(t, time.Hour)
	require.NoError(t, b.authority.RecordJob(t.Context(), "20260102030405000001", user("ci")))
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
		b.Relay(tag, object{"user": "service"})
	}
	b.Relay(listing, object{"fun": "wheel.key.list_all"})
	b.Relay(config, object{"fun": "wheel.config.values"})
	b.Relay("salt/auth", nil)
	b.Relay(beacon, nil)
	b.Publish(events.Event{Tag: "salt/key"})
	b.Publish(events.Event{Tag: hook, Owner: &pb.Login{Eauth: "ldap", Name: "ci"}})
	for name, r := range readers {
		b.Publish(events.Event{Tag: "end/" + name, Owner: user(name)})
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
		b.Relay("any", data)
		_, got := r.next(t)
		require.Equal(t, want, got, tt.name)
		kept, err := json.Marshal(data)
		require.NoError(t, err)
		require.JSONEq(t, tt.data, string(kept), "the caller still needs its own copy")
	}
}
