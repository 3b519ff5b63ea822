//go:build interop && linux

package interop

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/vmihailenco/msgpack/v5"

	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

const (
	acceptReaction = `{% if data.get('act') == 'pend' %}
accept:
  wheel.key.accept:
    - args:
      - match: {{ data['id'] | json }}
{% endif %}`
	masterRules = `rules:
  - {name: cloud, master: salt1.example.test, names: ["asg-*"], may: [accept, delete]}`
)

// automated is two masters with the extension. The first has a reactor that accepts every key, and a rule for asg-*.
type automated struct {
	*fleet
	sites [2]site
	// events return the salt/key events so far, as "id act".
	events [2]func() []string
	// accepted and rejected are this release's words.
	accepted, rejected string
	// api is the address of the first one's stock salt-api.
	api string
	// here is a minion of the first master, and there one of the second.
	here, there saltDaemon
}

// The steps share their masters, which are slow to start, and each builds on the last.
func TestTheAutomationOfTwoMasters(t *testing.T) {
	need(t, "salt")
	if _, err := exec.LookPath("salt-api"); err != nil {
		skipLoudly(t, "salt-api is not on PATH")
	}
	t.Parallel()
	a := startAutomated(t)
	for _, step := range []func(*testing.T){a.react, a.removeTheDead, a.callTheWheel, a.loseTheFrontend, a.leave} {
		if step(t); t.Failed() {
			return
		}
	}
}

func startAutomated(t *testing.T) *automated {
	a := &automated{fleet: startFleet(t), accepted: "accept", rejected: "reject"}
	if strings.Fields(run(t, "salt", "--version").ok(t))[1] >= "3008" {
		a.accepted, a.rejected = "accepted", "rejected"
	}
	dir := shortTempDir(t)
	reaction := writeFile(t, dir, "accept.sls", acceptReaction)
	users, port := writeFile(t, dir, "users", "ops:secret\n"), freePort(t)
	giveTo(t, unprivileged(t), dir)
	a.cli(t, "policy", "set", writeFile(t, t.TempDir(), "policy.yaml", masterRules)).ok(t)
	// The reactor is an engine of the main file's, which the extension must not hide.
	a.sites[0] = a.extendedSite(t, "salt1", settings{
		"engines": []settings{{"reactor": settings{}}}, "reactor": []settings{{"salt/auth": []string{reaction}}},
		"rest_cherrypy": settings{"host": "127.0.0.1", "port": port, "disable_ssl": true}, "netapi_enable_clients": []string{"wheel"},
		"external_auth": settings{"file": settings{"^filename": users, "ops": []string{"@wheel"}}},
	})
	a.api = loopback(port)
	stock := startDaemon(t, "salt-api", "salt-api", "-c", a.sites[0].dir)
	a.sites[1] = a.extendedSite(t, "salt2", settings{"timeout": 10})
	for i, s := range a.sites {
		a.events[i] = s.keyEvents(t)
	}
	waitFor(t, "the stock salt-api to listen", func() bool {
		conn, err := net.Dial("tcp", a.api)
		return err == nil && conn.Close() == nil
	}, stock)
	return a
}

// keyEvents returns a function that lists the salt/key events since.
func (m *master) keyEvents(t *testing.T) func() []string {
	t.Helper()
	heard := m.listen(t)
	return func() (events []string) {
		for stream := msgpack.NewDecoder(bytes.NewReader(heard())); ; {
			var frame struct {
				Body []byte `msgpack:"body"`
			}
			if stream.Decode(&frame) != nil {
				return events
			}
			if packed, ok := bytes.CutPrefix(frame.Body, []byte("salt/key\n\n")); ok {
				var data map[string]any
				require.NoError(t, msgpack.Unmarshal(packed, &data))
				require.Equal(t, true, data["result"])
				events = append(events, fmt.Sprint(data["id"], " ", data["act"]))
			}
		}
	}
}

