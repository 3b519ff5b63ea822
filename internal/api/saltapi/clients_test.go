package saltapi_test

import (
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
			sent.Store(&body)
			r.Body = io.NopCloser(bytes.NewReader(body))
		}
		slowMaster(w, r)
	})
	access, _, _ := strings.Cut(block("yaml"), "upstream:")
	a := startAPI(t, strings.Replace(access, "    deploy:", "    alice: ['@key']\n    bob:", 1)+master)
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
