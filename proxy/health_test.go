package proxy_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"net/http"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/fleetpki/fleetpki/proxy"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/link/client"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

const day = 24 * time.Hour

func TestAFrontendIsUnreadyOnlyIfItsOwnClockCutsItOff(t *testing.T) {
	t.Parallel()
	var off atomic.Int64
	a := fleettest.StartAuthority(t)
	f := newFrontend(t, a, "fe1")
	f.run = proxy.RunWithClock(func() time.Time { return time.Now().Add(time.Duration(off.Load())) }, time.Hour)
	f.start()
	status := func(clock time.Duration) int {
		off.Store(int64(clock))
		defer off.Store(0)
		return f.Get("/status/v1/simple").Status
	}

	a.Stop()
	f.awaitLog("the authority is unreachable")
	require.Equal(t, http.StatusOK, status(100*day), "the authority may well have been away for so long")
	require.Equal(t, http.StatusServiceUnavailable, status(-100*day))

	// Handshakes go by the true time, so it takes the authority's clock to spoil one.
	then := time.Now().Add(100 * day)
	a.Options = authority.Options{Dir: a.Dir, Now: func() time.Time { return then }, TrustClock: then.Format(time.DateOnly)}
	a.Start()
	f.awaitLog("leave its --dir as it is")
	require.Equal(t, http.StatusOK, status(0), "its own clock fits its CRL")
	require.Equal(t, http.StatusServiceUnavailable, status(300*day))
}

func TestMembersThatRenewedUnderAWrongDateAreToldToJoinAgain(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	f := startFrontend(t, a, "fe1")
	_, alice := a.Join(&pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "alice"})
	f.stop()
	a.Stop()

	at := func(now time.Time) authority.Options {
		began := time.Now()
		return authority.Options{Dir: a.Dir, Now: func() time.Time { return now.Add(time.Since(began)) }, TrustClock: now.Format(time.DateOnly)}
	}
	ahead, err := authority.Open(t.Context(), at(time.Now().Add(200*day)))
	require.NoError(t, err)
	for dir, role := range map[string]pb.Role{f.config.Dir: pb.Role_ROLE_FRONTEND, alice: pb.Role_ROLE_ADMIN} {
		peer, err := ahead.Identify(t.Context(), &tls.ConnectionState{PeerCertificates: []*x509.Certificate{fleettest.Credentials(t, dir, role).Leaf}})
		require.NoError(t, err)
		renewed, err := ahead.Renew(t.Context(), commit.CallerOf(peer, ""))
		require.NoError(t, err)
		writeFile(t, datadir.Dir(dir).Certificate(role), string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: renewed.GetCertificate()})))
	}
	require.NoError(t, ahead.Close())

	// The outage comes first, and must not hide the cause that follows it.
	f.launch()
	f.awaitLog("the authority is unreachable")
	a.Options = at(time.Now())
	a.Start()
	f.awaitLog("stop the frontend, remove")
	f.awaitStatus("/status/v1/simple", http.StatusServiceUnavailable)
	require.Contains(t, f.awaitFindings("fault frontend-postdated").GetFix(), "--replace")

	conn, err := client.Open(alice, pb.Role_ROLE_ADMIN, nil)
	require.NoError(t, err)
	defer conn.Close()
	_, err = pb.NewAdminServiceClient(conn).Status(t.Context(), &pb.StatusRequest{})
	require.ErrorIs(t, err, client.ErrPostdated)
	require.ErrorContains(t, err, "fleetpki login")

	f.stop()
	require.NoError(t, os.RemoveAll(filepath.Join(f.config.Dir, "frontend")))
	writeFile(t, f.config.TokenFile, a.Token(&pb.CreateTokenRequest{Grant: &pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "fe1"}, Replace: true}).Reveal())
	f.start()
	f.awaitFindings()
}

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
