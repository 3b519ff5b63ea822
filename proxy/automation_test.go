package proxy_test

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func startUnderRule(t *testing.T) *frontend {
	t.Helper()
	a := fleettest.StartAuthority(t)
	a.UsePolicy("rules: [{name: cloud, master: fe1, names: 'asg-*', may: [accept, delete]}]")
	return startFrontend(t, a, "fe1")
}

func (f *frontend) awaitStates(id string, want ...pb.State) {
	f.t.Helper()
	eventually(f.t, "the authority has the keys of "+id+" as expected", func() bool { return assert.ObjectsAreEqual(want, states(f.t, f.authority, id)) })
}

func TestKeyFilesThatOthersChangeAreRequests(t *testing.T) {
	t.Parallel()
	f := startUnderRule(t)
	for i, id := range []string{"asg-1", "asg-2"} {
		writeFile(t, f.pki("minions/"+id), fleettest.SaltKey(t, i))
		f.awaitStates(id, pb.State_STATE_ACCEPTED)
	}
	assert.Zero(t, f.awaitEnforced(), "a pre-seeded key costs no rotation")

	require.NoError(t, os.Rename(f.pki("minions/asg-2"), f.pki("minions_rejected/asg-2")))
	f.awaitStates("asg-2", pb.State_STATE_REJECTED)
	assert.Positive(t, f.awaitEnforced())
	require.NoError(t, os.Remove(f.pki("minions/asg-1")))
	f.awaitStates("asg-1")
	assert.Positive(t, f.awaitEnforced())
	assert.Zero(t, f.log.count("undid a local change"))
	assert.NoDirExists(t, f.pki("fleetpki-set-aside"))

	require.NoError(t, os.Remove(f.pki("minions_rejected/asg-2")))
	f.awaitProblem("only an admin undoes")
	f.awaitKey("minions_rejected/asg-2", fleettest.SaltKey(t, 1))
	writeFile(t, f.pki("minions/asg-1"), fleettest.SaltKey(t, 0))
	f.awaitProblem("may be from a restored pki_dir")
	f.awaitStates("asg-1", pb.State_STATE_PENDING)
	assert.NoFileExists(t, f.pki("minions/asg-1"))
}

func TestWhatNoRuleAllowsIsUndoneWithItsReason(t *testing.T) {
	t.Parallel()
	f := startUnderRule(t)
	writeFile(t, f.pki("minions/db1"), fleettest.SaltKey(t, 1))
	f.awaitProblem("`may: [accept]`")
	f.awaitStates("db1", pb.State_STATE_PENDING)
	f.awaitDropfile()
	assert.NoFileExists(t, f.pki("minions/db1"))

	accept(t, f.authority, fleettest.Names("db1"))
	f.awaitEnforced()
	require.NoError(t, os.Remove(f.pki("minions/db1")))
	f.awaitProblem("`may: [delete]`")
	f.awaitKey("minions/db1", fleettest.SaltKey(t, 1))
}

func TestAKeyThatIsPreseededInAnOutageIsAdmittedAfterIt(t *testing.T) {
	t.Parallel()
	f := startUnderRule(t)
	f.authority.Stop()
	writeFile(t, f.pki("minions/asg-1"), fleettest.SaltKey(t, 1))
	f.awaitGone("minions/asg-1")
	f.authority.Start()
	f.awaitKey("minions/asg-1", fleettest.SaltKey(t, 1))
}
