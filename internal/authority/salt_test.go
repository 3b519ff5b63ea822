package authority_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/keystore"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func TestRivalKeysAreNeverChosenAutomatically(t *testing.T) {
	a := fleettest.StartAuthority(t)
	first, second := fleettest.SaltKey(t, 1), fleettest.SaltKey(t, 2)
	offer(t, frontend(a, "fe1"), "web1", first)
	offer(t, frontend(a, "fe2"), "web1", second)

	entries := list(t, a.Admin, &pb.ListRequest{})
	require.Equal(t, []string{"web1 PENDING", "web1 DENIED"}, rows(entries))
	assert.True(t, entries[0].GetConflict())
	assert.Equal(t, []string{"fe2"}, entries[1].GetSeenBy())

	guess := outcomes(t)(a.Admin.Accept(t.Context(), &pb.AcceptRequest{Selection: fleettest.Names("web1")}))[0]
	assert.Equal(t, refused, guess.GetResult())
	assert.Contains(t, guess.GetMessage(), keystore.Fingerprint(second))

	settled := outcomes(t)(a.Admin.Accept(t.Context(), &pb.AcceptRequest{Selection: pinned(keystore.Fingerprint(second))}))[0]
	assert.Equal(t, keystore.Fingerprint(second), settled.GetFingerprint())
	assert.Equal(t, []string{"web1 REJECTED", "web1 ACCEPTED"}, rows(list(t, a.Admin, &pb.ListRequest{})))
	assert.Equal(t, []pb.Result{refused}, results(outcomes(t)(a.Admin.Reject(t.Context(), &pb.RejectRequest{Selection: fleettest.Names("web1")}))),
		"the rejected rival must not make the accepted key read as rejected")
}

func TestKeyIsKeptAsTextAndComparedByIdentity(t *testing.T) {
	a := fleettest.StartAuthority(t)
	via, unix := frontend(a, "fe1"), fleettest.SaltKey(t, 1)
	windows := strings.ReplaceAll(unix, "\n", "\r\n")
	offer(t, via, "win1", windows)
	before := revision(t, a)
	offer(t, via, "win1", windows)
	assert.Equal(t, before, revision(t, a), "a repeat appends nothing")
	assert.Equal(t, windows, show(t, a, "win1").GetEntries()[0].GetPem())

	offer(t, via, "win1", unix)
	assert.Equal(t, []string{"win1 PENDING"}, rows(list(t, a.Admin, &pb.ListRequest{})))
}

func TestBadOfferIsRefusedAlone(t *testing.T) {
	a := fleettest.StartAuthority(t)
	key := []byte(fleettest.SaltKey(t, 1))
	reply, err := frontend(a, "fe1").Offer(t.Context(), &pb.OfferRequest{Keys: []*pb.OfferedKey{
		{Id: []byte("junk1"), Text: []byte("no key")}, {Id: []byte("../x"), Text: key}, {Id: []byte("\xff"), Text: key}, {Id: []byte("web *"), Text: key},
	}})
	require.NoError(t, err)
	for i, want := range []string{"invalid minion key", "invalid minion id", "invalid minion id"} {
		assert.Contains(t, reply.GetResults()[i].GetRefusal(), want)
	}
	assert.Empty(t, reply.GetResults()[3].GetRefusal())
	assert.Equal(t, []string{"web * PENDING"}, rows(list(t, a.Admin, &pb.ListRequest{})))
	assert.Equal(t, []string{"REFUSED"}, actions(show(t, a, "junk1")))
}

func TestDecisionsSpanBothKinds(t *testing.T) {
	a := fleettest.StartAuthority(t)
	via := frontend(a, "fe1")
	cert := a.Enrol("web1").Leaf
	offer(t, via, "web1", fleettest.SaltKey(t, 1))
	outcomes(t)(a.Admin.Accept(t.Context(), &pb.AcceptRequest{Selection: fleettest.Names("web1")}))
	a.Enrol("db1")
	offer(t, via, "db1", fleettest.SaltKey(t, 2))

	before := revision(t, a)
	assert.Equal(t, []pb.Result{changed, changed}, results(outcomes(t)(a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("web1")}))))
	assert.Equal(t, before+1, revision(t, a), "both kinds change in one log entry")
	assert.True(t, a.Puppet().Lists(cert))

	assert.Equal(t, []pb.Result{changed}, results(outcomes(t)(a.Admin.Reject(t.Context(), &pb.RejectRequest{Selection: fleettest.Names("db1")}))))
	assert.Equal(t, []string{"db1 SIGNED", "web1 REVOKED", "db1 REJECTED", "web1 REJECTED"}, rows(list(t, a.Admin, &pb.ListRequest{})))

	outcomes(t)(a.Admin.Clean(t.Context(), &pb.CleanRequest{Selection: &pb.Selection{Targets: []*pb.Target{{Name: "web1"}, {Name: "db1", Kind: pb.Kind_KIND_SALT}}}}))
	assert.Equal(t, []string{"db1 SIGNED"}, rows(list(t, a.Admin, &pb.ListRequest{})))
}
