package proxy_test

import (
	"context"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/link/client"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

// A replica's checksum catches any change to its file, and a test cannot set the clock.
// So the faults are staged in a report, which is sent with the frontend's own certificate.
func TestAFrontendThatDiffersIsCuredByANewReplicaAndTheRightTime(t *testing.T) {
	t.Parallel()
	f := newNamedPuppetFrontend(t, fleettest.StartAuthority(t), "fe1")
	f.start()
	f.awaitFindings()
	report, _ := f.report()
	f.stop()
	f.awaitFindings("fault frontend-connection")

	conn, err := client.Open(f.config.Dir, pb.Role_ROLE_FRONTEND, nil)
	require.NoError(t, err)
	defer conn.Close()
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	authority := pb.NewFrontendServiceClient(conn)
	snapshot, err := authority.Snapshot(ctx, &pb.SnapshotRequest{})
	require.NoError(t, err)
	page, err := snapshot.Recv()
	require.NoError(t, err)
	watch, err := authority.Watch(ctx)
	require.NoError(t, err)
	report.BundleDigest, report.CrlsDigest, report.KeysDigest = []byte("a"), []byte("b"), []byte("c")
	report.Time = timestamppb.New(time.Now().Add(time.Hour))
	require.NoError(t, watch.Send(&pb.WatchRequest{After: page.GetPosition(), Report: report}))
	found := f.awaitFindings("fault frontend-chain", "fault frontend-crl", "fault frontend-keys", "fault frontend-clock")
	assert.Contains(t, found.GetFix(), "stop that frontend, move replica.db out of its --dir, and start it again")

	stop()
	require.NoError(t, os.Rename(filepath.Join(f.config.Dir, "replica.db"), filepath.Join(t.TempDir(), "replica.db")))
	f.start()
	f.awaitFindings()
}
