//go:build unix

package proxy_test

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

// startCompiler returns a mirror beside a running stand-in, and an agent that it accepts.
func startCompiler(t *testing.T, h habits) (*mirror, tls.Certificate) {
	t.Helper()
	a := fleettest.StartAuthority(t)
	m, agent := newMirror(t, a), a.Enrol("web1")
	m.compiler.set(h)
	m.putKey(fleettest.NewKey(t))
	m.start()
	m.expectReloads(1)
	eventually(t, "the compiler has started", func() bool { return m.compiler.accepts(agent) })
	return m, agent
}

func (m *mirror) revokeAgent() uint64 { return revoke(m.t, m.authority, fleettest.Names("web1")) }

// awaitStraggler waits as `revoke` does until its progress has a text, and fails if the change is in force first.
func (f *frontend) awaitStraggler(revision uint64, text string) *pb.Straggler {
	f.t.Helper()
	ctx, cancel := context.WithTimeout(f.t.Context(), patience)
	defer cancel()
	stream, err := f.authority.Admin.Await(ctx, &pb.AwaitRequest{Revision: revision})
	require.NoError(f.t, err)
	for {
		progress, err := stream.Recv()
		require.NoError(f.t, err, "nothing was said of %q", text)
		for _, s := range progress.GetStragglers() {
			if s.GetName() == f.name && strings.Contains(s.GetReason(), text) {
				return s
			}
		}
	}
}

func TestOnceInForceTheNextConnectionIsRefused(t *testing.T) {
	t.Parallel()
	for _, tt := range []struct {
		name    string
		habits  habits
		always  bool
		reloads int
	}{
		{name: "a web server that is slow to act", habits: habits{lag: 3 * time.Second}, reloads: 2},
		{name: "one that cuts off a handshake", habits: habits{lag: 2 * time.Second, interrupts: true}, reloads: 2},
		{name: "one without sessions", habits: habits{lag: 3 * time.Second, noSessions: true}, reloads: 2},
		{name: "one that insists on a certificate", habits: habits{lag: 2 * time.Second, needsCertificate: true}, reloads: 2},
		{name: "Puppet Server", habits: habits{puppetServer: true, watches: true}, reloads: 1},
		{name: "Puppet Server without sessions", habits: habits{puppetServer: true, watches: true, noSessions: true}, reloads: 2},
		{name: "Puppet Server with --puppet-reload-on-crl", habits: habits{puppetServer: true, watches: true}, always: true, reloads: 2},
	} {
		t.Run(tt.name, func(t *testing.T) {
			t.Parallel()
			m, agent := startCompiler(t, tt.habits)
			m.stop()
			m.config.PuppetReloadOnCRL = tt.always
			m.start()
			m.awaitInForce(m.revokeAgent())
			assert.False(t, m.compiler.accepts(agent))
			m.expectReloads(tt.reloads)
			m.awaitNoProblem()
		})
	}
}

func TestAReloadThatDoesNotTakeHoldsTheRevocationBack(t *testing.T) {
	t.Parallel()
	for _, tt := range []struct {
		code  string
		level pb.Level
		// The server starts with the first habits, and has the second when the CRL comes.
		first, then habits
		fix         string
		byHand      bool
	}{
		{"puppet-reload-ignored", finding.Fault, habits{}, habits{refuses: true}, "nginx -t", false},
		{"puppet-sessions-survive", finding.Fault, habits{keepsSessions: true}, habits{keepsSessions: true, interrupts: true}, "ssl_session_cache off", true},
		{"puppet-reload-unseen", finding.Unknown, habits{noSessions: true, noKeepAlive: true}, habits{noSessions: true, noKeepAlive: true}, "ssl_session_tickets on", false},
	} {
		t.Run(tt.code, func(t *testing.T) {
			t.Parallel()
			m, agent := startCompiler(t, tt.first)
			m.compiler.set(tt.then)
			revision := m.revokeAgent()
			assert.True(t, m.awaitStraggler(revision, tt.fix).GetBlocked())
			m.awaitFinding(tt.code, tt.level, tt.fix)

			m.compiler.set(habits{})
			if tt.byHand {
				m.compiler.reloadByHand()
			}
			m.awaitInForce(revision)
			assert.False(t, m.compiler.accepts(agent))
			m.awaitNoProblem()
		})
	}
}

