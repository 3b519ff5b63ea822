package authority_test

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
	"github.com/fleetpki/fleetpki/test/support/pgtest"
)

const (
	acceptKey = pb.KeyAction_KEY_ACTION_ACCEPT
	rejectKey = pb.KeyAction_KEY_ACTION_REJECT
	deleteKey = pb.KeyAction_KEY_ACTION_DELETE

	masterRules = `rules:
  - {name: cloud, master: 'salt[12]', names: 'asg-*', may: [accept, delete]}
  - {name: lab, master: salt1, names: 'lab-*', may: [accept]}`
)

// asking returns a function that makes one request, and returns its refusal.
func asking(t *testing.T, via pb.FrontendServiceClient) func(action pb.KeyAction, id, text string) string {
	return func(action pb.KeyAction, id, text string) string {
		t.Helper()
		reply, err := via.RequestKeys(t.Context(), &pb.RequestKeysRequest{Requests: []*pb.KeyRequest{{Action: action, Id: id, PublicKey: text}}})
		require.NoError(t, err)
		return reply.GetResults()[0].GetRefusal()
	}
}

func keyStates(t *testing.T, a *fleettest.Authority, id string) (states []pb.State) {
	for _, entry := range show(t, a, id).GetEntries() {
		states = append(states, entry.GetState())
	}
	return states
}

func TestAMasterIsTakenAtItsWordOnlyWithinItsRules(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	a.UsePolicy(masterRules)
	salt1 := frontend(a, "salt1")
	ask, key := asking(t, salt1), func(n int) string { return fleettest.SaltKey(t, n) }
	accepted := []pb.State{pb.State_STATE_ACCEPTED}

	offer(t, salt1, "asg-1", key(1))
	offer(t, salt1, "db1", key(2))
	assert.Contains(t, asking(t, frontend(a, "salt3"))(acceptKey, "asg-1", ""), "no rule lets the master beside salt3")
	assert.Empty(t, ask(acceptKey, "asg-1", ""))
	assert.Empty(t, ask(acceptKey, "asg-1", key(1)), "it is safe to repeat")
	assert.Equal(t, accepted, keyStates(t, a, "asg-1"))
	assert.Equal(t, []string{"OFFERED", "REFUSED", "ACCEPTED"}, actions(show(t, a, "asg-1")))
	for _, action := range []pb.KeyAction{acceptKey, rejectKey, deleteKey} {
		assert.Contains(t, ask(action, "db1", ""), "no rule", action)
	}
	assert.Equal(t, []pb.State{pb.State_STATE_PENDING}, keyStates(t, a, "db1"))
	assert.Contains(t, ask(acceptKey, "asg-9", ""), "none has been offered")
	assert.Contains(t, ask(acceptKey, "asg-9", "junk"), "not a PEM public key")
	assert.Contains(t, ask(deleteKey, "asg-/", ""), "slash")
	assert.Contains(t, ask(pb.KeyAction(9), "asg-1", ""), "upgrade")

	offer(t, salt1, "asg-2", key(3))
	offer(t, salt1, "asg-2", key(4))
	assert.Contains(t, ask(acceptKey, "asg-2", ""), "conflicting keys")
	assert.Empty(t, ask(deleteKey, "asg-2", key(4)))
	assert.Empty(t, ask(acceptKey, "asg-2", ""))

	assert.Empty(t, ask(acceptKey, "lab-1", key(5)))
	assert.Contains(t, ask(acceptKey, "lab-1", key(6)), "`may: [delete]`", "to replace a key is to delete it")
	assert.Equal(t, accepted, keyStates(t, a, "lab-1"))
	assert.Empty(t, ask(acceptKey, "asg-1", key(7)))
	assert.Empty(t, ask(deleteKey, "asg-1", key(7)))
	assert.Empty(t, keyStates(t, a, "asg-1"), "the replaced key goes with it")
	history := show(t, a, "asg-1").GetHistory()
	assert.Equal(t, "by the rule cloud, for the master beside salt1", history[len(history)-1].GetEvent().GetDetail())
}

