package saltapi_test

import (
	"encoding/json"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

const fleetRules = `
external_auth:
  file:
    ^filename: users
    alice: ['test\..*', grains.items, '@key', '@jobs', '@manage']
    bob: ['@manage', 'a*': [test.echo], '@key': [delete: {kwargs: {match: 'gone1'}}]]
`

// stockMaster stands in for a master and its salt-api, without an event stream.
type stockMaster struct {
	keys, attached []string
	// dead fails every call, and dying those of test.echo once their minions have run them.
	dead, dying atomic.Bool
	// restarting has the minion a answer only jobs that name it in a list.
	restarting atomic.Bool

	mu sync.Mutex
	// jobs holds the minions that each job was for, by jid. echoes are the jids of test.echo.
	jobs   map[string][]string
	echoes []string
}

func (m *stockMaster) serve(w http.ResponseWriter, r *http.Request) {
	type object = map[string]lowstate.Value
	var calls []lowstate.Fields
	_ = json.NewDecoder(r.Body).Decode(&calls)
	m.mu.Lock()
	defer m.mu.Unlock()
	reply, value := object{}, object{}
	switch jid, isJob := strings.CutPrefix(r.URL.Path, "/jobs/"); {
	case r.URL.Path == "/login":
		value = object{"token": strings.Repeat("0a", 20), "expire": 9999}
	case m.dead.Load() || r.URL.Path == "/events":
		w.WriteHeader(http.StatusInternalServerError)
	case isJob:
		for _, id := range m.attached {
			value[id] = true
		}
		reply["info"] = []object{{"Function": "test.echo", "Target": "*", "Target-type": "glob", "Minions": m.jobs[jid], "Result": value}}
	case calls[0]["jid"] != nil:
		call := calls[0]
		jid, matched := call.Text("jid"), m.keys
		if call["tgt_type"] == "list" {
			listed, _ := lowstate.Texts(call["tgt"])
			matched = slices.DeleteFunc(listed, func(id string) bool { return !slices.Contains(m.keys, id) })
		}
		// The one grain is the id. A master has the grains of its own minions only.
		grain, byGrain := strings.CutPrefix(call.Text("tgt"), "id:")
		for _, id := range matched {
			switch attached := slices.Contains(m.attached, id); {
			case !attached, id == "a" && grain == id && m.restarting.Load():
				value[id] = false
			case !byGrain || grain == id:
				value[id] = object{"ret": id != "b"}
			}
		}
		if m.jobs[jid] = matched; call["fun"] == "test.echo" {
			if m.echoes = append(m.echoes, jid); m.dying.Load() {
				panic(http.ErrAbortHandler)
			}
		}
		if call["client"] == "local_async" {
			value = object{"jid": jid, "minions": matched}
		}
	}
	reply["return"] = []object{value}
	_ = json.NewEncoder(w).Encode(reply)
}

// echoed returns the minions of each test.echo, by jid.
func (m *stockMaster) echoed() map[string][]string {
	m.mu.Lock()
	defer m.mu.Unlock()
	jobs := map[string][]string{}
	for _, jid := range m.echoes {
		jobs[jid] = m.jobs[jid]
	}
	return jobs
}

// twoMasters has the minion a on the first master, b on the second, c on both, and maybe others that are down.
// The minion b returns false.
type twoMasters struct {
	*api
	first, second *stockMaster
	alice         string
}

func startTwoMasters(t *testing.T, down ...string) twoMasters {
	t.Helper()
	keys := append([]string{"a", "b", "c"}, down...)
	f := twoMasters{
		first:  &stockMaster{keys: keys, attached: []string{"a", "c"}, jobs: map[string][]string{}},
		second: &stockMaster{keys: keys, attached: []string{"b", "c"}, jobs: map[string][]string{}},
	}
	f.api = startAPI(t, fleetRules+upstreamAt(t, f.first.serve, f.second.serve))
	f.alice = f.login("alice")
	f.offer(keys...)
	f.wheel(f.alice, "fun: key.accept, match: '*'")
	return f
}

// call makes a call that is written as YAML fields, and returns the reply's body.
func (f twoMasters) call(token, fields string, status int) string {
	f.t.Helper()
	r := f.send("POST /", token, "{"+fields+"}", "Content-Type", "text/yaml")
	require.Equal(f.t, status, r.status, r.body)
	return r.body
}

var jidPattern = regexp.MustCompile(`\d{20}`)

func TestAJobGoesToEveryMasterUnderOneJID(t *testing.T) {
	t.Parallel()
	f := startTwoMasters(t, "gone")
	const callersJID = "20200101000000000000"
	assert.JSONEq(t, `{"return": [{"a": true, "b": false, "c": true, "gone": false}], "missing": ["gone"]}`,
		f.call(f.alice, "client: local, tgt: '*', fun: test.echo, jid: '"+callersJID+"'", http.StatusOK))
	assert.Len(t, f.first.echoed(), 1)
	assert.NotContains(t, f.first.echoed(), callersJID, "it could be another user's")

	assert.JSONEq(t, `{"return": [{"b": {"ret": false}}], "missing": ["typo"]}`,
		f.call(f.alice, "client: local, tgt: 'b,typo', tgt_type: list, fun: test.echo, full_return: true", http.StatusOK))
	assert.JSONEq(t, `{"return": [{"a": true}]}`, f.call(f.login("bob"), "client: local, tgt: 'a*', fun: test.echo", http.StatusOK))
	assert.JSONEq(t, `{"return": [{"c": true, "gone": false}], "missing": ["gone"]}`,
		f.call(f.alice, "client: local, tgt: 'id:c', tgt_type: grain, fun: test.echo", http.StatusOK))

	started := f.send("POST /minions", f.alice, `{"tgt": "*", "fun": "test.echo"}`)
	assert.Contains(t, started.body, `"minions":["a","b","c","gone"]`)
	assert.Contains(t, f.send("GET /jobs/"+jidPattern.FindString(started.body), f.alice, "").body, `"return":[{"a":true,"b":true,"c":true}]`)
	assert.Equal(t, f.first.echoed(), f.second.echoed())
}

func TestAResultThatLacksAMasterIsNoSuccess(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"dead", "dying"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := startTwoMasters(t)
			f.first.dead.Store(name == "dead")
			f.first.dying.Store(true)
			partial := f.call(f.alice, "client: local, tgt: '*', fun: test.echo", http.StatusFailedDependency)
			assert.Regexp(t, `"missing":\["a"\],"partial":{"a":false,"b":false,"c":true}.*"unreachable":{"https://127`, partial)
			assert.Len(t, f.second.echoed(), 1)
			assert.Contains(t, f.call(f.alice, "client: local_async, tgt: '*', fun: test.echo", http.StatusFailedDependency), `"unreachable"`)
			assert.Contains(t, f.call(f.alice, "client: local, tgt: 'b,c', tgt_type: list, fun: test.echo", http.StatusOK), `"unreachable"`)

			// As with --salt-keys, the master that is left knows nothing of the other's minion.
			f.first.dead.Store(true)
			f.second.mu.Lock()
			f.second.keys = f.second.attached
			f.second.mu.Unlock()
			assert.Equal(t, http.StatusFailedDependency, f.send("GET /jobs/"+jidPattern.FindString(partial), f.alice, "").status)
			request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "https://"+f.address+"/minions", nil)
			require.NoError(t, err)
			request.Header.Set("X-Auth-Token", f.alice)
			response, err := f.client.Do(request)
			require.NoError(t, err)
			require.NoError(t, response.Body.Close())
			assert.Regexp(t, `^424 Incomplete, but job \d+ has started.*; masters not reached: https://127[\d.:]+; no answer from: a$`, response.Status)
		})
	}
}

