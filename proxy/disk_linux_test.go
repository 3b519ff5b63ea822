package proxy_test

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func TestAFrontendThatCannotStoreARevocationIsNotReady(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	a.Enrol("web1")
	f := startFrontend(t, a, "fe1")
	f.awaitFindings()

	allow := fleettest.RefuseWrites(t, filepath.Join(f.config.Dir, "replica.db"))
	revision := revoke(t, a, fleettest.Names("web1"))
	f.awaitStatus("/status/v1/simple", http.StatusServiceUnavailable)
	require.Contains(t, f.awaitFindings("fault frontend-disk", "fault not-in-force").GetCause(), "replica.db")
	waiting, err := a.Admin.Await(t.Context(), &pb.AwaitRequest{Revision: revision})
	require.NoError(t, err)
	eventually(t, "a wait names the disk", func() bool {
		reply, err := waiting.Recv()
		require.NoError(t, err)
		return reply.GetStragglers()[0].GetBlocked() && strings.Contains(reply.GetStragglers()[0].GetReason(), "make room")
	})

	allow()
	f.awaitStatus("/status/v1/simple", http.StatusOK)
	require.Len(t, f.CRLs()[0].RevokedCertificateEntries, 1)
	f.awaitFindings()
}

func TestAnAuthorityThatCannotStoreSaysSoUntilItCan(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	a.Enrol("web1")
	f := startFrontend(t, a, "fe1")
	f.awaitFindings()

	allow := fleettest.RefuseWrites(t, datadir.Dir(a.Dir).Store())
	_, err := a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("web1")})
	require.ErrorContains(t, err, "make room")
	require.Contains(t, f.awaitFindings("fault authority-disk").GetCause(), "unable to store a revocation")
	require.Equal(t, http.StatusOK, a.Puppet().Get("certificate_revocation_list/ca").Status)

	// The finding goes without any change being tried.
	allow()
	f.awaitFindings()
	revoke(t, a, fleettest.Names("web1"))
}

func TestAFrontendThatStartsUnableToWriteIsNotReadyUntilItHasCaughtUp(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	f := startFrontend(t, a, "fe1")
	f.stop()
	a.Stop()

	// A directory in the way stands for a full disk, which it would take privileges to make.
	require.NoError(t, os.Mkdir(filepath.Join(f.config.Dir, "replica.probe"), 0o700))
	f.launch()
	f.awaitLog("the authority is unreachable")
	f.awaitLog("make room")
	f.awaitStatus("/status/v1/simple", http.StatusServiceUnavailable)

	a.Start()
	f.awaitStatus("/status/v1/simple", http.StatusOK)
	f.awaitFindings()
}
