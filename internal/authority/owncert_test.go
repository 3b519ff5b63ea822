package authority_test

import (
	"crypto/x509"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/link/client"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
	"github.com/fleetpki/fleetpki/test/support/pgtest"
)

func listenerIn(t *testing.T, dir string) *x509.Certificate {
	t.Helper()
	return readCertificate(t, filepath.Join(datadir.Dir(dir).Listener(), "ec-p256.pem"))
}

func isOnCRL(t *testing.T, a *fleettest.Authority, cert *x509.Certificate) bool {
	t.Helper()
	reply, err := caService(t, a).GetChain(t.Context(), &pb.GetChainRequest{WithCrls: true})
	require.NoError(t, err)
	crl, err := x509.ParseRevocationList(reply.GetCrls()[0])
	require.NoError(t, err)
	return slices.ContainsFunc(crl.RevokedCertificateEntries, func(e x509.RevocationListEntry) bool { return e.SerialNumber.Cmp(cert.SerialNumber) == 0 })
}

func replaceListener(t *testing.T, a *fleettest.Authority) {
	t.Helper()
	a.Stop()
	require.NoError(t, os.RemoveAll(datadir.Dir(a.Dir).Listener()))
	a.Start()
}

func TestAReplacedListenerKeyPassesForNoAuthority(t *testing.T) {
	a := fleettest.StartAuthority(t)
	_, early := a.Join(&pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "early"})
	a.Stop()
	copied, old := filepath.Join(t.TempDir(), "copy"), listenerIn(t, a.Dir)
	require.NoError(t, os.CopyFS(copied, os.DirFS(a.Dir)))
	replaceListener(t, a)
	stale := fleettest.ServeAuthority(t, copied)

	require.ErrorIs(t, callAsAdmin(t, a.Dir, stale), client.ErrImpostor, "the directory's admin, before any command")
	assert.True(t, isOnCRL(t, a, old))
	require.NoError(t, callAsAdmin(t, early, a))
	_, late := a.Join(&pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "late"})
	for _, dir := range []string{early, late} {
		require.ErrorContains(t, callAsAdmin(t, dir, stale), "was replaced and is revoked")
		require.NoError(t, callAsAdmin(t, dir, a))
	}
}

func testListenersAtBoth(t *testing.T, server *pgtest.Server) {
	a, b := startPair(t, server.NewDatabase())
	oldA, ofB := listenerIn(t, a.Dir), listenerIn(t, b.Dir)
	assert.False(t, isOnCRL(t, b, oldA))
	b.Stop()
	replaceListener(t, a)
	b.Start()
	assert.True(t, isOnCRL(t, b, oldA))
	assert.False(t, isOnCRL(t, a, ofB))
	assert.True(t, ofB.Equal(listenerIn(t, b.Dir)))

	// A third begins as a copy of b's whole directory, and then wants keys of its own.
	copied := filepath.Join(t.TempDir(), "copy")
	require.NoError(t, os.CopyFS(copied, os.DirFS(b.Dir)))
	third := fleettest.ServeAuthority(t, copied)
	replaceListener(t, third)
	soon(t, "b has given up the certificate that they shared", func() bool { return !ofB.Equal(listenerIn(t, b.Dir)) && callAsAdmin(t, a.Dir, b) == nil })
	for _, each := range []*fleettest.Authority{a, b, third} {
		assert.False(t, isOnCRL(t, a, listenerIn(t, each.Dir)))
	}
}

func TestListenerCertificatesLastDaysAndLeaveTheCRL(t *testing.T) {
	dir := initDir(t)
	var c clock
	opts := authority.Options{Dir: string(dir)}
	c.install(&opts)
	// Renewals in time, then weeks switched off, then a clock that is put back.
	for step, days := range []int{4, 4, 4, 4, 4, 4, 40, 4, -30} {
		c.advance(time.Duration(days) * day)
		a, err := authority.Open(t.Context(), confirmed(opts))
		require.NoError(t, err)
		cert, now := listenerIn(t, string(dir)), opts.Now()
		assert.WithinRange(t, now, cert.NotBefore, cert.NotAfter, "step %d", step)
		assert.LessOrEqual(t, cert.NotAfter.Sub(now), 7*day)
		assert.LessOrEqual(t, a.Trust().Lists[ca.IssuerID(a.Trust().Issuers[0])].Revoked, 8, "step %d", step)
		require.NoError(t, a.Close())
	}
}

func TestAListenerThatCannotBeRenewedIsAFault(t *testing.T) {
	dir := initDir(t)
	var c clock
	opts := authority.Options{Dir: string(dir)}
	c.install(&opts)
	a, err := authority.Open(t.Context(), opts)
	require.NoError(t, err)
	defer a.Close()
	reported := func() bool {
		status, err := a.Status(t.Context(), commit.User(&pb.Login{Name: "tester"}, ""))
		require.NoError(t, err)
		return slices.ContainsFunc(status.GetFindings(), func(f *pb.HealthFinding) bool { return f.GetCode() == "authority-renewal" })
	}
	require.NoError(t, os.RemoveAll(dir.Listener()))
	require.NoError(t, os.WriteFile(dir.Listener(), nil, 0o600))
	c.advance(4 * day)
	require.Error(t, a.MaintainOnce(t.Context()))
	assert.True(t, reported())

	require.NoError(t, os.Remove(dir.Listener()))
	require.NoError(t, a.MaintainOnce(t.Context()))
	assert.False(t, reported())
}
