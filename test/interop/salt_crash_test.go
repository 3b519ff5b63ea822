//go:build interop && linux

package interop

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/keystore"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

// idleMaster is a frontend beside the directories of a Salt master that takes a dropfile only when it is told to.
type idleMaster struct {
	*server
	pki    string
	master *fleettest.SaltMaster
}

func (f *fleet) addIdleMaster(t *testing.T, name string) idleMaster {
	t.Helper()
	pki, cache := t.TempDir(), t.TempDir()
	master := fleettest.StartSaltMaster(t, cache)
	return idleMaster{f.addFrontend(t, name, "--salt-pki-dir", pki, "--salt-cache-dir", cache, "--salt-sock-dir", master.SockDir), pki, master}
}

func (m idleMaster) keyFiles(t *testing.T, dir string) []string {
	t.Helper()
	paths, err := filepath.Glob(filepath.Join(m.pki, dir, "*"))
	require.NoError(t, err)
	return paths
}

// requireInStep consumes dropfiles as a master would until the frontend has no
// lag, and then compares its pki_dir with the store. It returns the rotations.
func (m idleMaster) requireInStep(t *testing.T, f *fleet) (rotations int) {
	t.Helper()
	waitFor(t, m.name+" to catch up", func() bool {
		if m.master.Maintain() {
			rotations++
		}
		return f.frontendStatus(t, m.server).Lag == 0
	}, m.daemon)
	states := map[string]string{"minions": "accepted", "minions_rejected": "rejected", "minions_pre": "pending", "minions_denied": "denied"}
	onDisk := map[row]bool{}
	for _, path := range m.keyFiles(t, "minions*") {
		onDisk[row{filepath.Base(path), "salt", states[filepath.Base(filepath.Dir(path))], keystore.Fingerprint(readFile(t, path))}] = true
	}
	for _, stored := range f.list(t, "--all") {
		require.True(t, onDisk[stored], "%s lacks %v", m.name, stored)
		delete(onDisk, stored)
	}
	require.Empty(t, onDisk, "%s has keys that the store lacks", m.name)
	return rotations
}

func TestAFrontendKilledMidwayEndsEqualToTheStore(t *testing.T) {
	const keys = 1000
	f := startFleet(t)
	crashing, steady := f.addIdleMaster(t, "a.example.test"), f.addIdleMaster(t, "b.example.test")
	midway := 0
	// crash kills the frontend once it has begun to change how many files dir has.
	crash := func(dir string, from, to int) {
		waitFor(t, "a change in "+dir, func() bool { return len(crashing.keyFiles(t, dir)) != from }, crashing.daemon)
		crashing.kill(t)
		reached := len(crashing.keyFiles(t, dir))
		t.Logf("killed at %d files in %s, on the way from %d to %d", reached, dir, from, to)
		if reached != to {
			midway++
		}
	}

	leaveKeys(t, crashing.pki, keys)
	crash("minions_pre", keys, 0)
	crashing.start(t)
	f.awaitPending(t, keys, crashing.daemon)

	f.cli(t, "accept", "--all").ok(t)
	crash("minions", 0, keys)
	f.cli(t, "clean", "bulk*[05]", "--yes", "--no-wait").ok(t)
	const kept = keys * 4 / 5
	require.Len(t, f.list(t, "--state", "accepted"), kept)
	crashing.start(t)
	crashing.requireInStep(t, f)
	steady.requireInStep(t, f)

	f.cli(t, "revoke", "bulk*", "--yes", "--no-wait").ok(t)
	crash("minions", kept, 0)
	crashing.start(t)
	assert.Positive(t, crashing.requireInStep(t, f), "the rotation was lost in the crash")
	assert.Equal(t, 1, steady.requireInStep(t, f))
	assert.Len(t, crashing.keyFiles(t, "minions_rejected"), kept)
	assert.Positive(t, midway, "no kill interrupted anything")
}
