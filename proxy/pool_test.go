package proxy_test

import (
	"crypto/x509"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/proxy"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

// pooled gives a frontend a pool's token, and returns how far its clock is ahead.
func (f *frontend) pooled() *atomic.Int64 {
	f.t.Helper()
	// Its own token has reserved its name, so it takes another.
	f.name += "-pool"
	request := &pb.CreateTokenRequest{Grant: &pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "*-pool", AltNames: []string{"127.0.0.1"}}, Uses: 9}
	writeFile(f.t, f.config.TokenFile, f.authority.Token(request).Reveal())
	ahead := new(atomic.Int64)
	f.config.Name = f.name
	f.run = proxy.RunWithClock(func() time.Time { return time.Now().Add(time.Duration(ahead.Load())) }, 50*time.Millisecond)
	return ahead
}

func (f *frontend) isAwaited() bool {
	f.t.Helper()
	status, err := f.authority.Admin.Status(f.t.Context(), &pb.StatusRequest{})
	require.NoError(f.t, err)
	return slices.ContainsFunc(status.GetFrontends(), func(known *pb.FrontendStatus) bool { return known.GetName() == f.name })
}

// awaitEnd returns why a frontend has stopped by itself.
func (f *frontend) awaitEnd() error {
	f.t.Helper()
	eventually(f.t, "the frontend has ended", func() bool { return len(f.ended) > 0 })
	f.cancel()
	f.cancel = nil
	return <-f.ended
}

func TestAPoolsFrontendLeavesOnlyWithItsSaltMaster(t *testing.T) {
	t.Parallel()
	f := newFrontend(t, fleettest.StartAuthority(t), "m1")
	f.pooled()
	f.start()
	f.awaitFindings()
	f.stop()
	assert.True(t, f.isAwaited())
	assert.Equal(t, 1, f.log.count("has not stopped"))

	// A bus that it never saw open may be the wrong one.
	f.master.Stop()
	f.start()
	f.stop()
	assert.True(t, f.isAwaited())

	f.master.Start()
	f.start()
	assert.Equal(t, 1, f.log.count("joined the authority"))
	f.master.Stop()
	f.stop()
	assert.False(t, f.isAwaited())
	f.awaitFindings()
}

func TestAPoolsFrontendLeavesOnlyWithItsMirroredCompiler(t *testing.T) {
	t.Parallel()
	for name, stops := range map[string]bool{"it stops": true, "it goes on": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			a := fleettest.StartAuthority(t)
			agent, m := a.Enrol("web1"), &mirror{frontend: newPuppetFrontend(t, a)}
			m.pooled()
			m.config.PuppetSSLDir = filepath.Join(t.TempDir(), "ssl")
			m.compiler = newStandIn(t, m.config.PuppetSSLDir, m.name)
			m.compiler.set(habits{puppetServer: true, watches: true})
			m.config.PuppetProbe, m.config.PuppetReload = m.compiler.address, fmt.Sprintf("touch %q", m.compiler.signal)
			key, err := keyfile.Encode(fleettest.NewKey(t))
			require.NoError(t, err)
			m.put("private_keys/"+m.name+".pem", key)
			m.start()
			eventually(t, "the compiler runs", func() bool { return m.log.count("reloaded the compiler") > 0 && m.compiler.accepts(agent) })
			// Once this is in force, the frontend has met the compiler.
			m.awaitInForce(m.revokeAgent())
			m.awaitFindings()
			if stops {
				m.compiler.stop()
			}
			m.stop()
			assert.Equal(t, !stops, m.isAwaited())
			assert.Equal(t, stops, len(states(t, a, m.name)) == 0)
		})
	}
}

func TestAPoolsFrontendComesBackAsANewOne(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	f, agent := newPuppetFrontend(t, a), a.Enrol("web1")
	f.pooled()
	compiler := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	t.Cleanup(compiler.Close)
	f.config.PuppetUpstream = compiler.URL
	f.start()
	require.Equal(t, http.StatusOK, f.dial(agent).ask(get("/puppet/v3/catalog/web1")))
	f.stop()
	require.False(t, f.isAwaited())
	f.awaitInForce(revoke(t, a, fleettest.Names("web1")))

	// Its replica knows of neither, and its certificate has yet to end.
	a.Stop()
	f.launch()
	f.awaitLog("serves only once the authority has answered")
	assert.Empty(t, f.ready)
	a.Start()
	require.NoError(t, f.await())
	assert.Equal(t, http.StatusForbidden, f.dial(agent).ask(get("/puppet/v3/catalog/web1")))
	assert.Equal(t, 2, f.log.count("joined the authority"))

	f.stop()
	require.NoError(t, os.RemoveAll(f.config.Dir))
	f.start()
	assert.True(t, f.isAwaited())
	f.stop()
	f.config.TokenFile = ""
	require.ErrorContains(t, f.try(), "no longer in its pool")
}

func TestAPoolsFrontendStopsWithItsCertificate(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	f := newFrontend(t, a, "m1")
	ahead := f.pooled()
	f.run = proxy.RunPatiently(func() time.Time { return time.Now().Add(time.Duration(ahead.Load())) })
	f.start()
	key := fleettest.SaltKey(t, 0)
	f.enrolMinion("web1", key)
	own := func() *x509.Certificate { return fleettest.Credentials(t, f.config.Dir, pb.Role_ROLE_FRONTEND).Leaf }
	first := own()
	ahead.Store(int64(31 * time.Minute))
	eventually(t, "it is renewed", func() bool { return !own().Equal(first) })
	ahead.Store(0)

	a.Stop()
	ahead.Store(int64(2 * time.Hour))
	eventually(t, "the frontend has seen a new session key", func() bool { return !f.master.Maintain() && len(f.ended) > 0 })
	err := f.awaitEnd()
	assert.NoFileExists(t, f.pki("minions/web1"))
	require.ErrorContains(t, err, "shut every minion out")
	require.ErrorContains(t, err, "its certificate ended")
	require.ErrorContains(t, err, "its Salt master at "+filepath.Join(f.master.SockDir, "master_event_pub.ipc")+" has not stopped")

	ahead.Store(0)
	a.Start()
	f.start()
	f.awaitKey("minions/web1", key)
	f.master.Stop()
}

func TestAPoolsFrontendStopsWhenItIsRevoked(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	f := newPuppetFrontend(t, a)
	f.pooled()
	f.start()
	revoke(t, a, member(pb.Kind_KIND_FRONTEND, f.name))
	require.ErrorContains(t, f.awaitEnd(), "refuses its certificate")
	require.ErrorContains(t, f.try(), "was revoked")
}
