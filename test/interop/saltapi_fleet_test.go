//go:build interop && linux

package interop

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/login"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

const fleetRules = `
external_auth:
  file:
    ^filename: users
    alice: [test.ping, state.apply, '@jobs', '@manage', '@key', 'only-a': [cmd.run]]
    bob: ['@manage', 'only-a': [state.apply]]
    reactor: ['*': [state.apply]]
hooks: {deploy: {secret_file: secret}}
upstream: {urls: [%q, %q], ca_file: stock.crt, eauth: file, username: gateway, password_file: password}
`

// spread is our salt-api in front of two masters, with one minion on each and a third on both.
type spread struct {
	*gateway
	dir     string
	masters [2]site
	urls    [2]string
}

var spreadIDs = []string{"both", "only-a", "only-b"}

// The steps share their masters, which are slow to start. The last one ends a master.
func TestSaltAPIReachesTheWholeFleet(t *testing.T) {
	need(t, "salt")
	need(t, "pepper")
	if _, err := exec.LookPath("salt-api"); err != nil {
		skipLoudly(t, "salt-api is not on PATH")
	}
	s := startSpread(t)
	t.Run("each client", s.testClients)
	t.Run("a target by grains", s.testGrains)
	t.Run("a hook", s.testHook)
	t.Run("a dead minion", s.testDeadMinion)
	t.Run("a dead master", s.testDeadMaster)
}

// manualBlock returns the file that the manual shows in a block whose first line is a comment with its path.
func manualBlock(t *testing.T, path string) string {
	t.Helper()
	match := regexp.MustCompile("(?s)\n(?:# |{# )" + regexp.QuoteMeta(path) + "[^\n]*\n(.*?)```").FindStringSubmatch(readFile(t, "../../docs/salt-api.md"))
	require.NotNil(t, match, path)
	return match[1]
}

func startSpread(t *testing.T) *spread {
	dir, port, account := shortTempDir(t), freePort(t), unprivileged(t)
	s := &spread{gateway: &gateway{url: "https://" + loopback(port)}, dir: dir}
	certificate, key := filepath.Join(dir, "stock.crt"), filepath.Join(dir, "stock.key")
	run(t, "openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=stock",
		"-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key).ok(t)
	for _, name := range []string{"alice", "bob", "reactor"} {
		_, err := login.AddUser(filepath.Join(dir, "users"), name, restPassword, false)
		require.NoError(t, err)
	}
	writeFile(t, dir, "password", servicePassword)
	writeFile(t, dir, "secret", hookSecret)
	stockPorts := [2]int{freePort(t), freePort(t)}
	s.urls = [2]string{"https://" + loopback(stockPorts[0]), "https://" + loopback(stockPorts[1])}
	auth := writeFile(t, dir, "auth.yaml", fmt.Sprintf(fleetRules, s.urls[0], s.urls[1]))
	s.fleet = startFleet(t, "--key-type", "ec-p256", "--salt-api-listen", loopback(port), "--salt-api-auth", auth)
	bundle := readFile(t, s.authority.bundle)

	// The state adds a line for each run, to a file that is named after the pillar's ref.
	writeFile(t, dir, "states/site.sls", fmt.Sprintf(`{"echo {{ grains.id }} >>%s/ran-{{ pillar.ref }}": cmd.run}`, dir))
	local := strings.NewReplacer("https://ca.example.com:8000", fmt.Sprint("https://localhost:", port), "/etc/salt", dir, "PASSWORD", restPassword, "web*", "*")
	writeFile(t, dir, "fleetpki-ca.pem", bundle)
	writeFile(t, dir, "deploy.json", local.Replace(manualBlock(t, "/etc/salt/deploy.json")))
	reaction := writeFile(t, dir, "deploy.sls", local.Replace(manualBlock(t, "/srv/reactor/deploy.sls")))
	users := writeFile(t, dir, "stock-users", "gateway:"+servicePassword+"\n")
	giveTo(t, account, dir)

	// A minion looks for its masters on the same ports, so their addresses differ.
	returnPort, publishPort := freePort(t), freePort(t)
	for i, id := range []string{"master-a", "master-b"} {
		m := configureSigningMaster(t, id, fmt.Sprint("127.0.0.", i+1), returnPort, settings{
			"publish_port": publishPort, "user": account.Username, "worker_threads": 3,
			"file_roots":            settings{"base": []string{filepath.Join(dir, "states")}},
			"rest_cherrypy":         settings{"host": "127.0.0.1", "port": stockPorts[i], "ssl_crt": certificate, "ssl_key": key},
			"netapi_enable_clients": []string{"local", "local_async", "runner", "runner_async"},
			"reactor":               []settings{{"salt/netapi/hook/deploy": []string{reaction}}},
			"external_auth":         settings{"file": settings{"^filename": users, "gateway": []string{".*", "@runner"}}},
		})
		writeFile(t, m.dir, "var/log/salt/api", "") // salt-api would make it as root, and then fail to write it.
		giveTo(t, account, m.dir)
		s.masters[i] = s.startSite(t, m, "--salt-config", filepath.Join(m.dir, "master"))
		s.daemons = append(s.daemons, startDaemon(t, "salt-api "+id, "salt-api", "-c", m.dir, "-l", "info"))
	}
	a, b := s.masters[0], s.masters[1]
	for i, hosts := range [][]string{{a.host, b.host}, {a.host}, {b.host}} {
		a.startMinion(t, spreadIDs[i], settings{"master": hosts, "publish_port": publishPort, "multiprocessing": true})
	}
	s.awaitPending(t, len(spreadIDs), s.daemons...)
	s.cli(t, "accept", "--all").ok(t)
	s.awaitMinions(t)
	waitFor(t, "the upstreams", func() bool { return !strings.Contains(s.cli(t, "status", "--json").stdout, "upstream-") }, s.daemons...)
	roots := x509.NewCertPool()
	require.True(t, roots.AppendCertsFromPEM([]byte(bundle)))
	s.client = &http.Client{Timeout: patience, Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, DisableKeepAlives: true}}
	return s
}

