//go:build interop && linux

package interop

import (
	"fmt"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAMasterThatHangsOrDiesIsNamedByRevokeAndDoctor(t *testing.T) {
	need(t, "salt")
	t.Parallel()
	f := startFleet(t)
	hung := startMaster(t, "master-hung", nil)
	frontend := f.addFrontend(t, "hung.example.test", "--salt-config", filepath.Join(hung.dir, "master"))
	other := f.addFrontend(t, "other.example.test")
	ids := leaveKeys(t, hung.pki(), 2)
	f.awaitPending(t, 2, frontend.daemon)
	f.cli(t, "accept", "--all", "--wait").ok(t)
	awaitDoctor := func(text string) {
		waitFor(t, "doctor to say "+text, func() bool {
			time.Sleep(time.Second) // Each look starts a process.
			return strings.Contains(f.cli(t, "doctor").stdout, text)
		}, frontend.daemon)
	}
	const healthy = "and the Salt master master-hung runs"
	awaitDoctor(healthy)

	rotations := hung.countRotations(t)
	require.NoError(t, syscall.Kill(-hung.pid, syscall.SIGSTOP))
	awaitDoctor("salt-master-hung: " + frontend.name)
	waited := f.cli(t, "revoke", ids[0], "--timeout", "10s")
	waited.fails(t, "not in force on 1 of 2 frontends")
	assert.Contains(t, waited.stderr, frontend.name+": its Salt master has not changed its session key")
	assert.Contains(t, waited.stderr, "nothing answers there")
	assert.NotContains(t, waited.stderr, other.name)
	assert.Positive(t, f.frontendStatus(t, frontend).Lag)
	awaitDoctor("salt-dropfile-stuck: " + frontend.name)

	require.NoError(t, syscall.Kill(-hung.pid, syscall.SIGCONT))
	f.cli(t, "revoke", ids[0]).ok(t)
	assert.Equal(t, 1, rotations())
	awaitDoctor(healthy)

	// The master's grandchildren are its worker and that worker's queue. The bus goes on without them.
	workers := grandchildren(t, hung.pid)
	require.NotEmpty(t, workers)
	for _, pid := range workers {
		require.NoError(t, syscall.Kill(pid, syscall.SIGSTOP))
	}
	awaitDoctor("salt-master-busy: " + frontend.name)

	hung.kill(t)
	f.cli(t, "revoke", ids[1]).fails(t, "no Salt master is running")
	hung.start(t)
	awaitDoctor(healthy)
	assert.Equal(t, frontendStatus{Name: frontend.name, Connected: true, Problems: []string{}}, f.frontendStatus(t, frontend))
}

func children(t *testing.T, parent int) (pids []int) {
	t.Helper()
	for field := range strings.FieldsSeq(readFile(t, fmt.Sprintf("/proc/%d/task/%[1]d/children", parent))) {
		pid, err := strconv.Atoi(field)
		require.NoError(t, err)
		pids = append(pids, pid)
	}
	return pids
}

func grandchildren(t *testing.T, parent int) (pids []int) {
	t.Helper()
	for _, child := range children(t, parent) {
		pids = append(pids, children(t, child)...)
	}
	return pids
}