func TestAMasterCannotTouchARevokedMachine(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	a.UsePolicy(masterRules)
	ask, key := asking(t, frontend(a, "salt1")), fleettest.SaltKey(t, 1)
	require.Empty(t, ask(acceptKey, "asg-1", key))
	a.Enrol("asg-2")
	outcomes(t)(a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("asg-1", "asg-2")}))
	before := revision(t, a)

	assert.Contains(t, ask(deleteKey, "asg-1", ""), "is revoked")
	assert.Contains(t, ask(deleteKey, "asg-1", key), "is revoked")
	assert.NotEmpty(t, ask(acceptKey, "asg-1", ""))
	for _, id := range []string{"asg-1", "asg-2"} {
		assert.Contains(t, ask(acceptKey, id, key), "no master undoes")
		assert.Contains(t, ask(acceptKey, id, fleettest.SaltKey(t, 2)), "no master undoes")
	}
	assert.Equal(t, before, revision(t, a))
}

// playMaster connects a frontend whose master gives one answer to every roll call, until stop.
func playMaster(t *testing.T, via pb.FrontendServiceClient, answer *pb.RollAnswer) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	stream, err := via.Watch(ctx)
	require.NoError(t, err)
	require.NoError(t, stream.Send(&pb.WatchRequest{Report: &pb.Report{SaltMaster: &pb.SaltMasterStatus{}}}))
	var playing sync.WaitGroup
	playing.Go(func() {
		for request := (&pb.ReportSightingsRequest{}); flow.Sleep(ctx, 20*time.Millisecond); {
			reply, _ := via.ReportSightings(ctx, request)
			request.Answers = nil
			for _, call := range reply.GetRollCalls() {
				request.Answers = append(request.Answers, &pb.RollAnswer{RollCallId: call.GetId(), Alive: answer.GetAlive(), Failure: answer.GetFailure()})
			}
		}
	})
	t.Cleanup(playing.Wait)
	return cancel
}

func awaitMaster(t *testing.T, at *fleettest.Authority, name string, want bool) {
	soon(t, "the authority knows how "+name+" stands", func() bool {
		status, err := at.Admin.Status(t.Context(), &pb.StatusRequest{})
		require.NoError(t, err)
		for _, f := range status.GetFrontends() {
			if f.GetName() == name {
				return f.GetReport().GetSaltMaster() != nil && f.GetConnected() == want
			}
		}
		return false
	})
}

// checkRollCall has salt1 ask at one authority, and the other masters report to another or the same.
func checkRollCall(t *testing.T, a, b *fleettest.Authority) {
	a.UsePolicy(masterRules)
	ask := asking(t, frontend(a, "salt1"))
	for i, id := range []string{"asg-dead", "asg-live", "asg-other"} {
		require.Empty(t, ask(acceptKey, id, fleettest.SaltKey(t, i)))
	}
	frontend(b, "compiler1")
	playMaster(t, frontend(b, "salt2"), &pb.RollAnswer{Alive: []string{"asg-live"}})
	awaitMaster(t, a, "salt2", true)
	assert.Empty(t, ask(deleteKey, "asg-dead", ""))
	assert.Empty(t, keyStates(t, a, "asg-dead"))
	assert.Contains(t, ask(deleteKey, "asg-live", ""), "alive on the master beside salt2")
	assert.Contains(t, ask(rejectKey, "asg-live", ""), "alive on the master beside salt2")
	assert.Contains(t, ask(acceptKey, "asg-live", fleettest.SaltKey(t, 9)), "alive on the master beside salt2")

	stop := playMaster(t, frontend(b, "salt3"), &pb.RollAnswer{Failure: "no engine"})
	awaitMaster(t, a, "salt3", true)
	assert.Contains(t, ask(deleteKey, "asg-other", ""), "salt3 cannot find out: no engine")
	stop()
	awaitMaster(t, a, "salt3", false)
	assert.Contains(t, ask(deleteKey, "asg-other", ""), "salt3 is not connected")
	for _, id := range []string{"asg-live", "asg-other"} {
		assert.Equal(t, []pb.State{pb.State_STATE_ACCEPTED}, keyStates(t, a, id))
	}
}

func TestAMasterCannotDeleteAMinionThatMayBeAliveOnAnother(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	checkRollCall(t, a, a)
}

func testRollCallAtBoth(t *testing.T, server *pgtest.Server) {
	a, b := startPair(t, server.NewDatabase())
	checkRollCall(t, a, b)
}
