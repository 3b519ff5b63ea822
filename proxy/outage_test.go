package proxy_test

import (
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

// assertOutage checks that f serves what it knows of web1, and turns the rest away.
func assertOutage(t *testing.T, f *frontend) {
	t.Helper()
	for _, path := range []string{"/status/v1/simple", "certificate/ca", "certificate_revocation_list/ca", "certificate/web1"} {
		assert.Equal(t, http.StatusOK, f.Get(path).Status, path)
	}
	for _, reply := range []fleettest.Reply{f.Get("certificate/new1"), f.Submit("new1", fleettest.CSR(t, "new1", fleettest.NewKey(t)))} {
		assert.Equal(t, http.StatusServiceUnavailable, reply.Status)
		assert.NotEmpty(t, reply.Header.Get("Retry-After"))
		assert.NotContains(t, reply.Body, "127.0.0.1")
	}
}

func TestTheFleetOutlivesTheAuthority(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	host := a.Enrol("web1")
	f := startFrontend(t, a, "fe1")
	f.enrolMinion("old1", fleettest.SaltKey(t, 1))

	a.Stop()
	assertOutage(t, f)
	f.stop()
	logged := f.log.count("the authority is unreachable")
	writeFile(t, f.pki("minions_pre/new1"), fleettest.SaltKey(t, 2))
	f.start()
	assertOutage(t, f)
	assert.FileExists(t, f.pki("minions/old1"))
	assert.FileExists(t, f.pki("minions_pre/new1"), "the authority does not hold it yet")

	a.Start()
	revoke(t, a, fleettest.Names("web1", "old1"))
	eventually(t, "the CRL lists the certificate", func() bool { return f.Lists(host.Leaf) })
	f.awaitGone("minions/old1")
	f.awaitGone("minions_pre/new1")
	assert.Equal(t, []pb.State{pb.State_STATE_PENDING}, states(t, a, "new1"))
	f.awaitStatus("certificate/new2", http.StatusNotFound)
	assert.Equal(t, logged+1, f.log.count("the authority is unreachable"))
}

func TestAFrontendCatchesUpBeforeItIsReady(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	host, f := a.Enrol("web1"), startFrontend(t, a, "fe1")
	f.enrolMinion("old1", fleettest.SaltKey(t, 1))
	f.stop()
	clean(t, a, "web1", "old1")

	f.start()
	assert.True(t, f.Lists(host.Leaf))
	assert.NoFileExists(t, f.pki("minions/old1"))
	assert.FileExists(t, f.dropfile())
	assert.Empty(t, f.setAside("old1"), "the file was known as the frontend's own")
}

// relay passes connections on to target, and holds their bytes back while its lock is held.
func relay(t *testing.T, target string) (string, *sync.RWMutex) {
	t.Helper()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = l.Close() })
	var gate sync.RWMutex
	pass := func(from, to net.Conn) {
		defer to.Close()
		for buffer := make([]byte, 32<<10); ; {
			n, err := from.Read(buffer)
			gate.RLock()
			_, _ = to.Write(buffer[:n])
			gate.RUnlock()
			if err != nil {
				return
			}
		}
	}
	go func() {
		for near, err := l.Accept(); err == nil; near, err = l.Accept() {
			if far, err := net.Dial("tcp", target); err == nil {
				go pass(near, far)
				go pass(far, near)
			}
		}
	}()
	return l.Addr().String(), &gate
}

func TestAnAuthorityThatFallsSilent(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	a.Enrol("web1")
	f := newFrontend(t, a, "fe1")
	address, gate := relay(t, a.GRPCAddress)
	f.config.Authorities = []string{address}
	f.start()

	gate.Lock()
	assertOutage(t, f)
	gate.Unlock()
	f.awaitStatus("certificate/new1", http.StatusNotFound)
	assert.Nil(t, show(t, a, "new1"), "after one timeout, nothing more was sent")

	f.stop()
	gate.Lock()
	defer gate.Unlock()
	f.start()
	assertOutage(t, f)
}

func TestADamagedReplicaIsRebuilt(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	host, f := a.Enrol("web1"), startFrontend(t, a, "fe1")
	f.enrolMinion("minion1", fleettest.SaltKey(t, 1))
	revoke(t, a, fleettest.Names("web1"))
	path := filepath.Join(f.config.Dir, "replica.db")

	for i, damage := range []func(whole string) string{
		func(string) string { return "" },
		func(whole string) string { return strings.Repeat("?", len(whole)) },
		// One letter of a key, which leaves its record readable.
		func(whole string) string { return strings.ReplaceAll(whole, "-----\nMIIB", "-----\nMIIC") },
		func(whole string) string {
			return strings.ReplaceAll(whole, "\n\x07minion1", "\xff\xff\xff\xff\xff\xff\xff\xff\xff")
		},
	} {
		f.stop()
		writeFile(t, path, damage(readFile(t, path)))
		writeFile(t, path+".partial", "left by a kill")
		f.start()
		eventually(t, "the replica is set aside", func() bool { return f.log.count("the replica is damaged") == i+1 })
		assert.Zero(t, f.awaitEnforced())
		assert.True(t, f.Lists(host.Leaf))
		assert.FileExists(t, f.pki("minions/minion1"))
		kept, err := filepath.Glob(filepath.Join(f.config.Dir, "set-aside", "*", "replica.db"))
		require.NoError(t, err)
		assert.Len(t, kept, i+1)
	}
}

