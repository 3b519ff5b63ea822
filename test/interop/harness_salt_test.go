//go:build interop && linux

package interop

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"net"
	"os/user"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

// settings are options of a Salt configuration file. One that is nil keeps Salt's default.
type settings map[string]any

// saltDaemon is a master or a minion that keeps all of its files in one directory.
type saltDaemon struct {
	*daemon
	role, id, dir string
}

// startSalt starts salt-master or salt-minion. Later settings override earlier ones.
func startSalt(t *testing.T, role, id string, all ...settings) saltDaemon {
	t.Helper()
	d := configureSalt(t, role, id, all...)
	d.start(t)
	return d
}

// configureSalt is startSalt without the start.
func configureSalt(t *testing.T, role, id string, all ...settings) saltDaemon {
	t.Helper()
	me, err := user.Current()
	require.NoError(t, err)
	dir := shortTempDir(t)
	config := settings{
		"id": id, "user": me.Username, "root_dir": dir,
		"pki_dir": filepath.Join(dir, "pki"), "cachedir": filepath.Join(dir, "cache"), "sock_dir": filepath.Join(dir, "sock"),
		"log_file": filepath.Join(dir, "log"), "log_level_logfile": "info",
		// These grains are slow, or ask other machines.
		"enable_fqdns_grains": false, "enable_gpu_grains": false, "metadata_server_grains": false,
	}
	for _, more := range all {
		maps.Copy(config, more)
	}
	maps.DeleteFunc(config, func(_ string, value any) bool { return value == nil })
	text, err := json.Marshal(config) // JSON is YAML.
	require.NoError(t, err)
	writeFile(t, dir, role, string(text))
	return saltDaemon{role: role, id: id, dir: dir}
}

func (d *saltDaemon) start(t *testing.T) {
	t.Helper()
	d.daemon = startDaemon(t, d.role+" "+d.id, "salt-"+d.role, "-c", d.dir, "-l", "info")
}

// logged counts how often the daemon has logged a text.
func (d saltDaemon) logged(t *testing.T, text string) int {
	t.Helper()
	return strings.Count(readFile(t, filepath.Join(d.dir, "log")), text)
}

// fingerprint is what a minion tells an admin who is about to accept it.
func (d saltDaemon) fingerprint(t *testing.T) string {
	t.Helper()
	words := strings.Fields(run(t, "salt-call", "-c", d.dir, "--local", "key.finger").ok(t))
	return words[len(words)-1]
}

// pki returns a path in pki_dir.
func (d saltDaemon) pki(parts ...string) string {
	return filepath.Join(d.dir, "pki", filepath.Join(parts...))
}

type master struct {
	saltDaemon
	host string
	port int
}

// startMaster returns once the master listens, by when it has made its pki_dir.
func startMaster(t *testing.T, id string, more settings) *master {
	t.Helper()
	m := configureMaster(t, id, "127.0.0.1", freePort(t), settings{"publish_port": freePort(t)}, more)
	m.start(t)
	return m
}

func configureMaster(t *testing.T, id, host string, port int, more ...settings) *master {
	t.Helper()
	own := settings{"interface": host, "ret_port": port, "worker_threads": 1, "loop_interval": 1}
	return &master{saltDaemon: configureSalt(t, "master", id, append([]settings{own}, more...)...), host: host, port: port}
}

// start starts the master, for the first time or again, and waits until it listens.
func (m *master) start(t *testing.T) {
	t.Helper()
	m.saltDaemon.start(t)
	waitFor(t, m.name+" to listen", func() bool {
		conn, err := net.Dial("tcp", net.JoinHostPort(m.host, strconv.Itoa(m.port)))
		return err == nil && conn.Close() == nil
	}, m.daemon)
}

// countRotations returns a function that says how often the master has changed
// its session key since. Only Salt 3006 logs that, so it searches the bus's bytes.
func (m *master) countRotations(t *testing.T) func() int {
	t.Helper()
	heard := m.listen(t)
	return func() int { return bytes.Count(heard(), []byte("rotate_aes_key")) }
}