func (s *spread) awaitMinions(t *testing.T) {
	t.Helper()
	for i, m := range s.masters {
		waitFor(t, "the minions of "+m.id, func() bool { return m.ping(t, "both") && m.ping(t, spreadIDs[i+1]) }, m.daemon)
	}
}

func (s *spread) pepper(t *testing.T, user string, args ...string) result {
	t.Helper()
	home := t.TempDir()
	writeFile(t, home, ".pepperrc", fmt.Sprintf("[main]\nSALTAPI_URL=%s\nSALTAPI_USER=%s\nSALTAPI_PASS=%s\nSALTAPI_EAUTH=file\n", s.url, user, restPassword))
	return run(t, "env", append([]string{"HOME=" + home, "SSL_CERT_FILE=" + s.authority.bundle, "salt-pepper"}, args...)...)
}

func (s *spread) apply(t *testing.T, user, ref string, flagsAndTarget ...string) result {
	t.Helper()
	return s.pepper(t, user, append(flagsAndTarget, "state.apply", "site", "queue=True", "pillar={ref: "+ref+"}")...)
}

// ran returns a minion's id for each time that it has applied the state with this ref.
func (s *spread) ran(ref string) []string {
	text, _ := os.ReadFile(filepath.Join(s.dir, "ran-"+ref)) // None may have.
	return slices.Sorted(slices.Values(strings.Fields(string(text))))
}

func returnedBy(t *testing.T, reply string) []string {
	t.Helper()
	var body struct{ Return []map[string]json.RawMessage }
	require.NoError(t, json.Unmarshal([]byte(reply), &body), reply)
	assert.NotContains(t, reply, `"missing"`)
	return slices.Sorted(maps.Keys(body.Return[0]))
}

func (s *spread) testClients(t *testing.T) {
	assert.Equal(t, spreadIDs, returnedBy(t, s.apply(t, "alice", "local", "*").ok(t)))
	assert.Equal(t, spreadIDs, returnedBy(t, s.apply(t, "alice", "batch", "--batch", "2", "*").ok(t)))
	assert.Equal(t, []string{"only-a"}, returnedBy(t, s.apply(t, "bob", "scoped", "only-a").ok(t)))
	s.apply(t, "bob", "scoped", "only-*").fails(t, "denied")

	jid, alice := anyJID.FindString(s.apply(t, "alice", "async", "--client", "local_async", "*").ok(t)), s.login(t, "alice")
	waitFor(t, "every return", func() bool {
		return slices.Equal(spreadIDs, returnedBy(t, s.send(t, "/jobs/"+jid, "", alice, http.StatusOK)))
	}, s.daemons...)
	looked := s.pepper(t, "alice", "--client", "runner", "jobs.lookup_jid", "jid="+jid).ok(t)
	polled := s.pepper(t, "alice", "--fail-if-incomplete", "--timeout", "400", "*", "test.ping").ok(t)
	for _, id := range spreadIDs {
		assert.Contains(t, looked, `"`+id+`": {`)
		assert.Contains(t, polled, id+": True")
	}
	for _, ref := range []string{"local", "batch", "async"} {
		assert.Equal(t, spreadIDs, s.ran(ref), ref)
	}
	assert.Equal(t, []string{"only-a"}, s.ran("scoped"))
	assert.JSONEq(t, `{"return": [["both", "only-a", "only-b"]]}`, s.pepper(t, "bob", "--client", "runner", "manage.up").ok(t))
}

