package authority_test

import (
	"crypto/rand"
	"crypto/x509"
	"fmt"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/internal/offline"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/store/bolt"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

const benchClients = 32

// openWithRevoked opens a P-256 authority that autosigns, and has so many revocations on record.
func openWithRevoked(b *testing.B, revoked int) *authority.Authority {
	b.Helper()
	dir := filepath.Join(b.TempDir(), "authority")
	_, err := offline.Init(b.Context(), offline.InitOptions{Dir: dir, KeyType: ca.ECP256})
	require.NoError(b, err)
	backend, err := bolt.Open(datadir.Dir(dir).Store())
	require.NoError(b, err)
	db, err := state.Open(b.Context(), backend, time.Now)
	require.NoError(b, err)
	issuerID := ca.IssuerID(db.Trust().Issuers[0])
	for first := 0; first < revoked; first += rpc.MaxTargets {
		_, err := db.Change(b.Context(), nil, func(tx *state.Tx) error {
			for n := first; n < min(first+rpc.MaxTargets, revoked); n++ {
				tx.PutIssuance(&pb.Issuance{
					IssuerId: issuerID, Serial: fmt.Appendf(nil, "%016d", n), NotAfter: timestamppb.New(tx.Now().Add(day)),
					Revocation: &pb.Revocation{Time: timestamppb.New(tx.Now())},
				})
			}
			return nil
		})
		require.NoError(b, err)
	}
	require.NoError(b, db.Close())
	a, err := authority.Open(b.Context(), authority.Options{Dir: dir, Autosign: "true"})
	require.NoError(b, err)
	b.Cleanup(func() { require.NoError(b, a.Close()) })
	return a
}

func benchName(n int) string { return fmt.Sprintf("web%d.example.test", n) }

// enrolMany times the enrolment of b.N hosts.
func enrolMany(b *testing.B, a *authority.Authority) {
	b.Helper()
	key, requests := fleettest.NewKey(b), make([][]byte, b.N)
	for n := range requests {
		requests[n] = fleettest.CSR(b, benchName(n), key)
	}
	b.ReportAllocs()
	b.ResetTimer()
	var taken atomic.Int64
	var clients errgroup.Group
	for range benchClients {
		clients.Go(func() (err error) {
			for n := int(taken.Add(1)) - 1; n < b.N && err == nil; n = int(taken.Add(1)) - 1 {
				if err = a.Submit(b.Context(), commit.Anyone("192.0.2.1"), benchName(n), requests[n]); err == nil {
					_, err = a.Host(b.Context(), benchName(n))
				}
			}
			return err
		})
	}
	require.NoError(b, clients.Wait())
}

func BenchmarkEnrol(b *testing.B) {
	for _, revoked := range []int{0, 50_000} {
		b.Run(fmt.Sprint("revoked=", revoked), func(b *testing.B) { enrolMany(b, openWithRevoked(b, revoked)) })
	}
}

// BenchmarkRevokeOneMore also reports its time as a multiple of Go's for signing the same CRL.
func BenchmarkRevokeOneMore(b *testing.B) {
	a := openWithRevoked(b, 50_000)
	enrolMany(b, a)
	admin := commit.User(&pb.Login{Name: "admin"}, "192.0.2.1")
	b.ResetTimer()
	for n := range b.N {
		decision, err := a.Revoke(b.Context(), admin, fleettest.Names(benchName(n)), 0)
		require.NoError(b, err)
		require.Equal(b, []pb.Result{changed}, results(decision.GetOutcomes()))
	}
	b.StopTimer()

	issuer, key := a.Trust().Issuers[0], fleettest.NewKey(b)
	crl, err := x509.ParseRevocationList(a.Trust().Lists[ca.IssuerID(issuer)].Raw())
	require.NoError(b, err)
	began := time.Now()
	for range b.N {
		_, err := x509.CreateRevocationList(rand.Reader, crl, issuer, key)
		require.NoError(b, err)
	}
	b.ReportMetric(float64(b.Elapsed())/float64(time.Since(began)), "signings/op")
}