// listen returns a function that gives all that the master's bus has carried since.
func (m *master) listen(t *testing.T) func() []byte {
	t.Helper()
	var bus net.Conn
	waitFor(t, "the event bus", func() bool {
		bus, _ = net.Dial("unix", filepath.Join(m.dir, "sock", "master_event_pub.ipc"))
		return bus != nil
	}, m.daemon)
	t.Cleanup(func() { _ = bus.Close() })
	var heard bytes.Buffer
	return func() []byte {
		require.NoError(t, bus.SetReadDeadline(time.Now().Add(100*time.Millisecond)))
		_, _ = heard.ReadFrom(bus) // The deadline ends it.
		return heard.Bytes()
	}
}

// frontendFlags put a frontend beside this master.
func (m *master) frontendFlags() []string {
	return []string{"--salt-pki-dir", m.pki(), "--salt-cache-dir", filepath.Join(m.dir, "cache"), "--salt-sock-dir", filepath.Join(m.dir, "sock"), "--salt-master-id", m.id}
}

// ping reports whether a minion answers test.ping. One that has not signed in
// yet misses the job, so callers that expect an answer retry.
func (m *master) ping(t *testing.T, id string) bool {
	t.Helper()
	return m.ask(t, id, "test.ping") == "true"
}

// ask returns a minion's answer to a job as JSON, and is retried like ping.
func (m *master) ask(t *testing.T, id string, job ...string) string {
	t.Helper()
	r := run(t, "salt", append([]string{"-c", m.dir, "-t", "5", "--static", "--out", "json", id}, job...)...)
	var answers map[string]json.RawMessage
	if json.Unmarshal([]byte(r.stdout), &answers) != nil {
		return ""
	}
	return string(answers[id])
}

// startMinion starts a minion that knocks at m every second until it is let in.
func startMinion(t *testing.T, id string, m *master, more settings) saltDaemon {
	t.Helper()
	return startSalt(t, "minion", id, m.minionSettings(), more)
}

func (m *master) minionSettings() settings {
	return settings{
		"master": m.host, "master_port": m.port, "master_tries": -1, "auth_timeout": 5,
		"acceptance_wait_time": 1, "acceptance_wait_time_max": 1, "random_reauth_delay": 1,
		"mine_enabled": false, "multiprocessing": false,
	}
}

// leaveKeys puts the keys of new minions into a pki_dir, as a master does, and returns their ids.
func leaveKeys(t *testing.T, pkiDir string, count int) []string {
	t.Helper()
	ids := make([]string, count)
	for i := range ids {
		ids[i] = fmt.Sprintf("bulk%04d", i)
		writeFile(t, pkiDir, filepath.Join("minions_pre", ids[i]), fleettest.SaltKey(t, i))
	}
	return ids
}

// awaitPending waits until that many keys wait for a decision.
func (f *fleet) awaitPending(t *testing.T, count int, daemons ...*daemon) {
	t.Helper()
	waitFor(t, fmt.Sprint(count, " pending keys"), func() bool { return len(f.list(t, "--state", "pending")) == count }, daemons...)
}

// frontendStatus is an element of the frontends in `status --json`.
type frontendStatus struct {
	Name      string
	Connected bool
	Lag       int
	Problems  []string
}

func (f *fleet) frontendStatus(t *testing.T, frontend *server) frontendStatus {
	t.Helper()
	var status struct{ Frontends []frontendStatus }
	require.NoError(t, json.Unmarshal([]byte(f.cli(t, "status", "--json").ok(t)), &status))
	i := slices.IndexFunc(status.Frontends, func(s frontendStatus) bool { return s.Name == frontend.name })
	require.NotEqual(t, -1, i, "status lacks %s", frontend.name)
	return status.Frontends[i]
}

// awaitEnforced waits until these frontends have no lag.
func (f *fleet) awaitEnforced(t *testing.T, frontends ...*server) {
	t.Helper()
	for _, frontend := range frontends {
		waitFor(t, frontend.name+" to catch up", func() bool {
			status := f.frontendStatus(t, frontend)
			return status.Connected && status.Lag == 0
		}, frontend.daemon)
	}
}