// scope has each master know only its own minions, as with --salt-keys.
func (f twoMasters) scope() {
	for _, m := range []*stockMaster{f.first, f.second} {
		m.mu.Lock()
		m.keys = m.attached
		m.mu.Unlock()
	}
}

func TestAMinionThatItsOwnMasterExpectedIsNoBystander(t *testing.T) {
	t.Parallel()
	f := startTwoMasters(t)
	f.scope()
	f.first.restarting.Store(true)
	for _, client := range []string{"local", "local_batch, batch: 1"} {
		assert.JSONEq(t, `{"return": [{"a": false}], "missing": ["a"]}`,
			f.call(f.alice, "client: "+client+", tgt: 'id:a', tgt_type: grain, fun: test.echo", http.StatusOK))
	}
	assert.JSONEq(t, `{"return": [[]]}`, f.call(f.alice, "client: runner, fun: manage.down, tgt: 'id:a', tgt_type: grain", http.StatusOK))
}

func TestAMinionThatNoMasterWasAskedAboutIsNamed(t *testing.T) {
	t.Parallel()
	f := startTwoMasters(t, "elsewhere")
	f.scope()
	for _, client := range []string{"local", "local_batch, batch: 1"} {
		assert.JSONEq(t, `{"return": [{"a": true, "b": false, "c": true}], "missing": ["elsewhere"]}`,
			f.call(f.alice, "client: "+client+", tgt: '*', fun: test.echo", http.StatusOK))
	}
	assert.JSONEq(t, `{"return": [[]], "missing": ["elsewhere"]}`, f.call(f.alice, "client: runner, fun: manage.down", http.StatusOK))
}