// awaitEvents checks that both masters have fired these once. An event comes after all those of earlier decisions.
func (a *automated) awaitEvents(t *testing.T, want ...string) {
	t.Helper()
	for i, s := range a.sites {
		counts := map[string]int{}
		waitFor(t, fmt.Sprint(want, " on ", s.id), func() bool {
			clear(counts)
			for _, event := range a.events[i]() {
				counts[event]++
			}
			return !slices.ContainsFunc(want, func(event string) bool { return counts[event] == 0 })
		}, s.daemon, s.frontend.daemon)
		for event, count := range counts {
			assert.Equal(t, 1, count, "%s on %s", event, s.id)
		}
	}
}

// wheel calls a function through the first master's stock salt-api, and returns its result or its error as JSON.
func (a *automated) wheel(t *testing.T, function string, args settings) (text string, ok bool) {
	t.Helper()
	call, err := json.Marshal(merged(settings{"client": "wheel", "fun": "key." + function, "eauth": "file", "username": "ops", "password": "secret"}, args))
	require.NoError(t, err)
	body := run(t, "curl", "-sS", "-H", "Accept: application/json", "-H", "Content-Type: application/json", "-d", string(call), "http://"+a.api+"/run").ok(t)
	var reply struct {
		Return [1]struct {
			Data struct {
				Success bool
				Return  json.RawMessage
			}
		}
	}
	require.NoError(t, json.Unmarshal([]byte(body), &reply), body)
	return string(reply.Return[0].Data.Return), reply.Return[0].Data.Success
}

func (a *automated) wheelReturns(t *testing.T, want, function string, args settings) {
	t.Helper()
	got, ok := a.wheel(t, function, args)
	if assert.True(t, ok, "%s %v: %s", function, args, got) {
		assert.JSONEq(t, want, got, "%s %v", function, args)
	}
}

func (a *automated) wheelFails(t *testing.T, saying, function string, args settings) {
	t.Helper()
	got, ok := a.wheel(t, function, args)
	assert.False(t, ok, "%s %v: %s", function, args, got)
	assert.Contains(t, got, saying)
}

func (a *automated) react(t *testing.T) {
	s := a.sites[0]
	a.here = s.startMinion(t, "asg-1", nil)
	unwanted := s.startMinion(t, "db1", nil)
	s.awaitAnswer(t, a.here)
	waitFor(t, "db1 to be refused", func() bool { return strings.Contains(a.cli(t, "show", "db1").stdout, "no rule lets") }, unwanted.daemon)
	unwanted.kill(t)
	assert.Equal(t, map[string]string{"asg-1": "accepted", "db1": "pending"}, a.states(t))
	a.wheelReturns(t, fmt.Sprintf(`{"minions_pre": {"db1": %q}}`, unwanted.fingerprint(t)), "finger", settings{"match": "db*"})
	a.awaitEvents(t, "asg-1 "+a.accepted)
}

func (a *automated) removeTheDead(t *testing.T) {
	a.there = a.sites[1].startMinion(t, "asg-2", nil)
	writeFile(t, a.sites[1].pki(), "minions_pre/asg-dead", fleettest.SaltKey(t, 1))
	a.awaitPending(t, 3, a.there.daemon)
	a.cli(t, "accept", "asg-2", "asg-dead", "--wait").ok(t)
	a.sites[1].awaitAnswer(t, a.there)

	r := run(t, "salt-run", "-c", a.sites[0].dir, "manage.down", "removekeys=True", "timeout=10", "gather_job_timeout=1")
	r.fails(t, "carried out only for asg-dead")
	assert.Contains(t, r.stdout, "salt2.example.test")
	assert.Equal(t, map[string]string{"asg-1": "accepted", "asg-2": "accepted", "db1": "pending"}, a.states(t))
	a.awaitEvents(t, "asg-dead delete")
	for _, s := range a.sites {
		assert.NoFileExists(t, s.pki("minions", "asg-dead"))
	}
}

