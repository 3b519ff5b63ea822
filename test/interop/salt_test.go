//go:build interop && linux

package interop

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOneDecisionReachesEverySaltMaster(t *testing.T) {
	need(t, "salt")
	const name = "web1.example.test"
	f := startFleet(t)
	a, b := startMaster(t, "master-a", nil), startMaster(t, "master-b", nil)
	frontA := f.addFrontend(t, "a.example.test", a.frontendFlags()...)
	frontB := f.addFrontend(t, "b.example.test", b.frontendFlags()...)

	minion := startMinion(t, name, a, nil)
	var waiting []row
	waitFor(t, "the minion's key to be listed", func() bool {
		waiting = f.list(t)
		return len(waiting) > 0
	}, minion.daemon, frontA.daemon)
	require.Equal(t, []row{{name, "salt", "pending", waiting[0].Fingerprint}}, waiting)
	// The admin holds the listing against what the minion shows.
	assert.Equal(t, minion.fingerprint(t), waiting[0].Fingerprint)
	assert.NoFileExists(t, a.pki("minions", name))

	began := time.Now()
	f.cli(t, "accept", name).ok(t)
	waitFor(t, "both masters to hold the key", func() bool { return exists(a.pki("minions", name)) && exists(b.pki("minions", name)) })
	t.Logf("accept reached both masters %v after the command began", time.Since(began).Round(time.Millisecond))
	assert.Equal(t, strings.TrimSpace(readFile(t, minion.pki("minion.pub")))+"\n", readFile(t, b.pki("minions", name)))
	waitFor(t, "an answer to test.ping", func() bool { return a.ping(t, name) }, minion.daemon)

	certificate := f.enrol(t, frontA, name)
	require.False(t, frontB.revokes(t, certificate))
	began = time.Now()
	f.cli(t, "revoke", name, "--no-wait").ok(t)
	waitFor(t, "both CRLs and both masters to shut the host out", func() bool {
		return !exists(a.pki("minions", name)) && !exists(b.pki("minions", name)) &&
			frontA.revokes(t, certificate) && frontB.revokes(t, certificate)
	})
	t.Logf("revoke reached both CRLs and both masters %v after the command began", time.Since(began).Round(time.Millisecond))
	waitFor(t, "both masters to bar the id", func() bool {
		return exists(a.pki("minions_rejected", name)) && exists(b.pki("minions_rejected", name))
	})
}