func TestABatchsSizeHoldsAcrossMasters(t *testing.T) {
	t.Parallel()
	for size, want := range map[string][][]string{"2": {{"a", "b"}, {"c"}}, "50%": {{"a"}, {"b"}, {"c"}}, "500%": {{"a", "b", "c"}}} {
		f := startTwoMasters(t, "gone")
		batch := "client: local_batch, tgt: '*', fun: test.echo, batch: " + size
		assert.JSONEq(t, `{"return": [{"a": true, "b": false, "c": true, "gone": false}], "missing": ["gone"]}`, f.call(f.alice, batch, http.StatusOK))
		assert.ElementsMatch(t, want, slices.Collect(maps.Values(f.first.echoed())))
		assert.Equal(t, f.first.echoed(), f.second.echoed())
	}
	f := startTwoMasters(t)
	f.first.dying.Store(true)
	assert.Regexp(t, `"missing":\["a","b","c"\].*2 minions not yet started`, f.call(f.alice, "client: local_batch, tgt: '*', fun: test.echo, batch: 1", http.StatusFailedDependency))
	assert.Len(t, f.second.echoed(), 1, "the minion a may still be at work")
}

func TestManageAnswersForTheFleet(t *testing.T) {
	t.Parallel()
	f := startTwoMasters(t, "gone1", "gone2")
	bob, all := f.login("bob"), f.keys(f.alice)
	const remove = "client: runner, fun: manage.down, removekeys: 'True'"
	assert.JSONEq(t, `{"return": [["a", "b", "c"]]}`, f.call(bob, "client: runner, fun: manage.up", http.StatusOK))
	assert.JSONEq(t, `{"return": [["gone1", "gone2"]]}`, f.call(bob, "client: runner, fun: manage.down, arg: [false]", http.StatusOK))
	assert.Contains(t, f.call(bob, "client: runner, fun: manage.status, full_return: true, tgt: 'id:c', tgt_type: grain", http.StatusOK),
		`"return":{"down":["gone1","gone2"],"up":["c"]}`)

	assert.Contains(t, f.call(bob, remove, http.StatusUnauthorized), "gone2")
	f.call(f.alice, "client: runner_async, fun: manage.down, arg: [true]", http.StatusBadRequest)
	f.first.dead.Store(true)
	assert.Contains(t, f.call(f.alice, remove, http.StatusFailedDependency), "no key was removed")
	assert.Equal(t, all, f.keys(f.alice))

	// A new client has no failure to remember.
	f.first.dead.Store(false)
	require.NoError(t, f.Reload())
	assert.JSONEq(t, `{"return": [["gone1"]]}`, f.call(bob, remove+", tgt: [a, gone1, typo], tgt_type: list", http.StatusOK))
	assert.JSONEq(t, `{"minions": ["a", "b", "c", "gone2"]}`, f.keys(f.alice))
	f.call(f.alice, remove+", tgt: 'id:c', tgt_type: grain", http.StatusOK)
	assert.JSONEq(t, `{"minions": ["a", "b", "c"]}`, f.keys(f.alice))
}

func TestNoKeyIsRemovedWhileAMasterIsNotAmongTheURLs(t *testing.T) {
	t.Parallel()
	listed := &stockMaster{keys: []string{"a", "b"}, attached: []string{"a"}, jobs: map[string][]string{}}
	f := twoMasters{api: startAPI(t, fleetRules+upstreamAt(t, listed.serve), func(a *fleettest.Authority) {
		for n, name := range []string{"master1", "master2"} {
			frontend, _ := a.Join(&pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: name})
			_, err := pb.NewFrontendServiceClient(frontend).RegisterMaster(t.Context(), &pb.RegisterMasterRequest{PublicKey: []byte(fleettest.SaltKey(t, 2+n))})
			require.NoError(t, err)
		}
	})}
	alice := f.login("alice")
	f.offer(listed.keys...)
	f.wheel(alice, "fun: key.accept, match: '*'")
	assert.Contains(t, f.call(alice, "client: runner, fun: manage.down, arg: [true]", http.StatusConflict), "upstream.urls")
	assert.JSONEq(t, `{"minions": ["a", "b"]}`, f.keys(alice))
}