func (a *automated) callTheWheel(t *testing.T) {
	s := a.sites[0]
	for i, id := range []string{"asg-3", "asg-4", "asg-[5]"} {
		writeFile(t, s.pki(), "minions_pre/"+id, fleettest.SaltKey(t, 2+i))
	}
	a.wheelReturns(t, `{"minions_pre": ["asg-3", "asg-4", "asg-[5]", "db1"]}`, "list", settings{"match": "pre"})
	a.wheelReturns(t, `{"minions_rejected": ["asg-4"]}`, "reject", settings{"match": "asg-4"})
	a.wheelReturns(t, `{}`, "delete_dict", settings{"match": settings{"minions_pre": []string{"asg-[5]"}}})
	a.wheelFails(t, "carried out only for asg-3", "accept", settings{"match": "asg-3,db1"})
	a.wheelFails(t, "revoked or rejected", "accept", settings{"match": "asg-4", "include_rejected": true})
	a.wheelFails(t, "no rule lets", "delete", settings{"match": "db1"})
	a.wheelReturns(t, `{}`, "accept", settings{"match": "nobody"})
	a.wheelReturns(t, `{"minions": ["asg-3"], "minions_rejected": ["asg-4"]}`, "name_match", settings{"match": "asg-[34]"})

	var pair struct{ Pub, Priv string }
	text, _ := a.wheel(t, "gen_accept", settings{"id_": "asg-6"})
	require.NoError(t, json.Unmarshal([]byte(text), &pair), text)
	assert.Contains(t, pair.Priv, "PRIVATE KEY")
	assert.Equal(t, strings.TrimSpace(pair.Pub), strings.TrimSpace(readFile(t, s.pki("minions", "asg-6"))))
	a.wheelReturns(t, `{}`, "gen_accept", settings{"id_": "asg-6"})

	var all map[string][]string
	text, _ = a.wheel(t, "list_all", nil)
	require.NoError(t, json.Unmarshal([]byte(text), &all), text)
	assert.Contains(t, all["local"], "master_sign.pub")
	delete(all, "local")
	assert.Equal(t, map[string][]string{
		"minions": {"asg-1", "asg-2", "asg-3", "asg-6"}, "minions_pre": {"db1"}, "minions_rejected": {"asg-4"}, "minions_denied": {},
	}, all)
	text, _ = a.wheel(t, "master_key_str", nil)
	assert.Contains(t, text, "BEGIN PUBLIC KEY")
	text, _ = a.wheel(t, "finger", settings{"match": "master_sign.*"})
	assert.Regexp(t, `"local": \{"master_sign.pub": "[0-9a-f:]{95}"`, text)
	a.awaitEvents(t, "asg-4 "+a.rejected, "asg-[5] delete", "asg-3 "+a.accepted, "asg-6 "+a.accepted)
}

// leave has the master fire salt/key itself.
func (a *automated) leave(t *testing.T) {
	s := a.sites[0]
	run(t, "salt", "-c", s.dir, "--async", a.here.id, "saltutil.revoke_auth").ok(t)
	// Otherwise it would knock again, and be accepted.
	waitFor(t, "the key file to go", func() bool { return !exists(s.pki("minions", a.here.id)) }, a.here.daemon)
	a.here.kill(t)
	waitFor(t, "asg-1 to be cleaned", func() bool { return a.states(t)[a.here.id] == "" }, s.frontend.daemon)
	a.cli(t, "reject", "db1").ok(t)
	a.awaitEvents(t, "asg-1 delete", "db1 "+a.rejected)
}

func (a *automated) loseTheFrontend(t *testing.T) {
	s := a.sites[0]
	s.frontend.stop(t)
	s.awaitAnswer(t, a.here)
	a.wheelFails(t, "cannot reach the frontend", "delete", settings{"match": "asg-3"})
	a.wheelReturns(t, `{"minions_rejected": ["asg-4"]}`, "list", settings{"match": "rejected"})
	a.cli(t, "revoke", "asg-3", "--no-wait").ok(t)
	s.frontend.start(t)
	a.awaitEvents(t, "asg-3 "+a.rejected)
	a.awaitEnforced(t, s.frontend)
}
