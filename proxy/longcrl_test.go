package proxy_test

import (
	"bytes"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

// longList is enough entries for their pages to take several messages.
const longList = 3000

func startWithLongCRL(t *testing.T) *fleettest.Authority {
	a := fleettest.StartAuthority(t)
	a.Stop()
	db, err := state.OpenFile(t.Context(), datadir.Dir(a.Dir).Store(), time.Now)
	require.NoError(t, err)
	id := ca.IssuerID(db.Trust().Issuers[0])
	_, err = db.Change(t.Context(), nil, func(tx *state.Tx) error {
		for n := range longList {
			tx.PutIssuance(&pb.Issuance{IssuerId: id, Serial: fmt.Appendf(nil, "%016d", n), Revocation: &pb.Revocation{Time: timestamppb.New(tx.Now())}})
		}
		return nil
	})
	require.NoError(t, err)
	require.NoError(t, db.Close())
	a.Start()
	return a
}

func TestALongCRLIsServedAsSignedThroughRestartsAndARestore(t *testing.T) {
	t.Parallel()
	a := startWithLongCRL(t)
	f := startFrontend(t, a, "fe1")
	revoked := 0
	revokeOne := func() {
		revoked++
		name := fmt.Sprint("web", revoked)
		a.Enrol(name)
		revoke(t, a, fleettest.Names(name))
	}
	inStep := func() {
		t.Helper()
		eventually(t, "the frontend serves the authority's CRL, with every revocation", func() bool {
			crl := f.CRLs()[0]
			return bytes.Equal(crl.Raw, a.Puppet().CRLs()[0].Raw) && len(crl.RevokedCertificateEntries) >= longList+revoked
		})
		chain, err := ca.ParseChain([]byte(f.Get("certificate/ca").Body))
		require.NoError(t, err)
		assert.NotNil(t, chain.IssuerOfCRL(f.CRLs()[0]))
		f.awaitSameCRLs()
	}
	inStep()
	backup := takeBackup(t, a)
	revokeOne()
	inStep()

	f.stop()
	revokeOne()
	f.start()
	inStep()

	restore(t, a, backup)
	inStep()
	revokeOne()
	inStep()
	requireSoundStore(t, a)
}

func TestOnlyAFrontendThatAsksForPagesGetsThem(t *testing.T) {
	t.Parallel()
	a := startWithLongCRL(t)
	conn, _ := a.Join(&pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "fe1"})
	// watch returns a function that reads up to the first CRL of a generation after the last.
	watch := func(held *pb.CRLSet) func() (own *pb.CRL, pages int) {
		stream, err := pb.NewFrontendServiceClient(conn).Watch(t.Context())
		require.NoError(t, err)
		require.NoError(t, stream.Send(&pb.WatchRequest{HeldCrls: held}))
		return func() (own *pb.CRL, pages int) {
			for {
				message, err := stream.Recv()
				require.NoError(t, err)
				pages += len(message.GetCrlPages())
				for _, crl := range message.GetCrls().GetCrls() {
					if crl.GetPages() != nil || len(crl.GetDer()) > longList {
						return crl, pages
					}
				}
			}
		}
	}
	released, current := watch(nil), watch(&pb.CRLSet{})
	before := a.Puppet().CRLs()[0]
	whole, pages := released()
	assert.Equal(t, before.Raw, whole.GetDer())
	assert.Zero(t, pages)
	first, all := current()
	assert.Greater(t, all, 8)
	_, pages = watch(&pb.CRLSet{Crls: []*pb.CRL{first}})()
	assert.Zero(t, pages, "it has them from its last stream")

	a.Enrol("web1")
	revoke(t, a, fleettest.Names("web1"))
	after := a.Puppet().CRLs()[0]
	whole, pages = released()
	assert.Equal(t, after.Raw, whole.GetDer())
	assert.Zero(t, pages)
	// At midnight the list is made anew.
	if _, pages = current(); ca.CRLExtendable(before, after.ThisUpdate.Add(ca.Backdate)) {
		assert.LessOrEqual(t, pages, 3)
	}
}
