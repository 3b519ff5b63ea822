//go:build interop && linux

package interop

import (
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// extendedSite starts a master that is not root, and has the extension. Its own round
// never comes, so only the engine can change its session key.
func (f *fleet) extendedSite(t *testing.T, id string, more settings) site {
	t.Helper()
	account := unprivileged(t)
	m := configureSigningMaster(t, id, "127.0.0.1", freePort(t), merged(settings{
		"publish_port": freePort(t), "user": account.Username, "loop_interval": 3600, "worker_threads": 2,
	}, more))
	writeFile(t, m.dir, "var/log/salt/api", "") // A salt-api would make it as root, and then fail to write it.
	giveTo(t, account, m.dir)
	m.setUp(t).ok(t)
	return f.startSite(t, m, "--salt-config", filepath.Join(m.dir, "master"))
}

func merged(all ...settings) settings {
	result := settings{}
	for _, more := range all {
		maps.Copy(result, more)
	}
	return result
}

func (m *master) setUp(t *testing.T) result {
	t.Helper()
	return fleetpki(t, t.TempDir(), "setup", "salt", "--salt-config", filepath.Join(m.dir, "master"))
}

func TestTheEngineCutsOffAtOnce(t *testing.T) {
	need(t, "salt")
	t.Parallel()
	f := startFleet(t)
	s := f.extendedSite(t, "salt1", nil)
	doomed, bystander := s.startMinion(t, "web1", nil), s.startMinion(t, "db1", nil)
	ids := leaveKeys(t, s.pki(), 200)
	f.awaitPending(t, 2+len(ids), doomed.daemon, bystander.daemon)
	f.cli(t, "accept", "--all", "--wait").ok(t)
	s.awaitAnswer(t, doomed)
	s.awaitAnswer(t, bystander)
	socket, err := os.Lstat(filepath.Join(s.dir, "cache", "fleetpki.sock"))
	require.NoError(t, err)
	assert.Equal(t, os.ModeSocket|0o600, socket.Mode())
	rotations := s.countRotations(t)

	began := time.Now()
	f.cli(t, "revoke", doomed.id).ok(t)
	t.Logf("revoke took %v", time.Since(began).Round(time.Millisecond))
	traces := s.broadcast(t)
	// A job that it cannot read makes a minion sign in again.
	waitFor(t, "the job to reach both", func() bool {
		return exists(filepath.Join(traces, bystander.id)) &&
			(exists(filepath.Join(traces, doomed.id)) || doomed.logged(t, "has rejected this minion's public key") > 0)
	}, doomed.daemon, bystander.daemon)
	assert.NoFileExists(t, filepath.Join(traces, doomed.id))
	assert.Equal(t, 1, rotations())

	began = time.Now()
	f.cli(t, "revoke", "bulk*", "--yes").ok(t)
	t.Logf("revoking %d took %v", len(ids), time.Since(began).Round(time.Millisecond))
	s.awaitAnswer(t, bystander)
	assert.Equal(t, 2, rotations())
	assert.Empty(t, f.frontendStatus(t, s.frontend).Problems)
}

func TestABlockCutsOffAMinionWithoutTheAuthority(t *testing.T) {
	need(t, "salt")
	t.Parallel()
	f := startFleet(t)
	s := f.extendedSite(t, "salt1", nil)
	stolen, bystander := s.startMinion(t, "web1", nil), s.startMinion(t, "db1", nil)
	f.awaitPending(t, 2, stolen.daemon, bystander.daemon)
	f.cli(t, "accept", "--all", "--wait").ok(t)
	s.awaitAnswer(t, stolen)
	s.awaitAnswer(t, bystander)
	f.authority.kill(t)

	// The second block shows that each gets a new session key at once.
	for range 2 {
		refusals := stolen.logged(t, "has rejected this minion's public key")
		fleetpki(t, s.frontend.dir, "block", stolen.id).ok(t)
		traces := s.broadcast(t)
		waitFor(t, "the job to reach both", func() bool {
			return exists(filepath.Join(traces, bystander.id)) &&
				(exists(filepath.Join(traces, stolen.id)) || stolen.logged(t, "has rejected this minion's public key") > refusals)
		}, stolen.daemon, bystander.daemon)
		require.NoFileExists(t, filepath.Join(traces, stolen.id))
		fleetpki(t, s.frontend.dir, "unblock", stolen.id).ok(t)
		s.awaitAnswer(t, stolen)
	}
}

func TestAMasterWithABrokenExtensionServesAndIsNamed(t *testing.T) {
	need(t, "salt")
	t.Parallel()
	f := startFleet(t)
	s := f.extendedSite(t, "salt1", settings{"loop_interval": 1})
	const connected = "Connected to the fleetpki frontend"
	waitFor(t, "the engine", func() bool { return s.logged(t, connected) == 1 }, s.daemon)
	s.kill(t)
	modules, err := filepath.Glob(filepath.Join(s.dir, "fleetpki-extension", "*", "*.py"))
	require.NoError(t, err)
	require.NotEmpty(t, modules)
	for _, module := range modules {
		require.NoError(t, os.WriteFile(module, []byte("def ("), 0o644))
	}
	s.start(t)
	minion := s.startMinion(t, "web1", nil)
	f.awaitPending(t, 1, minion.daemon)
	f.cli(t, "accept", minion.id).ok(t)
	s.awaitAnswer(t, minion)
	f.cli(t, "revoke", minion.id).ok(t)
	waitFor(t, "both findings", func() bool {
		status := f.cli(t, "status", "--json").stdout
		return strings.Contains(status, "salt-extension-stale") && strings.Contains(status, "salt-extension-down")
	})

	s.setUp(t).ok(t)
	s.kill(t)
	s.start(t)
	waitFor(t, "the cure", func() bool { return s.logged(t, connected) == 2 && len(f.frontendStatus(t, s.frontend).Problems) == 0 }, s.daemon)
}
