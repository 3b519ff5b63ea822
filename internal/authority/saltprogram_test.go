//go:build unix

package authority_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

// saltProgram is an authority whose --salt-autosign and --salt-autoreject are the files autosign and autoreject in dir.
type saltProgram struct {
	*fleettest.Authority
	t   *testing.T
	dir string
	via pb.FrontendServiceClient
}

func startSaltProgram(t *testing.T, text string, timeout time.Duration) saltProgram {
	p := saltProgram{t: t, dir: t.TempDir()}
	p.write("autosign", text)
	p.write("autoreject", "bad*\n")
	p.Authority = fleettest.StartAuthority(t, func(o *authority.Options) {
		o.SaltAutosign, o.SaltAutoreject, o.AutosignTimeout = p.path("autosign"), p.path("autoreject"), timeout
	})
	p.via = frontend(p.Authority, "fe1")
	return p
}

func (p saltProgram) path(name string) string { return filepath.Join(p.dir, name) }

func (p saltProgram) write(name, text string) {
	require.NoError(p.t, os.WriteFile(p.path(name), []byte(text), 0o700))
}

// enrol returns once the program has answered.
func (p saltProgram) enrol(id string, key int) pb.State {
	reply, err := p.via.EnrolMinion(p.t.Context(), &pb.EnrolMinionRequest{Id: id, PublicKey: fleettest.SaltKey(p.t, key)})
	require.NoError(p.t, err)
	return reply.GetState()
}

func (p saltProgram) refusal(id string) string {
	history := show(p.t, p.Authority, id).GetHistory()
	i := slices.IndexFunc(history, func(item *pb.HistoryItem) bool { return item.GetEvent().GetAction() == pb.Action_ACTION_REFUSED })
	require.NotEqual(p.t, -1, i, "%s has no refusal", id)
	return history[i].GetEvent().GetDetail()
}

const (
	inProgramsDir = "#!/bin/sh\ncd \"${0%/*}\"\n"
	// heldProgram agrees once there is a file named go.
	heldProgram = inProgramsDir + ": >\"asked.$1\"\nuntil [ -e go ]; do sleep 0.1; done\n"
)

func TestASaltPolicyProgramDecidesOnAnIDsFirstKey(t *testing.T) {
	t.Parallel()
	p := startSaltProgram(t, inProgramsDir+"cat >\"key.$1\"\n[ $# = 1 ] && [ ! -e \"no.$1\" ]\n", time.Minute)
	assert.Equal(t, pb.State_STATE_ACCEPTED, p.enrol("web $(id) 1", 1))
	input, err := os.ReadFile(p.path("key.web $(id) 1"))
	require.NoError(t, err)
	assert.Equal(t, fleettest.SaltKey(t, 1), string(input))
	assert.Equal(t, pb.State_STATE_DENIED, p.enrol("web $(id) 1", 2))

	assert.Equal(t, pb.State_STATE_REJECTED, p.enrol("bad1", 3))
	assert.Equal(t, pb.State_STATE_PENDING, p.enrol("--help", 4))
	assert.Contains(t, p.refusal("--help"), "begins with a dash")
	assert.NoFileExists(t, p.path("key.bad1"))
	assert.NoFileExists(t, p.path("key.--help"))

	p.write("no.db1", "")
	assert.Equal(t, pb.State_STATE_PENDING, p.enrol("db1", 5))
	assert.Contains(t, p.refusal("db1"), "the policy program declined")
	require.NoError(t, os.Remove(p.path("no.db1")))
	assert.Equal(t, pb.State_STATE_ACCEPTED, p.enrol("db1", 5), "it is decided afresh")

	p.write("autoreject", "(broken\n")
	assert.Equal(t, pb.State_STATE_PENDING, p.enrol("web2", 6), "that list might have rejected it")
}

func TestASlowSaltPolicyProgramIsKilled(t *testing.T) {
	t.Parallel()
	p := startSaltProgram(t, heldProgram, 50*time.Millisecond)
	assert.Equal(t, pb.State_STATE_PENDING, p.enrol("web1", 1))
	assert.Contains(t, p.refusal("web1"), "--autosign-timeout")
}

func TestOnlyWhatBeginsAsAProgramIsRun(t *testing.T) {
	t.Parallel()
	p := startSaltProgram(t, "#! the web servers\nweb1\ntrue\n", time.Minute)
	assert.Equal(t, pb.State_STATE_ACCEPTED, p.enrol("web1", 1))
	assert.Equal(t, pb.State_STATE_PENDING, p.enrol("db1", 2), "a shell would have agreed")

	p.write("autosign", "#!/bin/sh\ntrue\n")
	for mode, fix := range map[os.FileMode]string{0o600: "chmod +x", 0o770: "chmod go-w"} {
		require.NoError(t, os.Chmod(p.path("autosign"), mode))
		assert.Equal(t, pb.State_STATE_PENDING, p.enrol("true", 3), "it is neither run nor read as a list")
		status, err := p.Admin.Status(t.Context(), &pb.StatusRequest{})
		require.NoError(t, err)
		assert.Contains(t, strings.Join(strings.Fields(status.String()), " "), fix)
	}
}

func TestABatchOfOffersDoesNotWaitForTheProgram(t *testing.T) {
	t.Parallel()
	p := startSaltProgram(t, heldProgram, 5*time.Minute)
	batch := func(prefix string, count int) []*pb.OfferResult {
		request := &pb.OfferRequest{}
		for i := range count {
			request.Keys = append(request.Keys, &pb.OfferedKey{Id: fmt.Append(nil, prefix, i), Text: []byte(fleettest.SaltKey(t, i))})
		}
		reply, err := p.via.Offer(t.Context(), request)
		require.NoError(t, err)
		return reply.GetResults()
	}
	count := func(s pb.State) int { return len(list(t, p.Admin, &pb.ListRequest{States: []pb.State{s}})) }

	// While the program thinks, one of these gets a rival and the other a line in the autoreject list.
	batch("late", 2)
	require.Eventually(t, func() bool { asked, _ := filepath.Glob(p.path("asked.*")); return len(asked) == 2 }, time.Minute, 10*time.Millisecond)
	offer(t, p.via, "late0", fleettest.SaltKey(t, 7))
	p.write("autoreject", "late1\n")

	for range 2 {
		assert.False(t, slices.ContainsFunc(batch("web", 500), func(r *pb.OfferResult) bool { return r.GetRefusal() != "" }))
	}
	beyond := batch("db", 11)
	assert.Equal(t, []bool{false, true}, []bool{beyond[9].GetRetry(), beyond[10].GetRetry()}, "a key without a place stays on its master")
	p.Enrol("agent1")
	assert.Equal(t, 512, count(pb.State_STATE_PENDING))

	p.write("go", "")
	require.Eventually(t, func() bool { return count(pb.State_STATE_ACCEPTED) == 510 }, 6*time.Minute, 500*time.Millisecond)
	assert.Equal(t, []string{"late0 PENDING", "late1 PENDING"}, rows(list(t, p.Admin, &pb.ListRequest{States: []pb.State{pb.State_STATE_PENDING}})))
}
