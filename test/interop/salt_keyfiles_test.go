//go:build interop && linux

package interop

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

// cloudRunner calls the two functions by which salt-cloud keeps keys, without a cloud.
const cloudRunner = `import salt.utils.cloud

def seed(name, path):
    with open(path) as pub:
        salt.utils.cloud.accept_key(__opts__["pki_dir"], pub.read(), name)

def remove(name):
    salt.utils.cloud.remove_key(__opts__["pki_dir"], name)
`

// These tools write the key files themselves, so they work without the extension.
func TestStockToolsChangeKeysUnderARule(t *testing.T) {
	need(t, "salt")
	t.Parallel()
	f, shared, account := startFleet(t), shortTempDir(t), unprivileged(t)
	writeFile(t, shared, "runners/cloudkeys.py", cloudRunner)
	m := configureMaster(t, "salt1", "127.0.0.1", freePort(t), settings{
		"publish_port": freePort(t), "user": account.Username,
		"runner_dirs": []string{filepath.Join(shared, "runners")}, "autosign_grains_dir": "/grains",
	})
	writeFile(t, m.dir, "grains/autosign_key", "sesame\n") // Salt looks under its root_dir.
	seeded := writeFile(t, shared, "seeded.pub", fleettest.SaltKey(t, 0))
	giveTo(t, account, shared)
	giveTo(t, account, m.dir)
	m.start(t)
	s := site{m, f.addFrontend(t, "salt.example.test", "--salt-config", filepath.Join(m.dir, "master"))}
	f.cli(t, "policy", "set", writeFile(t, t.TempDir(), "policy", "rules: [{name: cloud, master: salt.example.test, names: 'asg-*', may: [accept, delete]}]")).ok(t)
	await := func(id, state string) {
		t.Helper()
		waitFor(t, id+" to be "+state, func() bool { return f.states(t)[id] == state }, s.frontend.daemon, m.daemon)
	}
	drift := func() string { return strings.Join(f.frontendStatus(t, s.frontend).Problems, "\n") }
	rotations := m.countRotations(t)

	foreman := settings{"autosign_grains": []string{"autosign_key"}, "grains": settings{"autosign_key": "sesame"}}
	minion := startMinion(t, "asg-1", m, foreman)
	await("asg-1", "accepted")
	s.awaitAnswer(t, minion)
	run(t, "salt-run", "-c", m.dir, "cloudkeys.seed", "asg-2", seeded).ok(t)
	await("asg-2", "accepted")
	assert.Zero(t, rotations())

	many := []string{"asg-a", "asg-b", "asg-c", "asg-d", "asg-e", "asg-f", "db1"}
	for i, id := range many {
		f.cli(t, "accept", id, "--wait", "--public-key", writeFile(t, t.TempDir(), "pub", fleettest.SaltKey(t, i+1))).ok(t)
	}
	run(t, "salt-run", "-c", m.dir, "cloudkeys.remove", "asg-2").ok(t)
	await("asg-2", "")
	run(t, "salt-key", "-c", m.dir, "-y", "--include-accepted", "-r", "asg-a").ok(t)
	await("asg-a", "rejected")
	run(t, "salt-key", "-c", m.dir, "-y", "-d", "asg-[b-e]").ok(t)
	for _, id := range many[1:5] {
		await(id, "")
	}
	assert.Empty(t, drift())

	run(t, "salt-key", "-c", m.dir, "-y", "-d", "db1").ok(t)
	waitFor(t, "the refusal", func() bool { return strings.Contains(drift(), "`may: [delete]`") })
	assert.FileExists(t, m.pki("minions", "db1"))

	for _, id := range []string{"asg-1", "asg-f", "db1"} {
		require.NoError(t, os.Remove(m.pki("minions", id)))
	}
	waitFor(t, "the repair", func() bool { return exists(m.pki("minions", "asg-1")) && exists(m.pki("minions", "asg-f")) })
	s.awaitAnswer(t, minion)
	assert.NotContains(t, f.cli(t, "show", "asg-1").ok(t), "cleaned")

	// With its grain, the minion would be let in again within moments.
	require.NoError(t, os.Remove(filepath.Join(m.dir, "grains", "autosign_key")))
	run(t, "salt", "-c", m.dir, "--async", "asg-1", "saltutil.revoke_auth").ok(t)
	waitFor(t, "the minion to give up its key", func() bool { return strings.Contains(f.cli(t, "show", "asg-1").stdout, "cleaned") }, m.daemon)
}
