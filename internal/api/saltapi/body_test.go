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
