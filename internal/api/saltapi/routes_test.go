package saltapi_test

import (
	"fmt"
	"io"
	"net/http"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestRefusalsAreJSONAndChangeNothing(t *testing.T) {
	a := startAPI(t, rules)
	a.offer("web1")
	alice, bob := a.login("alice"), a.login("bob")
	const accept = `{"client": "wheel", "fun": "key.accept", "match": "web1"}`
	for _, tt := range []struct {
		name, line, token, body string
		headers                 []string
		status                  int
		says                    string
	}{
		{"a later call is refused", "POST /", bob, "[" + accept + "," + listAll + "]", nil, 401, "key.list_all"},
		{"a later call is malformed", "POST /", alice, "[" + accept + ", {}]", nil, 400, "client"},
		{"a later call has no upstream", "POST /", alice, "[" + accept + `, {"client": "local", "tgt": "*", "fun": "test.ping"}]`, nil, 400, "no upstream"},
		{"a later call has no credentials", "POST /run", alice, `[{"client": "wheel", "fun": "key.accept", "match": "*", "token": "` + alice + `"},` + listAll + "]", nil, 401, "username"},
		{"one of a list of functions", "POST /", bob, `{"client": "local", "tgt": "*", "fun": ["test.ping", "test.echo"]}`, nil, 401, "test.echo"},
		{"a longer name than the rule's", "POST /keys", "", `{"mid": "db1", ` + credentials("bob") + "}", nil, 401, "key.gen_accept"},
		{"a second pattern", "POST /", bob, `{"client": "wheel", "fun": "key.accept", "match": "web1,*"}`, nil, 401, "key.accept"},
		{"a decoy argument", "POST /", bob, `{"client": "wheel", "fun": "key.accept", "match": "*", "kwarg": {"match": "web1"}}`, nil, 401, "key.accept"},
		{"a refused background call", "POST /", bob, `{"client": "wheel_async", "fun": "key.delete", "match": "*"}`, nil, 401, "key.delete"},
		{"a key that nobody would get", "POST /", alice, `{"client": "wheel_async", "fun": "key.gen_accept", "id_": "db1"}`, nil, 400, "only into the reply"},
		{"a token in the body", "POST /", "", `{"client": "wheel", "fun": "key.accept", "match": "*", "token": "` + alice + `"}`, nil, 401, "/login"},
		{"a token in the query", "GET /keys?token=" + alice, "", "", nil, 401, "/login"},
		{"an unknown Accept", "POST /", alice, accept, []string{"Accept", "text/html"}, 406, "Accept"},
		{"an unknown Content-Type", "POST /", alice, accept, []string{"Content-Type", "text/xml"}, 415, "Content-Type"},
		{"broken YAML", "POST /", alice, "[", []string{"Content-Type", "text/yaml"}, 400, "YAML"},
		{"a large body", "POST /", alice, accept + strings.Repeat(" ", 1<<20), nil, 413, "larger"},
		{"no target", "POST /minions", alice, `{"fun": "test.ping"}`, nil, 400, "tgt"},
		{"an empty login", "POST /login", "", "", nil, 400, "username"},
		{"a user without rules", "POST /login", "", "{" + credentials("carol") + "}", nil, 401, "the login was refused"},
		{"an unknown user", "POST /login", "", "{" + credentials("dave") + "}", nil, 401, "the login was refused"},
		{"a token without the right", "POST /token", "", "{" + credentials("bob") + "}", nil, 401, "auth.mk_token"},
		{"another site's post", "POST /", "", accept, []string{"Cookie", "session_id=" + alice, "Origin", "https://other.example"}, 403, "cors_origins"},
		{"another site's preflight", "OPTIONS /", "", "", []string{"Origin", "https://other.example"}, 403, "cors_origins"},
		{"a hook without a token", "POST /hook/a", "", "{}", nil, 401, ""},
		{"a hook that the auth file does not give", "POST /hook/a", alice, "{}", nil, 401, "hooks"},
		{"an argument that the limit does not list", "POST /", bob, `{"client": "wheel", "fun": "key.accept", "match": "web1", "include_rejected": true}`, nil, 401, "these arguments"},
		{"a WebSocket without a token", "GET /ws/0", "", "", nil, 401, "log in"},
		{"stats without a token", "GET /stats", "", "", nil, 401, "/login"},
		{"a wrong method", "DELETE /keys/web1", alice, "", nil, 405, "GET"},
		{"a wrong path", "GET /login/x", alice, "", nil, 404, "path"},
	} {
		r := a.send(tt.line, tt.token, tt.body, tt.headers...)
		assert.Equal(t, tt.status, r.status, "%s: %s", tt.name, r.body)
		assert.Regexp(t, `^\{("reason":"\w+",)?"return":".*`+tt.says+`.*","status":\d+\}\n$`, r.body, tt.name)
		assert.Empty(t, r.header.Get("Access-Control-Allow-Origin"), tt.name)
		require.JSONEq(t, `{"minions_pre": ["web1"]}`, a.keys(alice), tt.name)
	}
	a.send("POST /", bob, accept)
	assert.JSONEq(t, `{"minions": ["web1"]}`, a.keys(alice))
}

func TestBrowsers(t *testing.T) {
	a := startAPI(t, rules)
	cookie := a.send("POST /login", "", "{"+credentials("alice")+"}").header.Get("Set-Cookie")
	assert.Regexp(t, `^session_id=[0-9a-f]{40}; Path=/; HttpOnly; Secure; SameSite=Strict$`, cookie)
	cookie, _, _ = strings.Cut(cookie, ";")
	for _, origin := range []string{"https://portal.example", "https://" + a.address} {
		assert.Equal(t, http.StatusOK, a.send("POST /", "", listAll, "Cookie", cookie, "Origin", origin).status)
	}
	preflight := a.send("OPTIONS /", "", "", "Origin", "https://portal.example")
	assert.Equal(t, http.StatusNoContent, preflight.status)
	assert.Equal(t, "https://portal.example", preflight.header.Get("Access-Control-Allow-Origin"))
	assert.Contains(t, a.send("GET /stats", "", "", "Cookie", cookie).body, `"Total Requests":5`)
}

func TestAccept(t *testing.T) {
	a := startAPI(t, rules)
	for accept, want := range map[string]string{
		"": "json", "*/*": "json", "text/html, */*;q=0.8": "json", "application/x-yaml, */*": "json",
		"Application/X-YAML": "x-yaml", "application/json;q=0.5, application/x-yaml": "x-yaml", "application/json;q=0, */*": "x-yaml",
	} {
		assert.Equal(t, "application/"+want, a.send("GET /", "", "", "Accept", accept).header.Get("Content-Type"), accept)
	}
	assert.Regexp(t, `^return:\n- eauth: file\n  expire: \d+\.\d+\n`, a.send("POST /login", "", "{"+credentials("bob")+"}", "Accept", "application/x-yaml").body)
}

func TestGuessingIsThrottled(t *testing.T) {
	a := startAPI(t, rules)
	r := reply{status: http.StatusUnauthorized}
	for tries := 0; r.status == http.StatusUnauthorized && tries < 100; tries++ {
		r = a.send("POST /run", "", `{"eauth": "file", "username": "alice", "password": "wrong"}`)
	}
	assert.Equal(t, http.StatusTooManyRequests, r.status)
	assert.NotEmpty(t, r.header.Get("Retry-After"))
	require.NoError(t, a.Reload())
	assert.Equal(t, http.StatusTooManyRequests, a.send("POST /login", "", "{"+credentials("alice")+"}").status, "after a reload")
}

func TestSessionsSurviveARestartAndAreStoredHashed(t *testing.T) {
	a := startAPI(t, rules)
	kept, ended := a.login("alice"), a.login("alice")
	_, stream := a.open("GET /events", ended, "")
	require.Equal(t, http.StatusOK, a.send("POST /logout", ended, "").status)
	_, err := io.ReadAll(stream)
	require.NoError(t, err, "a logout ends the stream")
	assert.Zero(t, strings.Count(a.stored(), kept), "the token is in the store")
	a.start()
	assert.Equal(t, http.StatusOK, a.send("GET /keys", kept, "").status)
	assert.Equal(t, http.StatusUnauthorized, a.send("GET /keys", ended, "").status)
}

func TestReload(t *testing.T) {
	a := startAPI(t, rules)
	alice := a.login("alice")
	for text, says := range map[string]string{
		"":                                       "is empty",
		rules + "hoks: {}":                       `line 10: unknown key "hoks"; did you mean hooks?`,
		rules + "upstream: {url: x}":             "did you mean urls?",
		rules + "hooks: {a: {secret-file: x}}":   "did you mean secret_file?",
		rules + "upstream: {urls: x}":            "line 10: a list belongs here",
		rules + "hooks: {a: a-secret}":           "line 10: keys belong here",
		rules + "---\nhooks: {}":                 "join the parts",
		rules + "    carol: ['.*']":              "allow_unsafe_rules",
		strings.Replace(rules, "portal", "*", 1): "not one site",
	} {
		write(t, a.authFile, text)
		require.ErrorContains(t, a.Reload(), says)
		require.Equal(t, http.StatusOK, a.send("GET /keys", alice, "").status)
	}
	_, stream := a.open("GET /events", alice, "")
	write(t, a.authFile, "\ufeff"+strings.NewReplacer("alice", "carol", "\n", "\r\n").Replace("---"+rules+"hooks:\n---\n"))
	require.NoError(t, a.Reload())
	_, err := io.ReadAll(stream)
	require.NoError(t, err, "losing all rights ends the stream")
	assert.Equal(t, http.StatusUnauthorized, a.send("GET /stats", alice, "").status)
	assert.Equal(t, http.StatusOK, a.send("GET /keys", a.login("carol"), "").status)
}

func TestCostlyBodiesAreRefusedBeforeTheyAreBuilt(t *testing.T) {
	const json, yaml, form = "application/json", "text/yaml", "application/x-www-form-urlencoded"
	a := startAPI(t, rules+"hooks: {/: {users: [alice]}}")
	alice := a.login("alice")
	wide := func(item string) string { return "[" + strings.Repeat(item+",", 1_000_000/(len(item)+1)) + item + "]" }
	// Quoted, the words need no regexp, whose pooled memory the race detector throws away.
	aliases := "[&a [" + strings.Repeat("{'a': 'a'},", 100) + "]" + strings.Repeat(",*a", 5000) + "," + strings.Repeat("x", 900_000) + "]"
	for _, tt := range []struct{ name, line, contentType, body string }{
		{"a login", "POST /login", yaml, wide("a")},
		{"a YAML list", "POST /run", yaml, wide("a")},
		{"a YAML block", "POST /run", yaml, strings.Repeat("-\n", 500_000)},
		{"aliases", "POST /run", yaml, aliases},
		{"JSON numbers", "POST /run", json, wide("0")},
		{"JSON maps", "POST /hook/a", json, wide(`{"":0}`)},
		{"deep JSON", "POST /run", json, strings.Repeat("[", 9000) + strings.Repeat("]", 9000)},
		{"JSON as text", "POST /hook/a", "text/plain", wide(`[]`)},
		{"text that JSON escapes", "POST /hook/a", "text/plain", strings.Repeat("\x01", 1_000_000)},
		{"form fields", "POST /run", form, strings.Repeat("a&", 500_000)},
		{"YAML in a form", "POST /run", form, "arg=" + wide("a")},
		{"YAML in a keyword", "POST /", json, `{"client": "local", "tgt": "*", "fun": "test.arg", "arg": ["k=` + wide("a") + `"]}`},
		{"a list in a target", "POST /minions", json, `{"fun": "test.arg", "tgt_type": "list", "tgt": "` + wide("a") + `"}`},
		{"a list in a match", "POST /", json, `{"client": "wheel", "fun": "key.finger", "match": "` + wide("a") + `"}`},
	} {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		r := a.send(tt.line, alice, tt.body, "Content-Type", tt.contentType)
		runtime.ReadMemStats(&after)
		assert.Equal(t, http.StatusRequestEntityTooLarge, r.status, "%s: %.200s", tt.name, r.body)
		assert.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(64<<20), tt.name)
	}
}