func TestAServerOnOtherFilesIsReloadedOnceAndNeverCounts(t *testing.T) {
	fleettest.Slow(t)
	t.Parallel()
	m, agent := startCompiler(t, habits{})
	m.compiler.set(habits{other: &agent})
	m.compiler.reloadByHand()
	m.awaitFinding("puppet-other-files", finding.Fault, "read the files of --puppet-ssldir")
	assert.Contains(t, m.awaitStraggler(0, "shows another certificate").GetReason(), `"web1"`)

	m.compiler.set(habits{})
	m.compiler.reloadByHand()
	m.awaitNoProblem()
	assert.Equal(t, 2, strings.Count(readFile(t, m.journal), "reloaded\n"))
	m.awaitInForce(0)
}

func TestAPuppetServerWithoutItsWatcherIsReloaded(t *testing.T) {
	fleettest.Slow(t)
	t.Parallel()
	m, agent := startCompiler(t, habits{puppetServer: true})
	m.awaitInForce(m.revokeAgent())
	assert.False(t, m.compiler.accepts(agent))
	m.expectReloads(2)
	m.awaitFinding("puppet-crl-not-reread", finding.Unknown, "filesystem-watch-service")

	m.compiler.set(habits{puppetServer: true, watches: true})
	m.awaitNoProblem()
}

func TestACompilerThatReadAWrongCRLReadsItAgain(t *testing.T) {
	t.Parallel()
	for name, h := range map[string]habits{"Puppet Server": {puppetServer: true, watches: true}, "a web server": {}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			m, agent := startCompiler(t, h)
			older := m.text(crlFile)
			m.awaitInForce(m.revokeAgent())

			m.stop()
			writeFile(t, m.ssl(crlFile), older)
			m.compiler.reloadByHand()
			eventually(t, "the compiler runs on the older list", func() bool { return m.compiler.accepts(agent) })
			m.start()
			eventually(t, "it has the newer one again", func() bool { return !m.compiler.accepts(agent) })
			m.awaitNoProblem()
		})
	}
}

// swapDir puts a copy with other CRLs in the place of a directory.
func (m *mirror) swapDir(dir, crls string) (undo func()) {
	require.NoError(m.t, os.Rename(dir, dir+".good"))
	require.NoError(m.t, os.CopyFS(dir, os.DirFS(dir+".good")))
	writeFile(m.t, m.ssl(crlFile), crls)
	return func() {
		require.NoError(m.t, os.Rename(dir, dir+".bad"))
		require.NoError(m.t, os.Rename(dir+".good", dir))
	}
}

func TestACRLThatWasChangedBackUnwatchedIsReadAgain(t *testing.T) {
	t.Parallel()
	for name, swap := range map[string]func(m *mirror, older string) (undo func()){
		"the file": func(m *mirror, older string) func() {
			newer := m.text(crlFile)
			writeFile(m.t, m.ssl(crlFile), older)
			return func() {
				writeFile(m.t, m.ssl(crlFile), newer)
				require.NoError(m.t, os.Chtimes(m.ssl(crlFile), time.Time{}, time.Now().Add(-time.Hour)))
			}
		},
		"the ssldir": func(m *mirror, older string) func() { return m.swapDir(m.config.PuppetSSLDir, older) },
		"its parent": func(m *mirror, older string) func() { return m.swapDir(filepath.Dir(m.config.PuppetSSLDir), older) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			m, agent := startCompiler(t, habits{})
			older := m.text(crlFile)
			m.awaitInForce(m.revokeAgent())

			m.stop()
			undo := swap(m, older)
			m.compiler.reloadByHand()
			eventually(t, "the compiler runs on the older list", func() bool { return m.compiler.accepts(agent) })
			time.Sleep(20 * time.Millisecond) // The clock of the file system is coarse.
			undo()
			m.start()
			eventually(t, "it has the newer one again", func() bool { return !m.compiler.accepts(agent) })
		})
	}
}

