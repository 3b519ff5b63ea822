//go:build interop && linux

package interop

import (
	"encoding/json"
	"maps"
	"net"
	"os/user"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

// settings are options of a Salt configuration file.
type settings map[string]any

// saltDaemon is a master or a minion that keeps all of its files in one directory.
type saltDaemon struct {
	*daemon
	id, dir string
}

// startSalt starts salt-master or salt-minion. Later settings override earlier ones.
func startSalt(t *testing.T, role, id string, all ...settings) saltDaemon {
	t.Helper()
	me, err := user.Current()
	require.NoError(t, err)
	dir := shortTempDir(t)
	config := settings{
		"id": id, "user": me.Username, "root_dir": dir,
		"pki_dir": filepath.Join(dir, "pki"), "cachedir": filepath.Join(dir, "cache"), "sock_dir": filepath.Join(dir, "sock"),
		// These grains are slow, or ask other machines.
		"enable_fqdns_grains": false, "enable_gpu_grains": false, "metadata_server_grains": false,
	}
	for _, more := range all {
		maps.Copy(config, more)
	}
	text, err := json.Marshal(config) // JSON is YAML.
	require.NoError(t, err)
	writeFile(t, dir, role, string(text))
	return saltDaemon{startDaemon(t, role+" "+id, "salt-"+role, "-c", dir, "-l", "info"), id, dir}
}

// pki returns a path in pki_dir.
func (d saltDaemon) pki(parts ...string) string {
	return filepath.Join(d.dir, "pki", filepath.Join(parts...))
}

type master struct {
	saltDaemon
	port int
}

// startMaster returns once the master listens, by when it has made its pki_dir.
func startMaster(t *testing.T, id string, more settings) *master {
	t.Helper()
	port := freePort(t)
	m := &master{startSalt(t, "master", id, settings{
		"interface": "127.0.0.1", "ret_port": port, "publish_port": freePort(t),
		"worker_threads": 1, "loop_interval": 1,
	}, more), port}
	waitFor(t, m.name+" to listen", func() bool {
		conn, err := net.Dial("tcp", loopback(port))
		return err == nil && conn.Close() == nil
	}, m.daemon)
	return m
}

// frontendFlags put a frontend beside this master.
func (m *master) frontendFlags() []string {
	return []string{"--salt-pki-dir", m.pki(), "--salt-cache-dir", filepath.Join(m.dir, "cache"), "--salt-master-id", m.id}
}

// ping reports whether a minion answers test.ping. One that has not signed in
// yet misses the job, so callers that expect an answer retry.
func (m *master) ping(t *testing.T, id string) bool {
	t.Helper()
	r := run(t, "salt", "-c", m.dir, "-t", "5", "--static", "--out", "json", id, "test.ping")
	var answers map[string]bool
	return json.Unmarshal([]byte(r.stdout), &answers) == nil && answers[id]
}

// startMinion starts a minion that knocks at m every second until it is let in.
func startMinion(t *testing.T, id string, m *master, more settings) saltDaemon {
	t.Helper()
	return startSalt(t, "minion", id, settings{
		"master": "127.0.0.1", "master_port": m.port, "master_tries": -1, "auth_timeout": 5,
		"acceptance_wait_time": 1, "acceptance_wait_time_max": 1, "random_reauth_delay": 1,
		"mine_enabled": false, "multiprocessing": false,
	}, more)
}
