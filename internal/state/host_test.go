package state

import (
	"encoding/pem"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/state/store/bolt"
)

func TestARequestThatWasStoredWholeIsReadWithoutItsPassword(t *testing.T) {
	text, err := os.ReadFile("../../ca/testdata/attributes.pem")
	require.NoError(t, err)
	block, _ := pem.Decode(text)
	sent, err := ca.DecodeRequest(block.Bytes)
	require.NoError(t, err)
	backend, err := bolt.Open(filepath.Join(t.TempDir(), "store.db"))
	require.NoError(t, err)
	db, err := Open(t.Context(), backend, time.Now)
	require.NoError(t, err)
	defer db.Close()
	require.NoError(t, (&Copy{DB: db}).Load(t.Context(), []*pb.Record{{Value: &pb.Record_Host{Host: &pb.Host{Name: "web1", Request: &pb.Request{Der: sent.DER}}}}}))

	alone, err := db.Host(t.Context(), "web1")
	require.NoError(t, err)
	hosts, err := Read(t.Context(), db, func(v *View) []*pb.Host {
		records, _ := v.Records("", 1<<20)
		return []*pb.Host{alone, v.Host("web1"), v.Hosts(Range{Limit: 1})[0], records[0].GetHost()}
	})
	require.NoError(t, err)
	for _, host := range hosts {
		assert.NotContains(t, string(host.GetRequest().GetDer()), sent.ChallengePassword)
		assert.Equal(t, ca.Fingerprint(sent.DER), HostFingerprint(host))
	}
}

// randomNames returns distinct names in order, many of which start with another or differ from it in case.
func randomNames(random *rand.Rand, count int) []string {
	names := make([]string, count)
	for i := range names {
		for range 1 + random.IntN(5) {
			names[i] += []string{"a", "A", "k", "K", "\u212a", "1", "\x01"}[random.IntN(7)]
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func putSerial(tx *Tx, name string, serial int, lasts time.Duration) {
	tx.PutIssuance(&pb.Issuance{
		IssuerId: "ca", Serial: fmt.Append(nil, serial), Grant: &pb.Grant{Role: pb.Role_ROLE_AGENT, Name: name}, NotAfter: timestamppb.New(tx.Now().Add(lasts)),
	})
}

func TestSpellingsAreThoseThatAFullScanFinds(t *testing.T) {
	db, random := openDB(t), rand.New(rand.NewPCG(1, 2))
	names := randomNames(random, 2000)
	write(t, db, func(tx *Tx) {
		for i, name := range names {
			tx.PutMinion(&pb.Minion{Id: name, Keys: []*pb.SaltKey{{State: pb.State_STATE_PENDING}}})
			for renewal := range 1 + i%(2*fewKeys) {
				putSerial(tx, name, 100*i+renewal, time.Hour)
			}
		}
	})
	lower := strings.NewReplacer("A", "a", "K", "k").Replace
	for _, name := range randomNames(random, 300) {
		want := slices.DeleteFunc(slices.Clone(names), func(other string) bool { return lower(other) != lower(name) })
		require.ElementsMatch(t, want, read(t, db, func(v *View) []string { return v.MinionSpellings(name) }), "%q", name)
		require.ElementsMatch(t, want, read(t, db, func(v *View) []string { return v.CertnameSpellings(name) }), "%q", name)
	}
}

func TestPagesOfCertnamesMissNothing(t *testing.T) {
	db, random := openDB(t), rand.New(rand.NewPCG(3, 4))
	var want []string
	write(t, db, func(tx *Tx) {
		for i, name := range randomNames(random, 300) {
			switch random.IntN(4) {
			case 0:
				tx.PutHost(&pb.Host{Name: name, Certificate: []byte("der")})
				putSerial(tx, name, i, time.Hour)
				want = append(want, name+" signed")
			case 1:
				tx.PutHost(&pb.Host{Name: name, Request: &pb.Request{}})
				want = append(want, name+" requested")
			case 2:
				putSerial(tx, name, i, time.Hour)
				want = append(want, name+" serial")
			default:
				putSerial(tx, name, i, -time.Hour)
			}
		}
	})
	for _, limit := range []int{1, 7, 1000} {
		var got []string
		for r := (Range{Limit: limit}); ; {
			page := read(t, db, func(v *View) []Certname { return v.Certnames(r, time.Now()) })
			for _, n := range page {
				if r.After = n.Name; n.Host != nil {
					got = append(got, n.Name+" "+strings.ToLower(strings.TrimPrefix(HostState(n.Host).String(), "STATE_")))
				}
				for range n.SerialOnly {
					got = append(got, n.Name+" serial")
				}
			}
			if len(page) < limit {
				break
			}
		}
		require.Equal(t, want, got, "pages of %d", limit)
	}
}