// Neither master has the grains of the other's minion, and so expects it to answer.
func (s *spread) testGrains(t *testing.T) {
	assert.Equal(t, []string{"both"}, returnedBy(t, s.pepper(t, "alice", "-G", "id:both", "test.ping").ok(t)))
	assert.JSONEq(t, `{"return": [[]]}`, s.pepper(t, "alice", "--client", "runner", "manage.down", "removekeys=True", "tgt=id:both", "tgt_type=grain").ok(t))
}

func (s *spread) testHook(t *testing.T) {
	s.send(t, "/hook/deploy", `{"ref": "hook"}`, http.Header{"X-Gitlab-Token": {hookSecret}}, http.StatusOK)
	waitFor(t, "the reaction", func() bool { return len(s.ran("hook")) >= len(spreadIDs) }, s.daemons...)
	s.apply(t, "alice", "later", "*").ok(t)
	assert.Equal(t, spreadIDs, s.ran("hook"))
}

func (s *spread) testDeadMinion(t *testing.T) {
	// The frontend acts on the file at once, so it must be the master's before it is in place.
	key := writeFile(t, s.dir, "dead", fleettest.SaltKey(t, 0))
	giveTo(t, unprivileged(t), key)
	require.NoError(t, os.Rename(key, s.masters[0].pki("minions_pre", "dead")))
	s.awaitPending(t, 1)
	s.cli(t, "accept", "dead").ok(t)
	waitFor(t, "the key", func() bool { return exists(s.masters[1].pki("minions", "dead")) })
	assert.JSONEq(t, `{"return": [{"dead": false, "only-a": true}], "missing": ["dead"]}`, s.pepper(t, "alice", "-L", "dead,only-a", "test.ping").ok(t))
	s.pepper(t, "bob", "--client", "runner", "manage.down", "removekeys=True").fails(t, "denied")
	assert.JSONEq(t, `{"return": [["dead"]]}`, s.pepper(t, "alice", "--client", "runner", "manage.down", "removekeys=True").ok(t))
	assert.Len(t, s.list(t, "--state", "accepted"), len(spreadIDs))
	waitFor(t, "the key to go", func() bool {
		return !exists(s.masters[0].pki("minions", "dead")) && !exists(s.masters[1].pki("minions", "dead"))
	})
	// The session keys change, and the minions sign in again.
	s.awaitEnforced(t, s.masters[0].frontend, s.masters[1].frontend)
	s.awaitMinions(t)
}

func (s *spread) testDeadMaster(t *testing.T) {
	// The master dies between publishing a job and getting its return. Its salt-api lives on.
	named := "masters not reached: " + s.urls[0] + "; no answer from: only-a"
	s.pepper(t, "alice", "only-a", "cmd.run", fmt.Sprint("kill -KILL -", s.masters[0].pid), "python_shell=True").fails(t, named)
	waitFor(t, "the master to end", func() bool { return syscall.Kill(s.masters[0].pid, 0) != nil })
	s.apply(t, "alice", "half", "*").fails(t, named)
	assert.Equal(t, []string{"both", "only-b"}, s.ran("half"))
	s.pepper(t, "alice", "--client", "runner", "manage.down", "removekeys=True").fails(t, s.urls[0])
	assert.Len(t, s.list(t, "--state", "accepted"), len(spreadIDs))
	assert.Contains(t, s.pepper(t, "alice", "only-b", "test.ping").ok(t), s.urls[0])
	waitFor(t, "a finding", func() bool { return strings.Contains(s.cli(t, "status", "--json").stdout, "upstream-reply") })
	s.send(t, "/hook/deploy", `{"ref": "passed"}`, http.Header{"X-Gitlab-Token": {hookSecret}}, http.StatusOK)
	waitFor(t, "the other master's reaction", func() bool { return len(s.ran("passed")) == 2 })
}