func TestACompilerThatOverwritesItsCRLAsItStarts(t *testing.T) {
	fleettest.Slow(t)
	t.Parallel()
	for name, watches := range map[string]bool{"rereads it": true, "or is not reloaded for ever": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			h := habits{puppetServer: watches, watches: watches}
			m, agent := startCompiler(t, h)
			h.ownCRL = m.text(crlFile)
			m.awaitInForce(m.revokeAgent())
			m.compiler.set(h)
			m.compiler.reloadByHand()
			m.awaitProblem("an older list")
			if !watches {
				m.awaitFinding("puppet-crl-overwritten", finding.Unknown, "disable the compiler's own CA service")
				m.awaitStraggler(0, "was overwritten during the reload")
				m.compiler.set(habits{})
				m.compiler.reloadByHand()
			}
			eventually(t, "the compiler has the newer list", func() bool { return !m.compiler.accepts(agent) })
			m.awaitInForce(0)
			assert.False(t, m.compiler.accepts(agent))
			assert.Equal(t, map[bool]int{true: 1, false: 3}[watches], strings.Count(readFile(t, m.journal), "reloaded\n"))
		})
	}
}

func TestARepairDoesNotRepeatAReloadThatDidNotHelp(t *testing.T) {
	fleettest.Slow(t)
	t.Parallel()
	m, agent := startCompiler(t, habits{})
	older := m.text(crlFile)
	m.awaitInForce(m.revokeAgent())
	m.compiler.set(habits{other: &agent, ownCRL: older})
	m.compiler.reloadByHand()
	m.awaitFinding("puppet-other-files", finding.Fault, "read the files of --puppet-ssldir")

	m.compiler.set(habits{})
	m.compiler.reloadByHand()
	m.awaitInForce(0)
	assert.Equal(t, 3, strings.Count(readFile(t, m.journal), "reloaded\n"))
}

func TestACompilerThatDoesNotAnswerIsAFinding(t *testing.T) {
	t.Parallel()
	m, _ := startCompiler(t, habits{})
	m.compiler.stop()
	m.awaitFinding("puppet-compiler-down", finding.Fault, "start the compiler")
	assert.Equal(t, http.StatusOK, m.Get("/status/v1/simple").Status)

	// The address may be wrong, so the command's word is not taken.
	m.compiler.set(habits{refuses: true})
	revision := m.revokeAgent()
	m.awaitStraggler(revision, "no compiler answers")

	m.compiler.set(habits{status: http.StatusBadGateway})
	m.compiler.reloadByHand()
	m.awaitProblem("with status 502")
	m.compiler.set(habits{})
	m.awaitNoProblem()
	m.awaitInForce(revision)
}

func TestACorrectedProbeAddressBringsAReload(t *testing.T) {
	t.Parallel()
	m, _ := startCompiler(t, habits{})
	m.stop()
	m.config.PuppetProbe = fleettest.ReservePort(t)
	m.compiler.set(habits{refuses: true})
	m.start()
	revision := m.revokeAgent()
	m.awaitStraggler(revision, "no compiler answers")
	eventually(t, "the command is on record", func() bool { return m.log.count("reloaded the compiler") == 2 })

	m.stop()
	m.config.PuppetProbe = m.compiler.address
	m.start()
	m.awaitStraggler(revision, "has not reloaded")
}