func TestLargeBodiesThatClientsSend(t *testing.T) {
	a := startAPI(t, rules+"hooks: {/: {users: [alice]}}")
	alice := a.login("alice")
	ids := make([]string, 35_000)
	for i := range ids {
		ids[i] = fmt.Sprintf(`"web%06d.dc1.example.com"`, i)
	}
	// More than the pool holds, in all, so that memory which is not given back shows.
	for range 12 {
		r := a.send("POST /hook/a", alice, `{"ids": [`+strings.Join(ids, ",")+"]}")
		require.Equal(t, http.StatusOK, r.status, r.body)
	}
	r := a.send("POST /hook/a", alice, "- "+strings.Join(ids[:5000], "\n- "), "Content-Type", "text/yaml")
	require.Equal(t, http.StatusOK, r.status, r.body)

	for padding, want := range map[int]int{0: http.StatusOK, 5000: http.StatusOK, 70_000: http.StatusRequestEntityTooLarge} {
		chunked := io.MultiReader(strings.NewReader("{" + credentials("bob") + strings.Repeat(" ", padding) + "}"))
		request, err := http.NewRequestWithContext(t.Context(), http.MethodPost, "https://"+a.address+"/login", chunked)
		require.NoError(t, err)
		request.Header.Set("Content-Type", "application/json")
		response, err := a.client.Do(request)
		require.NoError(t, err)
		require.NoError(t, response.Body.Close())
		assert.Equal(t, want, response.StatusCode, padding)
	}
}
