//go:build interop && linux

package interop

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestFleetOutlivesTheAuthority(t *testing.T) {
	f := startFleet(t, "--key-type", "ec-p256")
	a, b := f.addFrontend(t, "a.example.test"), f.addFrontend(t, "b.example.test")
	web, old := f.enrol(t, a, "web1"), f.enrol(t, a, "old1")
	f.cli(t, "revoke", "old1").ok(t)
	// The revocation came last, so a replica that has it has everything.
	waitFor(t, "both replicas to catch up", func() bool { return a.revokes(t, old) && b.revokes(t, old) })
	bundle, crls := f.authority.get(t, bundlePath), f.authority.get(t, crlPath)
	require.Equal(t, http.StatusOK, a.submit(t, "waiting1").status)

	servesAlone := func(s *server) {
		t.Helper()
		assert.Equal(t, bundle, s.get(t, bundlePath))
		assert.Equal(t, crls, s.get(t, crlPath))
		assert.Equal(t, web, s.get(t, certificatePath+"web1"))
		for _, r := range []reply{s.submit(t, "new1"), s.call(t, http.MethodGet, certificatePath+"new1", "")} {
			assert.Equal(t, http.StatusServiceUnavailable, r.status, r.body)
			assert.NotEmpty(t, r.header.Get("Retry-After"))
		}
	}
	f.authority.kill(t)
	servesAlone(a)
	servesAlone(b)
	f.cli(t, "list").fails(t, f.grpc)

	a.stop(t)
	a.start(t)
	servesAlone(a)
	b.kill(t)
	b.start(t)
	servesAlone(b)

	// One frontend has to reconnect; the other is down while things change.
	b.stop(t)
	f.authority.start(t)
	began := time.Now()
	assert.Equal(t, bundle, f.authority.get(t, bundlePath))
	f.cli(t, "sign", "waiting1").ok(t)
	f.cli(t, "revoke", "web1", "--no-wait").ok(t)
	waitFor(t, "the running frontend to catch up", func() bool { return a.revokes(t, web) }, a.daemon)
	t.Logf("the running frontend caught up %v after the authority's return", time.Since(began).Round(time.Millisecond))
	b.start(t)
	waitFor(t, "the stopped frontend to catch up", func() bool { return b.revokes(t, web) }, b.daemon)

	assert.True(t, b.revokes(t, old))
	assert.Equal(t, f.enrol(t, a, "new1"), b.get(t, certificatePath+"new1"))
	f.authority.stop(t)
}

func TestANewAgentIsToldOfAnOutageInWordsThatItUnderstands(t *testing.T) {
	need(t, "puppet")
	f := startFleet(t, "--key-type", "ec-p256")
	frontend := f.addFrontend(t, "a.example.test")
	f.authority.kill(t)
	agent := newAgent(t, "new1", frontend.port, shortKey)
	if version := agent.puppet(t, "--version").ok(t); !strings.HasPrefix(version, "7.23.") {
		t.Skip("this agent would wait for the authority, as it is told to: " + version)
	}
	r := agent.bootstrap(t)
	r.fails(t, "HTTP response was 503")
	assert.NotContains(t, r.stdout+r.stderr, "Sleeping")
}