func TestAnOlderCopyOfTheReplicaIsNotServed(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"web1", "minion1"} {
		t.Run(name, func(t *testing.T) {
			a := fleettest.StartAuthority(t)
			host, f := a.Enrol("web1"), startFrontend(t, a, "fe1")
			f.enrolMinion("minion1", fleettest.SaltKey(t, 1))
			enforced := func() bool {
				_, err := os.Stat(f.pki("minions/minion1"))
				return f.Lists(host.Leaf) || err != nil
			}
			path := filepath.Join(f.config.Dir, "replica.db")
			f.stop()
			older := readFile(t, path)
			f.start()
			revoke(t, a, fleettest.Names(name))
			eventually(t, "the revocation is enforced", enforced)
			f.stop()
			a.Stop()

			writeFile(t, path, older)
			f.launch()
			f.awaitLog("older than what this frontend has served")
			f.awaitLog("the authority is unreachable")
			assert.Empty(t, f.ready)
			a.Start()
			require.NoError(t, f.await())
			assert.True(t, enforced())
		})
	}
}

func TestNothingIsMirroredWithoutAReplica(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	f := startFrontend(t, a, "fe1")
	f.enrolMinion("minion1", fleettest.SaltKey(t, 1))
	f.stop()
	a.Stop()
	require.NoError(t, os.Remove(filepath.Join(f.config.Dir, "replica.db")))

	f.launch()
	f.awaitLog("the authority is unreachable")
	assert.Empty(t, f.ready)
	a.Start()
	require.NoError(t, f.await())
	assert.FileExists(t, f.pki("minions/minion1"))
	assert.Zero(t, f.awaitEnforced())
}

func TestALogThatWentBackwardsIsNotFollowed(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	host, f := a.Enrol("web1"), startFrontend(t, a, "fe1")
	f.enrolMinion("minion1", fleettest.SaltKey(t, 1))
	store := filepath.Join(a.Dir, "store.db")
	a.Stop()
	older := readFile(t, store)
	a.Start()
	revoke(t, a, fleettest.Names("web1", "minion1"))
	f.awaitGone("minions/minion1")
	eventually(t, "the CRL lists the certificate", func() bool { return f.Lists(host.Leaf) })

	a.Stop()
	latest := readFile(t, store)
	writeFile(t, store, older)
	a.Start()
	f.awaitLog("history is not the one this frontend followed")
	assertOutage(t, f)
	assert.Contains(t, f.awaitFindings("fault frontend-history").GetFix(), "latest data back")

	// A history that has grown past the frontend's is still another one.
	f.stop()
	a.Enrol("web2")
	f.start()
	eventually(t, "it is refused again", func() bool { return f.log.count("history is not the one this frontend followed") == 2 })
	assert.True(t, f.Lists(host.Leaf))
	assert.NoFileExists(t, f.pki("minions/minion1"))

	a.Stop()
	writeFile(t, store, latest)
	a.Start()
	f.awaitStatus("certificate/web2", http.StatusNotFound)
	f.awaitEnforced()
	f.awaitFindings()
}

func TestARevokedFrontendDoesNotBlameAgents(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	a.Enrol("web1")
	f := startFrontend(t, a, "fe1")
	revoke(t, a, &pb.Selection{Targets: []*pb.Target{{Name: "fe1", Kind: pb.Kind_KIND_FRONTEND}}})
	f.awaitLog("start it with a new token")
	f.awaitStatus("/status/v1/simple", http.StatusServiceUnavailable)
	f.awaitStatus("certificate/web1", http.StatusOK)
	f.awaitStatus("certificate/unknown", http.StatusServiceUnavailable)
}

func TestMirrorLeftOutEnforcesNothing(t *testing.T) {
	a := fleettest.StartAuthority(t)
	f := startFrontend(t, a, "fe1")
	f.stop()
	whole := f.config
	f.config.SaltPKIDir, f.config.SaltCacheDir, f.config.SaltMasterID = "", "", ""
	f.start()
	f.awaitProblem("started without --salt-pki-dir")
	report, _ := f.report()
	require.NotNil(t, report.SaltRevision)
	assert.Zero(t, report.GetSaltRevision())

	f.stop()
	f.config = whole
	f.start()
	f.awaitFindings()
}
