//go:build linux

package proxy_test

import (
	"crypto/rand"
	"crypto/rsa"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/integrations/salt"
	"github.com/fleetpki/fleetpki/internal/salt/saltsetup"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
	"github.com/fleetpki/fleetpki/test/support/saltwiretest"
)

// startExtended gives the master a cachedir that is short enough for the path of a socket.
func startExtended(t *testing.T, a *fleettest.Authority, name string, scope ...string) *frontend {
	t.Helper()
	f := newFrontend(t, a, name)
	cacheDir, err := os.MkdirTemp("", "cache") //nolint:usetesting // That path holds the name of the test.
	require.NoError(t, err)
	t.Cleanup(func() {
		f.stop()
		_ = os.RemoveAll(cacheDir)
	})
	f.config.SaltCacheDir, f.config.SaltKeys, f.master = cacheDir, scope, fleettest.StartSaltMaster(t, cacheDir)
	f.start()
	return f
}

func (f *frontend) socket() string { return filepath.Join(f.config.SaltCacheDir, "fleetpki.sock") }

func (f *frontend) dialSocket(first string) net.Conn {
	f.t.Helper()
	conn, err := net.Dial("unix", f.socket())
	require.NoError(f.t, err)
	f.t.Cleanup(func() { _ = conn.Close() })
	_, err = fmt.Fprintln(conn, first)
	require.NoError(f.t, err)
	return conn
}

type wheelReply struct {
	Error    string
	Keys     []struct{ ID, Folder string }
	Refusals []string
}

func (f *frontend) callWheel(call string) (reply wheelReply) {
	f.t.Helper()
	require.NoError(f.t, json.NewDecoder(f.dialSocket(call)).Decode(&reply))
	return reply
}

func (f *frontend) listKeys(glob string) (keys []string) {
	f.t.Helper()
	reply := f.callWheel(fmt.Sprintf(`{"call": "keys", "globs": [%q]}`, glob))
	require.Empty(f.t, reply.Error)
	for _, key := range reply.Keys {
		keys = append(keys, key.Folder+"/"+key.ID)
	}
	return keys
}

// engine stands in for the Python one, which test/interop runs.
type engine struct {
	t *testing.T
	// alive are the minions that answer, and failure is its answer to every order.
	alive   []string
	failure string

	mu        sync.Mutex
	events    []string
	rotations int
}

func (g *engine) join(f *frontend, digest string) (leave func()) {
	g.t = f.t
	conn := f.dialSocket(fmt.Sprintf(`{"call": "engine", "digest": %q}`, digest))
	var running sync.WaitGroup
	running.Go(func() {
		for orders := json.NewDecoder(conn); ; {
			var order struct {
				Number    int
				Do        string
				Decisions []struct{ ID, Act string }
			}
			if orders.Decode(&order) != nil {
				return
			}
			g.mu.Lock()
			if g.failure == "" && order.Do == "rotate" && f.master.Maintain() {
				g.rotations++
			}
			for _, d := range order.Decisions {
				g.events = append(g.events, d.ID+" "+d.Act)
			}
			_ = json.NewEncoder(conn).Encode(map[string]any{"number": order.Number, "alive": g.alive, "error": g.failure})
			g.mu.Unlock()
		}
	})
	leave = func() {
		_ = conn.Close()
		running.Wait()
	}
	f.t.Cleanup(leave)
	return leave
}

// joinStale returns once the frontend knows of the engine, which only its finding shows.
func (g *engine) joinStale(f *frontend) (leave func()) {
	leave = g.join(f, "of another release")
	f.awaitProblem("runs another version of the extension")
	return leave
}

// awaitEvents goes by the last of them, before which any other would have come.
func (g *engine) awaitEvents(want ...string) {
	g.t.Helper()
	var got []string
	eventually(g.t, want[len(want)-1], func() bool {
		g.mu.Lock()
		defer g.mu.Unlock()
		got = slices.Clone(g.events)
		return slices.Contains(got, want[len(want)-1])
	})
	assert.Equal(g.t, want, got)
}

func TestTheExtensionsSocketIsPrivateAndComesBack(t *testing.T) {
	t.Parallel()
	f := startExtended(t, fleettest.StartAuthority(t), "fe1")
	info, err := os.Lstat(f.socket())
	require.NoError(t, err)
	assert.Equal(t, os.ModeSocket|0o600, info.Mode())
	assert.Contains(t, f.callWheel(`{"call": "sign"}`).Error, "fleetpki setup salt")
	assert.Contains(t, f.callWheel(`{"call": `).Error, "cannot read the call")

	require.NoError(t, os.Remove(f.socket()))
	eventually(t, "a new socket", func() bool {
		conn, err := net.Dial("unix", f.socket())
		return err == nil && conn.Close() == nil
	})
	f.awaitFindings()
}

func TestTheEngineRotatesForEachDecisionOfAnAdmin(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	f, g := startExtended(t, a, "fe1"), &engine{}
	g.join(f, salt.Digest())
	for i, id := range []string{"web1", "web2", "web3", "db1"} {
		f.enrolMinion(id, fleettest.SaltKey(t, i))
	}
	for i, ids := range [][]string{{"web1", "web2", "web3"}, {"db1"}} {
		revision := revoke(t, a, fleettest.Names(ids...))
		eventually(t, "the cut-off", func() bool { report, _ := f.report(); return report.GetSaltRevision() >= revision })
		g.mu.Lock()
		assert.Equal(t, i+1, g.rotations)
		g.mu.Unlock()
	}
	f.awaitFindings()
}

