package saltapi_test

import (
	"bufio"
	"encoding/json"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestWrongWheelCallsFailAndChangeNothing(t *testing.T) {
	a := startAPI(t, rules)
	a.offer("web1")
	alice := a.login("alice")
	for fields, says := range map[string]string{
		"fun: key.accept":                                       "match",
		"fun: key.accept, match: {a: b}":                        "pattern",
		"fun: key.accept, match: web1, include_denied: perhaps": "true or false",
		"fun: key.accept, match: web1, all: true":               "no argument",
		"fun: key.accept, match: web1, arg: ['*']":              "give it once",
		"fun: key.delete, arg: ['*', b]":                        "too many",
		"fun: key.delete_dict, match: {../minions_pre: [web1]}": "the states are",
		"fun: key.gen_accept, id_: ../db1":                      "db1",
		"fun: key.gen_accept, id_: db1, keysize: 1024":          "from 2048",
		"fun: key.gen_keys":                                     "no wheel function",
		"fun: key.finger, match: web1, hash_type: crc":          "hash type",
		"fun: key.finger_master":                                "no master has registered",
	} {
		value, success := a.wheel(alice, fields)
		assert.False(t, success, fields)
		assert.Contains(t, value, says)
		require.JSONEq(t, `{"minions_pre": ["web1"]}`, a.keys(alice), fields)
	}
}

func TestAnIDThatLooksLikeAGlobShadowsNothing(t *testing.T) {
	a := startAPI(t, rules)
	a.offer("web1", "web*", "db1", "db*")
	alice := a.login("alice")
	for _, fields := range []string{"fun: key.accept, match: 'web*'", "fun: key.delete, match: 'db[*]'"} {
		_, success := a.wheel(alice, fields)
		require.True(t, success, fields)
	}
	assert.JSONEq(t, `{"minions": ["web*", "web1"], "minions_pre": ["db1"]}`, a.keys(alice))
}

func TestWheelTransitions(t *testing.T) {
	a := startAPI(t, rules)
	a.offer("web1", "123")
	alice := a.login("alice")
	for _, step := range [][2]string{
		{"fun: key.accept, arg: [match=123]", `{"minions": ["123"]}`},
		{"fun: key.reject, match: '123', include_accepted: 'false'", `{"minions": ["123"]}`},
		{"fun: key.gen_accept, id_: '123', force: 'False', keysize: '2048'", `{}`},
		{"fun: key.reject, arg: ['123'], kwarg: {include_accepted: 'True'}", `{"minions_rejected": ["123"]}`},
		{"fun: key.delete_dict, match: {minions: [web1], minions_pre: ['*', ../minions_rejected/123]}", `{"minions_pre": ["web1"]}`},
		{"fun: key.accept_dict, match: {minions_pre: [absent, web1]}", `{"minions": ["web1"]}`},
		{"fun: key.list_all, match: x", `{"local": [], "minions": ["web1"], "minions_pre": [], "minions_rejected": ["123"], "minions_denied": []}`},
	} {
		value, success := a.wheel(alice, step[0])
		require.True(t, success, value)
		assert.JSONEq(t, step[1], value, step[0])
	}
}

func TestGeneratedKeyGoesOnlyIntoTheReply(t *testing.T) {
	a := startAPI(t, rules)
	a.offer("x-a_b")
	alice := a.login("alice")
	_, stream := a.open("GET /events", alice, "")
	value, _ := a.wheel(alice, "fun: key.gen_accept, id_: x-a_b")
	var pair struct{ Priv string }
	require.NoError(t, json.Unmarshal([]byte(value), &pair))
	require.Contains(t, pair.Priv, "RSA PRIVATE KEY")
	secret := strings.Split(pair.Priv, "\n")[20]
	assert.JSONEq(t, `{"minions": ["x-a_b"]}`, a.keys(alice))

	lines, seen := bufio.NewScanner(stream), ""
	for !strings.Contains(seen, `"act":"accept"`) || !strings.Contains(seen, `"success":true`) {
		require.True(t, lines.Scan(), seen)
		seen += lines.Text()
	}
	assert.Zero(t, strings.Count(seen+a.stored(), secret), "the private key is in an event or in the store")
}

func TestAStrayMatchPassesNoLimit(t *testing.T) {
	a := startAPI(t, rules+"    carol: ['@key': ['.*': {kwargs: {match: 'web.*'}}]]")
	carol := a.login("carol")
	for _, call := range []string{`"key.gen_accept", "id_": "db1", "force": true`, `"key.list_all"`} {
		r := a.send("POST /", carol, `{"client": "wheel", "match": "web1", "fun": `+call+"}")
		assert.Equal(t, http.StatusUnauthorized, r.status, call)
	}
	_, success := a.wheel(carol, "fun: key.finger, match: web1")
	assert.True(t, success)
	assert.JSONEq(t, `{}`, a.keys(a.login("alice")))
}

func TestOnlyWhoCouldRevokeMayUndoARevocation(t *testing.T) {
	const (
		accept     = "accept: {kwargs: {match: 'web[0-9]+', include_rejected: null}}"
		acceptWeb1 = "fun: key.accept, match: web1, include_rejected: true"
		acceptDict = "accept_dict: {kwargs: {match: null, include_rejected: null}}"
		dictOfWeb1 = "fun: key.accept_dict, match: {minions_rejected: [web1]}, include_rejected: true"
		remove     = "delete: {args: ['web.*']}"
		generate   = "gen_accept: {kwargs: {id_: 'web.*', force: null}}"
		revokeWeb1 = ", reject: {kwargs: {match: web1, include_accepted: true}}"
	)
	a := startAPI(t, rules)
	alice := a.login("alice")
	for _, tt := range []struct {
		name, rules, call string
		undone            bool
	}{
		{"a provisioner", accept, acceptWeb1, false},
		{"who may reject pending keys only", accept + ", reject: {kwargs: {match: 'web.*', include_accepted: false}}", acceptWeb1, false},
		{"who may revoke other minions", accept + ", reject: {kwargs: {match: 'db.*', include_accepted: null}}", acceptWeb1, false},
		{"who may revoke only part of the match", accept + revokeWeb1, "fun: key.accept, match: 'web1,web2', include_rejected: true", false},
		{"who may revoke that minion", accept + revokeWeb1, acceptWeb1, true},
		{"who may revoke it by position", accept + ", reject: {args: ['web.*', true, false]}", acceptWeb1, true},
		{"who may revoke by state", accept + ", reject_dict", acceptWeb1, true},
		{"a rule without limits", "accept", acceptWeb1, true},
		{"by state", acceptDict, dictOfWeb1, false},
		{"by state, and may revoke", acceptDict + revokeWeb1, dictOfWeb1, true},
		{"deleting", remove, "fun: key.delete, arg: [web1]", false},
		{"deleting by state", "delete_dict: {kwargs: {match: null}}", "fun: key.delete_dict, match: {minions_rejected: [web1]}", false},
		{"deleting, and may revoke", remove + revokeWeb1, "fun: key.delete, arg: [web1]", true},
		{"a new key", generate, "fun: key.gen_accept, id_: web1, force: true", false},
		{"a new key, and may revoke", generate + revokeWeb1, "fun: key.gen_accept, id_: web1, force: true", true},
	} {
		a.wheel(alice, "fun: key.delete, match: web1")
		a.offer("web1")
		a.wheel(alice, "fun: key.accept, match: web1")
		a.wheel(alice, "fun: key.reject, match: web1, include_accepted: true")
		revoked := a.keys(alice)
		require.JSONEq(t, `{"minions_rejected": ["web1"]}`, revoked, tt.name)
		write(t, a.authFile, rules+"    carol: ['@key': ["+tt.rules+"]]")
		require.NoError(t, a.Reload())

		value, success := a.wheel(a.login("carol"), tt.call)
		assert.Equal(t, tt.undone, success, "%s: %.200s", tt.name, value)
		assert.Equal(t, tt.undone, a.keys(alice) != revoked, tt.name)
	}
}

func TestALimitedUserStillAcceptsPendingKeys(t *testing.T) {
	a := startAPI(t, rules)
	a.offer("web1")
	value, success := a.wheel(a.login("bob"), "fun: key.accept, match: web1")
	require.True(t, success, value)
	assert.JSONEq(t, `{"minions": ["web1"]}`, value)
}

func TestALimitedUserCannotDeleteARevokedKeyBesideAnAcceptedOne(t *testing.T) {
	a := startAPI(t, rules)
	alice := a.login("alice")
	a.offer("web1")
	a.wheel(alice, "fun: key.accept, match: web1")
	a.wheel(alice, "fun: key.gen_accept, id_: web1, force: true") // This revokes the first key.
	write(t, a.authFile, rules+"    carol: ['@key': [delete: {args: ['web.*']}, accept: {args: ['web.*']}]]")
	require.NoError(t, a.Reload())
	carol := a.login("carol")
	_, deleted := a.wheel(carol, "fun: key.delete, arg: [web1]")
	assert.False(t, deleted, a.keys(alice))
}
