//go:build interop && linux

package interop

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// estate is two sites. Each has a minion that gets revoked and one that does
// not, since a minion listens to one master at a time.
type estate struct {
	*fleet
	sites              [2]site
	doomed, bystanders [2]saltDaemon
}

// The steps share their masters, which are slow to start, and each builds on the last.
func TestTwoSaltMastersWithDifferentKeys(t *testing.T) {
	need(t, "salt")
	t.Parallel()
	e := startEstate(t)
	for _, step := range []func(*testing.T){e.failOver, e.cutOff, e.settleRebuiltHost, e.revokeInBulk} {
		if step(t); t.Failed() {
			return
		}
	}
}

func startEstate(t *testing.T) *estate {
	e := &estate{fleet: startFleet(t)}
	// A minion looks for its masters on the same ports, so their addresses differ.
	port, publishPort, account := freePort(t), freePort(t), unprivileged(t)
	first := configureSigningMaster(t, "master-a", "127.0.0.1", port, settings{"publish_port": publishPort})
	second := configureSigningMaster(t, "master-b", "127.0.0.2", port, settings{"publish_port": publishPort, "user": account.Username})
	giveTo(t, account, second.dir)
	a := e.startSite(t, first, first.frontendFlags()...)
	b := e.startSite(t, second, "--salt-config", filepath.Join(second.dir, "master"))
	e.sites = [2]site{a, b}

	require.Contains(t, readFile(t, fmt.Sprintf("/proc/%d/status", b.pid)), "Uid:\t"+account.Uid+"\t"+account.Uid+"\t")
	require.NotEqual(t, readFile(t, a.pki("master.pub")), readFile(t, b.pki("master.pub")))
	require.Equal(t, readFile(t, a.pki("master_sign.pub")), readFile(t, b.pki("master_sign.pub")))
	for _, s := range e.sites {
		require.NoFileExists(t, s.pki("master_sign.pem"))
	}

	e.doomed[0] = a.startMinion(t, "web1", settings{
		"master": []string{a.host, b.host}, "master_type": "failover", "publish_port": publishPort,
		"master_alive_interval": 5, "retry_dns": 0, "auth_tries": 1,
	})
	e.awaitPending(t, 1, e.doomed[0].daemon)
	e.cli(t, "accept", "web1").ok(t)
	return e
}

func (e *estate) failOver(t *testing.T) {
	a, b, minion := e.sites[0], e.sites[1], e.doomed[0]
	servedBy := func(s site) {
		s.awaitAnswer(t, minion)
		// Unlike pillar.get, this asks the master afresh.
		waitFor(t, "the pillar of "+s.id, func() bool {
			var pillar struct{ Origin string }
			return json.Unmarshal([]byte(s.ask(t, minion.id, "pillar.items")), &pillar) == nil && pillar.Origin == s.id
		}, minion.daemon)
		t.Logf("%s has its pillar from %s", minion.id, s.id)
	}
	servedBy(a)
	a.kill(t)
	servedBy(b)
	a.start(t)
	b.kill(t)
	servedBy(a)
	b.start(t)
	assert.Empty(t, e.list(t), "one decision was enough")
}

func (e *estate) cutOff(t *testing.T) {
	e.doomed[1] = e.sites[1].startMinion(t, "web2", nil)
	for i, s := range e.sites {
		e.bystanders[i] = s.startMinion(t, "db"+strconv.Itoa(i+1), nil)
	}
	e.awaitPending(t, 3, e.doomed[1].daemon, e.bystanders[0].daemon, e.bystanders[1].daemon)
	e.cli(t, "accept", "--all").ok(t)
	awaitRun := func(traces string, minion saltDaemon) {
		waitFor(t, minion.id+" to run the job", func() bool { return exists(filepath.Join(traces, minion.id)) }, minion.daemon)
	}
	// The control: until they are revoked, they run the same job.
	for i, s := range e.sites {
		s.awaitAnswer(t, e.doomed[i])
		s.awaitAnswer(t, e.bystanders[i])
		traces := s.broadcast(t)
		awaitRun(traces, e.doomed[i])
		awaitRun(traces, e.bystanders[i])
	}

	e.cli(t, "revoke", "web1", "web2", "--wait").ok(t)
	traces := [2]string{e.sites[0].broadcast(t), e.sites[1].broadcast(t)}
	for i, s := range e.sites {
		doomed := e.doomed[i]
		// A job that it cannot read makes a minion sign in again.
		waitFor(t, doomed.id+" to get the job", func() bool {
			return exists(filepath.Join(traces[i], doomed.id)) || doomed.logged(t, "has rejected this minion's public key") > 0
		}, doomed.daemon)
		awaitRun(traces[i], e.bystanders[i])
		s.awaitAnswer(t, e.bystanders[i])
	}
	for i, s := range e.sites {
		ran, err := os.ReadDir(traces[i])
		require.NoError(t, err)
		assert.Len(t, ran, 1, "only %s may run the job of %s", e.bystanders[i].id, s.id)
		e.doomed[i].kill(t)
	}
	t.Log("the revoked minions ran no job")
}

func (e *estate) settleRebuiltHost(t *testing.T) {
	a, b, old := e.sites[0], e.sites[1], e.bystanders[0]
	old.kill(t)
	rebuilt := b.startMinion(t, old.id, nil)
	waitFor(t, "the new key to be listed", func() bool { return len(e.list(t)) > 0 }, rebuilt.daemon)
	oldKey, newKey := old.fingerprint(t), rebuilt.fingerprint(t)
	listing := e.cli(t, "list").ok(t)
	assert.Contains(t, listing, "Rival keys claim "+old.id)
	assert.Regexp(t, `(?m)accepted +`+oldKey+` +seen by:? `+a.frontend.name+`$`, listing)
	assert.Regexp(t, `(?m)denied +`+newKey+` +seen by:? `+b.frontend.name+`$`, listing)

	e.cli(t, "accept", old.id, "--fingerprint", newKey).ok(t)
	b.awaitAnswer(t, rebuilt)
	e.awaitEnforced(t, a.frontend, b.frontend)
	assert.Empty(t, e.list(t), "the conflict is over")
	assert.Equal(t, []row{{old.id, "salt", "accepted", newKey}}, e.list(t, old.id, "--state", "accepted"))
	assert.Equal(t, readFile(t, b.pki("minions", old.id)), readFile(t, a.pki("minions", old.id)))
	t.Log("the rebuilt host answers")
}

func (e *estate) revokeInBulk(t *testing.T) {
	a, b := e.sites[0], e.sites[1]
	ids := leaveKeys(t, a.pki(), 200)
	e.awaitPending(t, len(ids), a.frontend.daemon)
	e.cli(t, "accept", "--all").ok(t)
	e.awaitEnforced(t, a.frontend, b.frontend)
	rotations := [2]func() int{a.countRotations(t), b.countRotations(t)}

	e.cli(t, "revoke", "bulk*", "--yes", "--wait").ok(t)
	b.awaitAnswer(t, e.bystanders[1])
	for i, s := range e.sites {
		assert.NoFileExists(t, filepath.Join(s.dir, "cache", ".dfn"))
		assert.Equal(t, 1, rotations[i](), s.id)
		for _, id := range ids {
			require.NoFileExists(t, s.pki("minions", id))
		}
	}
	assert.Empty(t, e.frontendStatus(t, a.frontend).Problems)
	assert.Empty(t, e.frontendStatus(t, b.frontend).Problems)
	assert.Regexp(t, b.frontend.name+` +master-b +yes +\S+ +yes `, e.cli(t, "status").ok(t))
}
