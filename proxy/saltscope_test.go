package proxy_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func TestAMasterHoldsOnlyTheKeysInItsScope(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	top, f := startFrontend(t, a, "top"), newFrontend(t, a, "eu")
	for i, id := range []string{"eu-web", "eu-db", "us-web"} {
		top.enrolMinion(id, fleettest.SaltKey(t, i))
	}
	// The master had this key before it had a frontend.
	writeFile(t, f.pki("minions/us-web"), fleettest.SaltKey(t, 2))
	f.config.SaltKeys = []string{"eu-*"}
	f.start()
	assert.Equal(t, 1, f.awaitEnforced(), "us-web may be connected")
	assert.FileExists(t, f.pki("minions/eu-db"))
	assert.NoFileExists(t, f.pki("minions/us-web"))
	f.awaitFindings()

	f.stop()
	f.config.SaltKeys = []string{"eu-w*", "other"}
	f.start()
	assert.Equal(t, 1, f.awaitEnforced(), "eu-db has left the scope")
	assert.NoFileExists(t, f.pki("minions/eu-db"))
	assert.FileExists(t, top.pki("minions/eu-db"))
	report, _ := f.report()
	assert.Equal(t, f.config.SaltKeys, report.GetSaltMaster().GetScope())

	revoke(t, a, fleettest.Names("us-web"))
	assert.Zero(t, f.awaitEnforced(), "it is another master's minion")
	assert.NoFileExists(t, f.pki("minions_rejected/us-web"))
	revoke(t, a, fleettest.Names("eu-web"))
	assert.Equal(t, 1, f.awaitEnforced())

	// Not even a key that other masters accept can be let in locally.
	writeFile(t, f.pki("minions/eu-db"), fleettest.SaltKey(t, 1))
	f.awaitGone("minions/eu-db")
	f.awaitDropfile()
	f.awaitProblem(`"eu-db" was written locally`)
}

func TestAKeyOutsideTheScopeIsReportedAndNotOffered(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	f := newFrontend(t, a, "eu")
	f.config.SaltKeys = []string{"eu-*"}
	f.start()
	writeFile(t, f.pki("minions_pre/us-web"), fleettest.SaltKey(t, 1))
	assert.Contains(t, f.awaitFindings("warning salt-key-outside").GetCause(), "not let in: us-web;")
	f.knock("eu-web", fleettest.SaltKey(t, 2))
	assert.Empty(t, states(t, a, "us-web"))

	f.stop()
	f.config.SaltKeys = append(f.config.SaltKeys, "us-web")
	f.start()
	f.awaitGone("minions_pre/us-web")
	assert.Equal(t, []pb.State{pb.State_STATE_PENDING}, states(t, a, "us-web"))
	f.awaitFindings()
}
