//go:build interop && linux

package interop

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestASyndicAndItsTopMasterHoldOnlyTheirOwnMinions(t *testing.T) {
	need(t, "salt")
	need(t, "syndic")
	t.Parallel()
	f, account, publishPort := startFleet(t), unprivileged(t), freePort(t)
	top := configureMaster(t, "top", "127.0.0.1", freePort(t), settings{"publish_port": publishPort, "order_masters": true, "user": account.Username})
	giveTo(t, account, top.dir)
	top.start(t)
	below := startMaster(t, "syndic-eu", settings{"syndic_master": top.host, "syndic_master_port": top.port, "acceptance_wait_time": 1})
	beside := func(m *master, keys string) *server {
		return f.addFrontend(t, m.id+".example.test", "--salt-config", filepath.Join(m.dir, "master"), "--salt-keys", keys)
	}
	topFrontend, belowFrontend := beside(top, "syndic-*"), beside(below, "*.eu")

	// A syndic lays the minion's config over its master's, so that must say where each of the two masters publishes.
	own := configureSalt(t, "minion", below.id, top.minionSettings(), settings{"sock_dir": filepath.Join(below.dir, "sock"), "root_dir": below.dir,
		"pki_dir": filepath.Join(below.dir, "syndic-pki"), "publish_port": publishPort})
	writeFile(t, below.dir, "minion", readFile(t, filepath.Join(own.dir, "minion")))
	syndic := startDaemon(t, "syndic", "salt-syndic", "-c", below.dir, "-l", "info")
	minion := startMinion(t, "web1.eu", below, nil)
	f.awaitPending(t, 2, syndic, minion.daemon)
	f.cli(t, "accept", "--all").ok(t)
	waitFor(t, "the minion to answer through the syndic", func() bool { return top.ping(t, minion.id) }, syndic, minion.daemon)
	assert.NoFileExists(t, top.pki("minions", minion.id))
	assert.JSONEq(t, `{"web1.eu": true}`, run(t, "salt", "-c", below.dir, "-t", "60", "--static", "--out", "json", "*", "test.ping").ok(t), "nobody waits for the syndic's own key")
	assert.Contains(t, f.cli(t, "list", minion.id, "--all", "--json").ok(t), `"last_seen":"2`)

	// The same minion, with its accepted key, is a stranger at the top.
	stray := configureSalt(t, "minion", minion.id, top.minionSettings())
	for _, name := range []string{"minion.pem", "minion.pub"} {
		writeFile(t, stray.pki(), name, readFile(t, minion.pki(name)))
	}
	stray.start(t)
	waitFor(t, "the stranger to be reported", func() bool {
		return strings.Contains(strings.Join(f.frontendStatus(t, topFrontend).Problems, ""), "not let in: web1.eu;")
	}, stray.daemon)
	assert.NoFileExists(t, top.pki("minions", minion.id))
	stray.kill(t)

	rotations := below.countRotations(t)
	belowFrontend.stop(t)
	belowFrontend.args[len(belowFrontend.args)-1] = "bulk*"
	belowFrontend.start(t)
	// A master that has no key publishes no job.
	leaveKeys(t, below.pki(), 1)
	f.awaitPending(t, 1, belowFrontend.daemon)
	f.cli(t, "accept", "--all").ok(t)
	f.awaitEnforced(t, belowFrontend)
	assert.Equal(t, 1, rotations())
	traces := site{below, belowFrontend}.broadcast(t)
	waitFor(t, "the minion to sign in again in vain", func() bool {
		return exists(below.pki("minions_pre", minion.id)) || exists(filepath.Join(traces, minion.id))
	}, minion.daemon)
	assert.NoFileExists(t, filepath.Join(traces, minion.id), "it has left the scope")

	f.cli(t, "revoke", below.id).ok(t)
	assert.FileExists(t, top.pki("minions_rejected", below.id))
}