func TestAListenerThatEndsNoTLSIsNotTakenForAbsent(t *testing.T) {
	t.Parallel()
	m := newMirror(t, fleettest.StartAuthority(t))
	port, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer port.Close()
	go func() {
		for conn, err := port.Accept(); err == nil; conn, err = port.Accept() {
			_ = conn.Close()
		}
	}()
	m.config.PuppetProbe = port.Addr().String()
	m.putKey(fleettest.NewKey(t))
	m.start()
	eventually(t, "the command has run", func() bool { return readFile(t, m.journal) != "" })
	time.Sleep(4 * time.Second) // Long enough for the reload to count, or to be repeated.
	m.awaitStraggler(0, "no compiler answers a TLS handshake")
	assert.Equal(t, 1, strings.Count(readFile(t, m.journal), "reloaded\n"))
}

func TestTheFrontendNeverPassesForItsCompiler(t *testing.T) {
	t.Parallel()
	m, _ := startCompiler(t, habits{})
	m.stop()
	reload := m.config.PuppetReload
	m.config.Listen, m.config.PuppetProbe, m.config.PuppetReload = m.address, m.address, ""
	m.start()
	m.awaitFinding("puppet-probe", finding.Unknown, "give --puppet-probe")
	revision := m.revokeAgent()
	assert.True(t, m.awaitStraggler(revision, "a reload of the compiler is due").GetBlocked())

	m.stop()
	m.config.PuppetProbe, m.config.PuppetReload = m.compiler.address, reload
	m.start()
	m.awaitInForce(revision)
	m.awaitNoProblem()
}

func TestAReloadByHandIsNoticed(t *testing.T) {
	t.Parallel()
	m, agent := startCompiler(t, habits{})
	m.stop()
	m.config.PuppetReload = ""
	m.start()
	revision := m.revokeAgent()
	m.awaitFinding("puppet-reload-due", finding.Fault, "reload it")
	m.compiler.set(habits{interrupts: true, keepsConnections: true})
	m.compiler.reloadByHand()
	m.awaitInForce(revision)
	assert.False(t, m.compiler.accepts(agent))
	m.awaitNoProblem()
}

func TestNoStepOfARotationPassesAReloadThatIsDue(t *testing.T) {
	t.Parallel()
	// Puppet Server's own rereading of each step's CRLs must not pass for that reload.
	m, _ := startCompiler(t, habits{puppetServer: true, watches: true})
	a := m.authority
	clean(t, a, "web1")
	m.stop()
	m.config.PuppetReload = ""
	m.start()
	step := func(step pb.Step) error {
		conn := localAdmin(t, a)
		_, err := conn.RenewIfDue(t.Context(), time.Now())
		require.NoError(t, err)
		_, err = pb.NewCAServiceClient(conn).RotateCA(t.Context(), &pb.RotateCARequest{Step: step, NoRevoke: true})
		return err
	}
	publishIssuer(t, a)

	for _, next := range []pb.Step{pb.Step_STEP_ACTIVATE, pb.Step_STEP_RETIRE} {
		eventually(t, "the due reload is all that stands in the way", func() bool {
			err := step(next)
			require.Error(t, err)
			return strings.Contains(err.Error(), "a reload of the compiler is due")
		})
		time.Sleep(3 * time.Second) // Long enough for a reread to count.
		require.ErrorContains(t, step(next), "a reload of the compiler is due")
		m.compiler.reloadByHand()
		m.awaitInForce(0)
		require.NoError(t, step(next))
	}
}

func TestCompilersTakeTurns(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	a.Enrol("web1")
	var pool []*mirror
	for _, name := range []string{"c1", "c2", "c3"} {
		m := newNamedMirror(t, a, name)
		m.putKey(fleettest.NewKey(t))
		m.start()
		pool = append(pool, m)
	}
	pool[0].awaitInForce(0)
	for _, m := range pool {
		m.compiler.set(habits{lag: 500 * time.Millisecond, downtime: 1500 * time.Millisecond})
	}

	revision := pool[0].revokeAgent()
	pool[0].awaitInForce(revision)
	slices.SortFunc(pool, func(x, y *mirror) int { return x.compiler.lastOutage()[0].Compare(y.compiler.lastOutage()[0]) })
	for i, m := range pool[1:] {
		assert.True(t, m.compiler.lastOutage()[0].After(pool[i].compiler.lastOutage()[1]), "%s went down before %s was back", m.name, pool[i].name)
	}
	_, head := pool[0].report()
	assert.Equal(t, revision, head, "the reload queue is no part of the log")
}

