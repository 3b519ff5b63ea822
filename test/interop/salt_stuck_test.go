//go:build interop && linux

package interop

import (
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A dropfile counts as stuck after 150 seconds, which this test spends beside the others.
func TestAStuckDropfileIsNamedByWaitAndStatus(t *testing.T) {
	need(t, "salt")
	t.Parallel()
	f := startFleet(t)
	hung := startMaster(t, "master-hung", nil)
	frontend := f.addFrontend(t, "hung.example.test", hung.frontendFlags()...)
	other := f.addFrontend(t, "other.example.test")
	id := leaveKeys(t, hung.pki(), 1)[0]
	f.awaitPending(t, 1, frontend.daemon)
	f.cli(t, "accept", id).ok(t)
	f.awaitEnforced(t, frontend)

	require.NoError(t, syscall.Kill(-hung.pid, syscall.SIGSTOP))
	f.cli(t, "revoke", id).ok(t)
	dropfile := filepath.Join(hung.dir, "cache", ".dfn")
	waitFor(t, "the dropfile", func() bool { return exists(dropfile) }, frontend.daemon)
	f.awaitEnforced(t, other)
	waited := f.cli(t, "revoke", id, "--wait", "--timeout", "10s")
	waited.fails(t, "not in force on 1 of 2 frontends")
	assert.Contains(t, waited.stderr, frontend.name+": its Salt master has not enforced the change")
	assert.NotContains(t, waited.stderr, other.name)
	assert.Positive(t, f.frontendStatus(t, frontend).Lag)

	waitFor(t, "status to show a problem", func() bool {
		time.Sleep(time.Second) // Each look starts a process.
		return len(f.frontendStatus(t, frontend).Problems) > 0
	}, frontend.daemon)
	assert.Contains(t, f.cli(t, "status").ok(t), frontend.name+": the Salt master has not consumed "+dropfile)

	require.NoError(t, syscall.Kill(-hung.pid, syscall.SIGCONT))
	f.cli(t, "revoke", id, "--wait").ok(t)
	waitFor(t, "the master to rotate", func() bool { return hung.rotations(t) == 1 }, hung.daemon)
	assert.Equal(t, frontendStatus{Name: frontend.name, Connected: true, Problems: []string{}}, f.frontendStatus(t, frontend))
}
