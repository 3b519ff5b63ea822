package state

import (
	"encoding/pem"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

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
	require.NoError(t, db.Load(t.Context(), []*pb.Record{{Value: &pb.Record_Host{Host: &pb.Host{Name: "web1", Request: &pb.Request{Der: sent.DER}}}}}))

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
