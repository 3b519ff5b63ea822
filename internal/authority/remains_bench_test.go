package authority_test

import (
	"bytes"
	"crypto/x509"
	"encoding/binary"
	"flag"
	"fmt"
	"math/big"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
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

var benchMachines = flag.Int("machines", 100_000, "the size of the benchmarks' fleet")

func machineName(n int) string { return fmt.Sprintf("web%07d.example.test", n) }

func machineSerial(n int) []byte { return fmt.Appendf(nil, "%016d", n) }

// openWithMachines opens an authority whose hosts each have a certificate and a
// Salt key of their own. The certificates are copies of one with the key and serial changed,
// which is quick and breaks only their signatures.
func openWithMachines(b *testing.B, machines int) *authority.Authority {
	b.Helper()
	key, err := ca.RSA4096.Generate()
	require.NoError(b, err)
	der, err := x509.CreateCertificate(nil, &x509.Certificate{SerialNumber: new(big.Int).SetBytes(machineSerial(0)), NotAfter: time.Now().Add(day)}, &x509.Certificate{}, key.Public(), key)
	require.NoError(b, err)
	publicKey, err := x509.MarshalPKIXPublicKey(key.Public())
	require.NoError(b, err)
	inModulus, saltKey := bytes.Index(der, publicKey)+len(publicKey)/2, fleettest.SaltKey(b, 1)

	dir := filepath.Join(b.TempDir(), "authority")
	_, err = offline.Init(b.Context(), offline.InitOptions{Dir: dir, KeyType: ca.ECP256, SingleRoot: true})
	require.NoError(b, err)
	backend, err := bolt.Open(datadir.Dir(dir).Store())
	require.NoError(b, err)
	db, err := state.Open(b.Context(), backend, time.Now)
	require.NoError(b, err)
	copied := &state.Copy{DB: db}
	for first := 0; first < machines; first += rpc.MaxTargets {
		var records []*pb.Record
		for n := first; n < min(first+rpc.MaxTargets, machines); n++ {
			name, cert := machineName(n), bytes.Replace(der, machineSerial(0), machineSerial(n), 1)
			binary.BigEndian.PutUint64(cert[inModulus:], uint64(n))
			records = append(records,
				&pb.Record{Value: &pb.Record_Host{Host: &pb.Host{Name: name, Certificate: cert}}},
				&pb.Record{Value: &pb.Record_Issuance{Issuance: &pb.Issuance{
					IssuerId: ca.IssuerID(db.Trust().Issuers[0]), Serial: machineSerial(n),
					Grant: &pb.Grant{Role: pb.Role_ROLE_AGENT, Name: name}, NotAfter: timestamppb.New(time.Now().Add(day)),
				}}},
				&pb.Record{Value: &pb.Record_Minion{Minion: &pb.Minion{
					Id: name, Keys: []*pb.SaltKey{{Identity: fmt.Sprintf("%064x", n), Text: saltKey, State: pb.State_STATE_ACCEPTED}},
				}}})
		}
		require.NoError(b, copied.Load(b.Context(), records))
	}
	head, err := state.Read(b.Context(), db, (*state.View).Head)
	require.NoError(b, err)
	require.NoError(b, copied.Finish(b.Context(), head))
	require.NoError(b, db.Close())
	a, err := authority.Open(b.Context(), authority.Options{Dir: dir})
	require.NoError(b, err)
	b.Cleanup(func() { require.NoError(b, a.Close()) })
	return a
}

// BenchmarkRevokeMachines shows what the search for other spellings and clones adds to a call.
func BenchmarkRevokeMachines(b *testing.B) {
	a, admin := openWithMachines(b, *benchMachines), commit.User(&pb.Login{Name: "admin"}, "192.0.2.1")
	next := 0
	for _, names := range []int{1, rpc.MaxTargets} {
		for _, whole := range []bool{false, true} {
			b.Run(fmt.Sprintf("names=%d/whole=%t", names, whole), func(b *testing.B) {
				for b.Loop() {
					selection := &pb.Selection{WholeMachine: whole}
					for range names {
						selection.Targets = append(selection.Targets, &pb.Target{Name: machineName(next % *benchMachines)})
						next++
					}
					decision, err := a.Revoke(b.Context(), admin, selection, 0)
					require.NoError(b, err)
					require.Len(b, lines(decision.GetOutcomes()), 2*names)
				}
			})
		}
	}
}

// BenchmarkCensus shows what `ca show` and each step of a rotation cost in a large fleet.
func BenchmarkCensus(b *testing.B) {
	a, admin := openWithMachines(b, *benchMachines), authority.Caller{Grant: &pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "admin"}}
	_, err := a.CA().Rotate(b.Context(), admin, &pb.RotateCARequest{Step: pb.Step_STEP_PUBLISH, Ttl: thirtyYears})
	require.NoError(b, err)
	for b.Loop() {
		described, err := a.CA().Describe(b.Context(), admin, true)
		require.NoError(b, err)
		require.EqualValues(b, *benchMachines, described.GetUnknown().GetCount())
	}
}