func TestAnEngineThatFailsIsAFaultAndTheMasterStillRotates(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	f := startExtended(t, a, "fe1")
	f.enrolMinion("web1", fleettest.SaltKey(t, 1))
	leave := (&engine{failure: "AttributeError: rotate_secrets"}).join(f, salt.Digest())
	revoke(t, a, fleettest.Names("web1"))
	f.awaitProblem("could not change the session key: AttributeError")
	assert.Equal(t, 1, f.awaitEnforced())
	leave()
	f.awaitFindings()
}

func TestEachDecisionIsAnnouncedOnceAcrossRestarts(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	other := startFrontend(t, a, "fe2")
	other.enrolMinion("web0", fleettest.SaltKey(t, 0))
	f, g := startExtended(t, a, "fe1", "web*"), &engine{}
	leave := g.joinStale(f)
	other.enrolMinion("db1", fleettest.SaltKey(t, 1))
	other.enrolMinion("web1", fleettest.SaltKey(t, 2))
	g.awaitEvents("web1 accept")
	revoke(t, a, fleettest.Names("web0"))
	g.awaitEvents("web1 accept", "web0 reject")
	leave()
	eventually(t, "the engine's going", func() bool { report, _ := f.report(); return !tellsOf(report, "another version") })

	clean(t, a, "web1")
	f.awaitReplica()
	f.restart()
	g = &engine{}
	g.joinStale(f)
	other.enrolMinion("web2", fleettest.SaltKey(t, 3))
	eventually(t, "web2", func() bool {
		g.mu.Lock()
		defer g.mu.Unlock()
		// The last order is repeated if its answer was not read, which the real engine sees through.
		g.events = slices.DeleteFunc(g.events, func(event string) bool { return event == "web0 reject" })
		return slices.Contains(g.events, "web2 accept")
	})
	g.awaitEvents("web1 delete", "web2 accept")
}

func TestWheelCallsListWaitingKeysAndAskTheAuthority(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	a.UsePolicy(`rules: [{name: cloud, master: fe1, names: ["asg-*"], may: [accept, delete]}]`)
	f, other := startExtended(t, a, "fe1"), startExtended(t, a, "fe2")
	(&engine{alive: []string{"asg-1"}}).joinStale(other)
	for i, id := range []string{"asg-1", "asg-2", "db1"} {
		writeFile(t, f.pki("minions_pre/"+id), fleettest.SaltKey(t, i))
	}
	assert.Len(t, f.callWheel(`{"call": "keys", "globs": ["asg-[12]", "db1", "db2"], "changing": true}`).Keys, 3)

	decide := func(action string) []string {
		reply := f.callWheel(fmt.Sprintf(`{"call": "decide", "requests": [{"action": %[1]q, "id": "asg-1"}, {"action": %[1]q, "id": "asg-2"}, {"action": %[1]q, "id": "db1"}]}`, action))
		require.Len(t, reply.Refusals, 3, reply.Error)
		assert.Empty(t, reply.Refusals[1])
		assert.Contains(t, reply.Refusals[2], "no rule")
		return reply.Refusals
	}
	assert.Empty(t, decide("accept")[0])
	assert.FileExists(t, f.pki("minions/asg-2"))
	assert.Contains(t, decide("delete")[0], "fe2")
	assert.NoFileExists(t, f.pki("minions/asg-2"))
	assert.Equal(t, []string{"minions/asg-1", "minions_pre/db1"}, f.listKeys("*"))

	a.Stop()
	writeFile(t, f.pki("minions_pre/late"), fleettest.SaltKey(t, 4))
	assert.ElementsMatch(t, []string{"minions/asg-1", "minions_pre/db1", "minions_pre/late"}, f.listKeys("*"))
	assert.NotEmpty(t, f.callWheel(`{"call": "decide", "requests": [{"action": "delete", "id": "asg-1"}]}`).Error)
}

func TestAMasterIsReportedAsUnprovenUntilItAnswersAndRunsItsEngine(t *testing.T) {
	t.Parallel()
	f := startExtended(t, fleettest.StartAuthority(t), "fe1")
	f.stop()
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	require.NoError(t, err)
	_, port, _ := net.SplitHostPort(saltwiretest.Start(t, saltwiretest.Config{Key: key, State: saltwiretest.Rejected}).Address)
	f.config.SaltConfig = filepath.Join(t.TempDir(), "master")
	writeFile(t, f.config.SaltConfig, fmt.Sprintf("pki_dir: %q\ncachedir: %q\ninterface: 127.0.0.1\nret_port: %s\n", f.config.SaltPKIDir, f.config.SaltCacheDir, port))
	files, err := saltsetup.Files(f.config.SaltConfig)
	require.NoError(t, err)
	for _, file := range files {
		require.NoError(t, file.Install())
	}
	f.restart()
	await := func(what string, unanswered, withoutEngine bool) {
		t.Helper()
		eventually(t, what, func() bool {
			master := f.saltMaster()
			return master != nil && master.GetUnanswered() == unanswered && master.GetWithoutEngine() == withoutEngine
		})
	}

	await("an answer", false, true)
	leave := (&engine{}).joinStale(f)
	assert.True(t, f.saltMaster().GetWithoutEngine(), "an engine of another release does not count")
	leave()
	(&engine{}).join(f, salt.Digest())
	await("the engine", false, false)
	f.master.Stop()
	await("the answer to be forgotten", true, false)
}
