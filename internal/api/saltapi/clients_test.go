package saltapi_test

import (
	"bufio"
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/test/support/fleettest"

	"github.com/coder/websocket"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestWebSocketFollowsKeysUntilLogout(t *testing.T) {
	a := startAPI(t, rules)
	a.offer("web1")
	reader, writer := a.login("alice"), a.login("bob")
	dial := func(origin string) (*websocket.Conn, error) {
		//nolint:bodyclose // Dial closes it.
		conn, _, err := websocket.Dial(t.Context(), "wss://"+a.address+"/ws/"+reader,
			&websocket.DialOptions{HTTPClient: a.client, HTTPHeader: http.Header{"Origin": {origin}}})
		return conn, err
	}
	_, err := dial("https://other.example")
	require.ErrorContains(t, err, "403")
	conn, err := dial("https://portal.example")
	require.NoError(t, err)
	defer func() { _ = conn.CloseNow() }()
	require.NoError(t, conn.Write(t.Context(), websocket.MessageText, []byte("websocket client ready")))

	a.wheel(writer, "fun: key.accept, match: web1")
	var message []byte
	for !bytes.Contains(message, []byte("salt/key")) {
		_, message, err = conn.Read(t.Context())
		require.NoError(t, err)
	}
	assert.Regexp(t, `^data: \{"tag":"salt/key","data":\{.*"act":"accept","id":"web1".*\}\}\n\n$`, string(message))

	a.send("POST /logout", reader, "")
	for err == nil {
		_, _, err = conn.Read(t.Context())
	}
	assert.Equal(t, websocket.StatusGoingAway, websocket.CloseStatus(err))
}

func TestKeyCallsOfKnownClients(t *testing.T) {
	a := startAPI(t, rules)
	a.offer("web1")
	alice := a.login("alice")
	for _, tt := range []struct{ client, line, contentType, body, want string }{
		{"SaltGUI", "POST /login", "text/plain;charset=UTF-8", "{" + credentials("alice") + "}", `"perms":\["test`},
		{
			"SaltGUI", "POST /", "text/plain;charset=UTF-8",
			`{"client": "wheel", "fun": "key.accept", "match": "web1", "include_denied": true, "include_rejected": true}`, `"return":\{"minions":\["web1"\]\}`,
		},
		{
			"Terraform", "POST /run", "application/json",
			`{"client": "wheel", "fun": "key.gen_accept", "id_": "db1", "keysize": 2048, "force": false, "token": "` + alice + `"}`, `"return":\{"priv":"[^"]+","pub":"[^"]+"\}`,
		},
		{"Uyuni", "POST /run", "application/json", `[{"client": "wheel_async", "fun": "key.delete", "match": "db1", ` + credentials("alice") + "}]", `"jid":"\d{20}"`},
		{
			"a form", "POST /run", "application/x-www-form-urlencoded",
			"client=wheel&fun=key.print&match=web1&eauth=file&username=alice&password=" + url.QueryEscape(password), `"web1":"-----BEGIN PUBLIC KEY`,
		},
	} {
		assert.Regexp(t, tt.want, a.send(tt.line, alice, tt.body, "Content-Type", tt.contentType).body, tt.client)
	}
}

func TestTheManualsDeployScript(t *testing.T) {
	for _, program := range []string{"bash", "curl", "jq"} {
		if _, err := exec.LookPath(program); err != nil {
			t.Skip(program + " is not on PATH")
		}
	}
	page, err := os.ReadFile("../../../docs/salt-api.md")
	require.NoError(t, err)
	block := func(language string) string {
		return regexp.MustCompile("(?s)```" + language + "\n(.*?)```").FindStringSubmatch(string(page))[1]
	}
	var sent atomic.Pointer[[]byte]
	var polls, retcode atomic.Int32
	master := upstreamAt(t, func(w http.ResponseWriter, r *http.Request) {
		if strings.HasPrefix(r.URL.Path, "/jobs/") {
			// The minion has answered by every second poll.
			results := []string{fmt.Sprintf(`"web1": {"retcode": %d}`, retcode.Load()), ""}[polls.Add(1)%2]
			_, _ = fmt.Fprintf(w, `{"info": [{"Minions": ["web1"], "Result": {%s}}], "return": [{}]}`, results)
			return
		}
		if r.URL.Path == "/" {
			body, _ := io.ReadAll(r.Body)
			if bytes.Contains(body, []byte(`"jid"`)) {
				sent.Store(&body)
			}
			r.Body = io.NopCloser(bytes.NewReader(body))
		}
		slowMaster(w, r)
	})
	a := startAPI(t, strings.Replace(block("yaml"), "    deploy:", "    alice: ['@key']\n    bob:", 1)+master)
	a.offer("web1", "db1")
	a.wheel(a.login("alice"), "fun: key.accept, match: '*'")
	script := strings.NewReplacer("ca.example.com:8000", a.address, "ca.pem", filepath.Join(a.dir, "ca.pem"), "=deploy", "=bob", "sleep 5", ":").Replace(block("bash"))
	deploy := func() ([]byte, error) {
		command := exec.CommandContext(t.Context(), "bash", "-c", script)
		command.Dir, command.Env = t.TempDir(), []string{"PATH=" + os.Getenv("PATH"), "DEPLOY_PASSWORD=" + password}
		return command.CombinedOutput()
	}

	output, err := deploy()
	require.NoError(t, err, "%s", output)
	var calls []map[string]json.RawMessage
	require.NoError(t, json.Unmarshal(*sent.Load(), &calls))
	delete(calls[0], "jid")
	call, err := json.Marshal(calls[0])
	require.NoError(t, err)
	assert.JSONEq(t, `{"client": "local_async", "fun": "state.apply", "arg": ["app"], "kwarg": {}, "tgt": ["web1"], "tgt_type": "list"}`, string(call))

	retcode.Store(2)
	output, err = deploy()
	require.Error(t, err, "a failed state must fail the job")
	assert.Equal(t, "false\n", string(output))
}

// events opens the event stream, and returns what reads one event, without its stamp.
func (a *api) events(token string) (next func() (tag string, data map[string]any)) {
	_, stream := a.open("GET /events", token, "")
	lines := bufio.NewScanner(stream)
	require.True(a.t, lines.Scan())
	require.Equal(a.t, "retry: 400", lines.Text())
	return func() (string, map[string]any) {
		a.t.Helper()
		for !strings.HasPrefix(lines.Text(), "tag: ") {
			require.True(a.t, lines.Scan())
		}
		tagLine := lines.Text()
		require.True(a.t, lines.Scan())
		var event struct {
			Tag  string
			Data map[string]any
		}
		require.NoError(a.t, json.Unmarshal([]byte(strings.TrimPrefix(lines.Text(), "data: ")), &event))
		require.Equal(a.t, "tag: "+event.Tag, tagLine)
		require.Regexp(a.t, `^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}$`, event.Data["_stamp"])
		delete(event.Data, "_stamp")
		return event.Tag, event.Data
	}
}

func TestChangesBecomeEvents(t *testing.T) {
	api := startAPI(t, rules)
	next, a, ctx := api.events(api.login("alice")), api.authority, t.Context()
	offer := func(frontend string, key int) {
		grant := &pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: frontend}
		_, err := a.Offer(ctx, commit.CallerOf(state.Peer{Issuance: &pb.Issuance{Grant: grant}}, ""),
			[]*pb.OfferedKey{{Id: []byte("web1"), Text: []byte(fleettest.SaltKey(t, key))}})
		require.NoError(t, err)
	}
	must := func(_ *pb.Decision, err error) { require.NoError(t, err) }
	admin := commit.User(&pb.Login{Eauth: "file", Name: "alice"}, "")

	offer("m1", 1)
	tag, data := next()
	require.Equal(t, "salt/auth", tag)
	require.Equal(t, map[string]any{"act": "pend", "id": "web1", "result": true, "pub": fleettest.SaltKey(t, 1)}, data)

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
		tag, data := next()
		require.Equal(t, want, fmt.Sprintf("%s %s %s %v", tag, data["act"], data["id"], data["result"]))
	}
}

