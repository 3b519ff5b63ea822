package proxy_test

import (
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/link/blocklist"
	"github.com/fleetpki/fleetpki/internal/link/client"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func TestABlockEndsConnectionsAndOutlivesARestartWithoutTheAuthority(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	agent, other := a.Enrol("web1"), a.Enrol("web2")
	f := startFront(t, a, func(http.ResponseWriter, *http.Request) {})
	idle, bystander := f.dial(agent), f.dial(other)
	require.Equal(t, http.StatusOK, idle.ask(get("/")))
	require.Equal(t, http.StatusOK, bystander.ask(get("/")))
	a.Stop()

	require.NoError(t, blocklist.Add(datadir.Dir(f.config.Dir), "WEB1"))
	_, err := idle.replies.ReadByte()
	require.Error(t, err)
	require.NotErrorIs(t, err, os.ErrDeadlineExceeded)
	assert.Equal(t, http.StatusOK, bystander.ask(get("/")))
	f.restart()
	assert.Equal(t, http.StatusForbidden, f.dial(agent).ask(get("/")))
	assert.Equal(t, http.StatusOK, f.dial(other).ask(get("/")))

	files, err := filepath.Glob(filepath.Join(f.config.Dir, "*.block"))
	require.NoError(t, err)
	writeFile(t, files[0], "junk")
	f.awaitLog("code=block-list")
	assert.Equal(t, http.StatusForbidden, f.dial(agent).ask(get("/")), "a damaged list lifts nothing")
	f.stop()
	require.ErrorContains(t, f.try(), "is damaged")
}

func TestOnlyAnAdminEndsABlock(t *testing.T) {
	t.Parallel()
	f := startUnderRule(t)
	dir, key := datadir.Dir(f.config.Dir), fleettest.SaltKey(t, 1)
	f.enrolMinion("asg-1", key)
	f.enrolMinion("asg-2", key)
	f.enrolMinion("ASG-2", fleettest.SaltKey(t, 2))
	require.NoError(t, blocklist.Add(dir, "asg-2"))
	require.NoError(t, blocklist.Add(dir, "asg-1"))
	f.awaitKey("minions_rejected/asg-1", key)
	f.awaitGone("minions/asg-1")
	f.awaitGone("minions/asg-2")
	f.awaitDropfile()
	assert.FileExists(t, f.pki("minions/ASG-2"), "that is another machine")

	// The master's own automation deletes the minion, and takes it in again.
	conn, err := client.Open(f.config.Dir, pb.Role_ROLE_FRONTEND, f.config.Authorities)
	require.NoError(t, err)
	defer conn.Close()
	ask := func(action pb.KeyAction) {
		reply, err := pb.NewFrontendServiceClient(conn).RequestKeys(t.Context(), &pb.RequestKeysRequest{Requests: []*pb.KeyRequest{{Action: action, Id: "asg-1", PublicKey: key}}})
		require.NoError(t, err)
		require.True(t, reply.GetResults()[0].GetChanged(), reply)
	}
	ask(pb.KeyAction_KEY_ACTION_DELETE)
	f.awaitGone("minions_rejected/asg-1")
	// Once this later block shows, the list has been looked at since the deletion.
	require.NoError(t, blocklist.Add(dir, "db1"))
	f.awaitProblem("asg-1, asg-2, db1")
	ask(pb.KeyAction_KEY_ACTION_ACCEPT)
	f.awaitKey("minions_rejected/asg-1", key)

	clean(t, f.authority, "asg-1", "asg-2")
	eventually(t, "the block has ended", func() bool {
		names, err := blocklist.Names(dir)
		return err == nil && slices.Equal(names, []string{"db1"})
	})
	assert.FileExists(t, f.pki("minions/ASG-2"))
}

// awaitBlocks waits until the frontend tells of so many blocks.
func (f *frontend) awaitBlocks(count int) []*pb.BlockStatus {
	f.t.Helper()
	own := &pb.OwnStatus{}
	eventually(f.t, "the list of blocks is taken up", func() bool {
		conn, err := net.Dial("unix", datadir.Dir(f.config.Dir).StatusSocket())
		if err != nil {
			return false
		}
		defer conn.Close()
		reply, err := io.ReadAll(conn)
		return err == nil && proto.Unmarshal(reply, own) == nil && len(own.GetBlocks()) == count
	})
	return own.GetBlocks()
}

// Its name is short, since it is part of a socket's path.
func TestBlockReach(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	a.Enrol("web1")
	m := startMirror(t, a)
	require.NoError(t, blocklist.Add(datadir.Dir(m.config.Dir), "web1"))
	assert.Equal(t, pb.Reach_REACH_BEYOND, m.awaitBlocks(1)[0].GetPuppet(), "a mirrored CRL cannot be signed")

	f := startFrontend(t, a, "fe1")
	f.enrolMinion("web1", fleettest.SaltKey(t, 1))
	f.awaitEnforced()
	require.NoError(t, blocklist.Add(datadir.Dir(f.config.Dir), "web1"))
	f.awaitDropfile()
	assert.Equal(t, pb.Reach_REACH_PENDING, f.awaitBlocks(1)[0].GetSalt(), "the session key is still the old one")
	eventually(t, "the minion is cut off", func() bool {
		f.master.Maintain()
		return f.awaitBlocks(1)[0].GetSalt() == pb.Reach_REACH_IN_FORCE
	})
}

// Its name is short for the same reason.
func TestBlockEnd(t *testing.T) {
	t.Parallel()
	f := startFrontend(t, fleettest.StartAuthority(t), "fe1")
	dir, key := datadir.Dir(f.config.Dir), fleettest.SaltKey(t, 1)
	f.enrolMinion("web1", key)
	require.NoError(t, blocklist.Add(dir, "web1"))
	eventually(t, "the minion is cut off", func() bool {
		f.master.Maintain()
		return f.awaitBlocks(1)[0].GetSalt() == pb.Reach_REACH_IN_FORCE
	})

	// The key has nowhere to go back to.
	require.NoError(t, os.Remove(f.pki("minions")))
	writeFile(t, f.pki("minions"), "")
	require.NoError(t, blocklist.Remove(dir, "web1"))
	eventually(t, "the block is being lifted", func() bool { return f.awaitBlocks(1)[0].GetSalt() == pb.Reach_REACH_PENDING })
	f.awaitProblem("not in step")
	f.awaitProblem("blocked there")

	require.NoError(t, os.Remove(f.pki("minions")))
	require.NoError(t, os.MkdirAll(f.pki("minions"), 0o700))
	f.awaitBlocks(0)
	assert.Equal(t, key, readFile(t, f.pki("minions/web1")))
	assert.NoFileExists(t, f.pki("minions_rejected/web1"))
}
