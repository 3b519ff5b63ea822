package authority_test

import (
	"crypto"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
	"github.com/fleetpki/fleetpki/test/support/pgtest"
)

func browser(a *fleettest.Authority) pb.BrowseServiceClient {
	conn, _ := a.Join(&pb.Grant{Role: pb.Role_ROLE_VIEWER, Name: "auditor"})
	return pb.NewBrowseServiceClient(conn)
}

// findHosts waits for the catalog, however long that takes to read.
func findHosts(t *testing.T, browse pb.BrowseServiceClient, r *pb.FindHostsRequest) (names []string) {
	t.Helper()
	soon(t, "the hosts are indexed", func() bool {
		reply, err := browse.FindHosts(t.Context(), r)
		if errkind.Of(err) == errkind.Unavailable {
			return false
		}
		require.NoError(t, err)
		for _, host := range reply.GetHosts() {
			names = append(names, host.GetName())
		}
		return true
	})
	return names
}

func TestTheCatalogCountsARotationAsTheCensusDoes(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	keys, via, browse := map[string]crypto.Signer{}, frontend(a, "fe1"), browser(a)
	for _, name := range []string{"behind", "gone", "ready", "silent"} {
		keys[name] = a.Enrol(name).PrivateKey.(crypto.Signer)
	}
	revokeNow(t, a, "gone")
	assert.Empty(t, findHosts(t, browse, &pb.FindHostsRequest{Unmoved: true}))
	publishNext(t, a)
	issuers := describe(t, a).GetChain().GetIssuerIds()
	old, next := issuers[0], issuers[1]
	checkIn := func(name, issuer string, held ...*pb.HeldCA) {
		_, err := via.CheckIn(t.Context(), signedBy(t, keys[name], &pb.CheckIn{Name: name, Holding: &pb.Holding{IssuerId: issuer, Cas: held}}))
		require.NoError(t, err)
	}
	// What hosts hold is not in the log, so it takes another reading.
	agree := func(want, census []string, r *pb.FindHostsRequest) {
		t.Helper()
		require.Equal(t, want, census)
		soon(t, "the catalog agrees", func() bool { return slices.Equal(want, findHosts(t, browse, r)) })
	}
	checkIn("behind", old, &pb.HeldCA{Id: old})
	checkIn("ready", old, &pb.HeldCA{Id: old}, &pb.HeldCA{Id: next})
	d := describe(t, a)
	agree([]string{"behind"}, d.GetLagging().GetNames(), &pb.FindHostsRequest{Readiness: []pb.Readiness{pb.Readiness_READINESS_LAGGING}})
	agree([]string{"silent"}, d.GetUnknown().GetNames(), &pb.FindHostsRequest{Readiness: []pb.Readiness{pb.Readiness_READINESS_UNKNOWN}})
	agree(nil, hostsAmong(d.GetOnNew()), &pb.FindHostsRequest{Unmoved: true})

	rotate(t, a, pb.Step_STEP_ACTIVATE)
	checkIn("ready", old)
	checkIn("ready", next)
	agree([]string{"behind", "silent"}, hostsAmong(describe(t, a).GetDependents()), &pb.FindHostsRequest{Unmoved: true})
}

func TestStatusFindsTheSameWithTheCatalog(t *testing.T) {
	t.Parallel()
	var now clock
	a := fleettest.StartAuthority(t, now.install, crlTTL(day))
	sign := func(name string, ttl time.Duration) {
		a.Puppet().Submit(name, fleettest.CSR(t, name, fleettest.NewKey(t)))
		outcomes(t)(a.Admin.Sign(t.Context(), &pb.SignRequest{Selection: fleettest.Names(name), Ttl: durationpb.New(ttl)}))
	}
	for name, ttl := range map[string]time.Duration{"ended": time.Hour, "ending": 10 * day, "gone": 10 * day, "sound": 100 * day} {
		sign(name, ttl)
	}
	revokeNow(t, a, "gone")
	stale := &pb.Holding{Cas: []*pb.HeldCA{{Id: ca.IssuerID(chainIn(t, a.Dir)[0]), CrlNextUpdate: timestamppb.Now()}}}
	_, err := frontend(a, "fe1").CheckIn(t.Context(), signedBy(t, a.Enrol("web1").PrivateKey.(crypto.Signer), &pb.CheckIn{Holding: stale}))
	require.NoError(t, err)
	browse := browser(a)
	now.advance(2 * time.Hour)
	// A slow count is reused for a while, so each step waits for its own.
	await := func(unrefreshed string) {
		t.Helper()
		require.EventuallyWithT(t, func(c *assert.CollectT) {
			status, err := a.Admin.Status(t.Context(), &pb.StatusRequest{})
			require.NoError(c, err)
			for code, want := range map[string]string{
				"host-expired": "1, such as ended", "host-expiry": "1, such as ending", "host-crl-expiry": "1, such as web1", "crl-unrefreshed": unrefreshed,
			} {
				assert.Regexp(c, ": "+want+"$", findingIn(status, code).GetCause())
			}
		}, 3*time.Minute, 20*time.Millisecond)
	}
	await("3, such as ended, ending, sound")
	findHosts(t, browse, &pb.FindHostsRequest{})
	sign("added", 100*day)
	await("4, such as added, ended, ending, sound")
}

// The catalog keeps each order that it is asked for.
func TestAnUnknownOrderIsRefused(t *testing.T) {
	t.Parallel()
	_, err := browser(fleettest.StartAuthority(t)).FindHosts(t.Context(), &pb.FindHostsRequest{Order: 99})
	requireKind(t, err, errkind.Invalid, "upgrade")
}

func testCatalogAtBoth(t *testing.T, server *pgtest.Server) {
	url := server.NewDatabase()
	a := fleettest.StartAuthorityOn(t, url)
	browse, signed := browser(a.StartPeer(url)), &pb.FindHostsRequest{States: []pb.State{pb.State_STATE_SIGNED}}
	a.Enrol("web1")
	assert.Equal(t, []string{"web1"}, findHosts(t, browse, signed))
	a.Enrol("web2")
	revokeNow(t, a, "web1")
	assert.Equal(t, []string{"web2"}, findHosts(t, browse, signed))
	for _, search := range []string{"WEB1", "*1"} {
		events, err := browse.FindEvents(t.Context(), &pb.FindEventsRequest{Search: search, Action: pb.Action_ACTION_REVOKED})
		require.NoError(t, err)
		assert.Len(t, events.GetItems(), 1, search)
	}
}