// occupy puts a compiler named c0 first in the queue, and returns its connection.
func occupy(t *testing.T, a *fleettest.Authority) pb.FrontendServiceClient {
	t.Helper()
	conn, _ := a.Join(&pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "c0"})
	other := pb.NewFrontendServiceClient(conn)
	csr, err := keyfile.Request(fleettest.NewKey(t))
	require.NoError(t, err)
	_, err = other.CertifyCompiler(t.Context(), &pb.CertifyCompilerRequest{Csr: csr})
	require.NoError(t, err)
	eventually(t, "c0 has the turn", func() bool {
		reply, err := other.QueueReload(t.Context(), &pb.QueueReloadRequest{})
		require.NoError(t, err)
		return len(reply.GetAhead()) == 0
	})
	return other
}

func TestAFrontendSaysThatItWaitsForItsTurn(t *testing.T) {
	t.Parallel()
	m, agent := startCompiler(t, habits{})
	other := occupy(t, m.authority)
	assert.False(t, m.awaitStraggler(m.revokeAgent(), "waits for its turn to reload, after c0").GetBlocked())
	m.awaitFinding("puppet-reload-pending", finding.Warning, "wait")
	assert.True(t, m.compiler.accepts(agent))

	_, err := other.QueueReload(t.Context(), &pb.QueueReloadRequest{Leave: true})
	require.NoError(t, err)
	m.awaitNoProblem()
	eventually(t, "the agent is refused", func() bool { return !m.compiler.accepts(agent) })
}

func TestWithoutTheAuthorityACompilerReloadsInItsSlot(t *testing.T) {
	fleettest.Slow(t)
	t.Parallel()
	m, agent := startCompiler(t, habits{})
	occupy(t, m.authority)
	m.awaitStraggler(m.revokeAgent(), "waits for its turn")
	stopped := time.Now() // The frontend may notice long before Stop returns.
	m.authority.Stop()
	m.awaitLog("the authority is unreachable")
	eventually(t, "the compiler is reloaded", func() bool { return m.log.count("reloaded the compiler") == 2 })
	assert.False(t, m.compiler.accepts(agent))
	assert.Greater(t, time.Since(stopped), 39*time.Second, "the turn under way and the slot of c0 come first")
}

func TestAFailedReloadPassesTheTurnOn(t *testing.T) {
	t.Parallel()
	a, mended := fleettest.StartAuthority(t), filepath.Join(t.TempDir(), "mended")
	broken, sound := newNamedMirror(t, a, "c1"), newNamedMirror(t, a, "c2")
	broken.config.PuppetReload = fmt.Sprintf("test -e %q || { echo not running; exit 3; }; %s", mended, broken.config.PuppetReload)
	for _, m := range []*mirror{broken, sound} {
		m.putKey(fleettest.NewKey(t))
		m.start()
		broken.awaitFinding("puppet-reload-failed", finding.Fault, "correct the command")
	}
	sound.awaitLog("reloaded the compiler")
	assert.True(t, broken.awaitStraggler(0, "exit status 3: not running").GetBlocked())

	require.NoError(t, os.WriteFile(mended, nil, 0o600))
	broken.expectReloads(1)
	broken.awaitNoProblem()
}

func TestAnUpstreamThatNoAgentAsksForIsMissedToo(t *testing.T) {
	t.Parallel()
	f := newPuppetFrontend(t, fleettest.StartAuthority(t))
	f.config.PuppetUpstream = "http://" + newStandIn(t, t.TempDir(), f.name).address
	f.start()
	f.awaitFinding("puppet-upstream-down", finding.Fault, "start it")
	assert.Equal(t, http.StatusOK, f.Get("/status/v1/simple").Status)
}
