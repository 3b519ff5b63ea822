//go:build unix

package proxy_test

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

// awaitVerdict waits until a name is passed over for a reason, or is "gone", by its silence of a moment.
func awaitVerdict(t *testing.T, a *fleettest.Authority, name, want string, meanwhile ...func()) {
	t.Helper()
	eventually(t, name+" is judged: "+want, func() (found bool) {
		for _, do := range meanwhile {
			do()
		}
		stream, err := a.Admin.List(t.Context(), &pb.ListRequest{Pattern: name, NotSeen: durationpb.New(time.Millisecond)})
		require.NoError(t, err)
		require.NoError(t, rpc.EachPage(stream, func(page *pb.ListResponse) error {
			found = len(page.GetEntries()) > 0 && want == "gone" || len(page.GetPassedOver()) > 0 && strings.Contains(page.GetPassedOver()[0].GetUnknown(), want)
			return nil
		}))
		return found
	})
}

func awaitSighting(t *testing.T, a *fleettest.Authority, name string, after time.Time) {
	t.Helper()
	eventually(t, name+" is seen", func() bool { return show(t, a, name).GetEntries()[0].GetLastSeen().AsTime().After(after) })
}

func TestEachRequestOnALongConnectionIsASighting(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	cert := a.Enrol("web1")
	f := startFront(t, a, func(http.ResponseWriter, *http.Request) {})
	conn := f.dial(cert)
	for range 2 {
		asked := time.Now()
		require.Equal(t, http.StatusOK, conn.ask(get("/puppet/v3/node/web1")))
		awaitSighting(t, a, "web1", asked)
	}
	awaitVerdict(t, a, "web1", "gone")
	f.stop()
	awaitVerdict(t, a, "web1", "the frontend c1")
}

func TestAgentsAreUnknownBesideAMirror(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	a.Enrol("web1")
	startMirror(t, a)
	awaitVerdict(t, a, "web1", "mirror mode")
}

func TestMinionsAreSeenOnTheBus(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	f := startFrontend(t, a, "fe1")
	for i, id := range []string{"signs", "returns", "idles", "dead"} {
		f.enrolMinion(id, fleettest.SaltKey(t, i))
	}
	awaitVerdict(t, a, "dead", "presence_events")

	began, rival := time.Now(), fleettest.SaltKey(t, 9)
	list := func() { f.master.Fire("salt/presence/present", map[string]any{"present": []string{"idles"}}) }
	f.master.Fire("salt/auth", map[string]any{"id": "dead", "act": "denied", "result": false, "pub": rival})
	f.master.Fire("salt/auth", map[string]any{"id": "dead", "act": "accept", "result": true, "pub": rival})
	f.master.Fire("salt/auth", map[string]any{"id": "signs", "act": "accept", "result": true, "pub": fleettest.SaltKey(t, 0)})
	f.master.Fire("salt/job/20260101000000000000/ret/returns", map[string]any{"return": strings.Repeat("x", 1<<20)})
	list()
	for _, id := range []string{"signs", "returns", "idles"} {
		awaitSighting(t, a, id, began)
	}
	assert.Nil(t, show(t, a, "dead").GetEntries()[0].GetLastSeen())
	// It was accepted before the master began to list anyone.
	awaitVerdict(t, a, "dead", "has never been seen", list)
	awaitVerdict(t, a, "idles", "gone", func() { f.master.Fire("salt/presence/present", map[string]any{"present": []string{}}) })
	f.master.Stop()
	awaitVerdict(t, a, "dead", "event bus cannot be read")
}