func TestHookIsPassedOnWithoutCredentials(t *testing.T) {
	forwarded := make(chan string, 1)
	a := startAPI(t, rules+"hooks: {ci: {users: [bob]}}\n"+upstreamAt(t, func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/hook/ci/7":
			text, _ := io.ReadAll(r.Body)
			forwarded <- fmt.Sprint(r.Header, string(text))
			fmt.Fprint(w, `{"success": true}`)
		case "/hook/ci/lost":
			fmt.Fprint(w, `{"success": false}`)
		default:
			slowMaster(w, r)
		}
	}))
	bob := a.login("bob")
	next := a.events(bob)
	headers := []string{"Content-Type", "text/plain", "X-Build-Id", "seven"}
	for _, name := range []string{"Cookie", "Authorization", "X-Gitlab-Token", "X-Hub-Signature", "X-Hub-Signature-256"} {
		headers = append(headers, name, "confidential")
	}
	require.Contains(t, a.send("POST /hook/ci/lost", bob, "", headers...).body, "could not put the hook on its bus")
	require.Equal(t, http.StatusOK, a.send("POST /hook/ci/7", bob, "the text", headers...).status)
	tag, data := next()
	require.Equal(t, "salt/netapi/hook/ci/7", tag)
	for _, passed := range []string{fmt.Sprint(data), <-forwarded} {
		require.Contains(t, passed, "seven")
		require.Contains(t, passed, "the text")
		require.NotContains(t, passed, "confidential")
		require.NotContains(t, passed, bob)
	}
}
