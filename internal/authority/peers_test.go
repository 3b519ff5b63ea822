package authority_test

import (
	"crypto/x509"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/signer/custody"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/client"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
	"github.com/fleetpki/fleetpki/test/support/pgtest"
)

func TestRotationWithTwoAuthorities(t *testing.T) {
	t.Parallel()
	server := pgtest.Start(t)
	for name, run := range map[string]func(*testing.T, *fleettest.Authority, *fleettest.Authority){
		"one lacks the key":    testPeerLacksKey,
		"activated by force":   testPeerCannotSign,
		"one keeps the old CA": testPeerKeepsOldCA,
		"one is away":          testPeerIsAway,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			a, b := startPair(t, server.NewDatabase())
			root := outsideRoot(t, a, true, func(*x509.Certificate) {})
			_, err := caService(t, a).RotateCA(t.Context(), &pb.RotateCARequest{Step: pb.Step_STEP_PUBLISH, Signed: root})
			require.NoError(t, err)
			run(t, a, b)
		})
	}
}

func step(t *testing.T, a *fleettest.Authority, step pb.Step) error {
	t.Helper()
	_, err := caService(t, a).RotateCA(t.Context(), &pb.RotateCARequest{Step: step, NoRevoke: true})
	return err
}

// copyKey gives to the key of the CA that leads from's bundle.
func copyKey(t *testing.T, from, to *fleettest.Authority) {
	t.Helper()
	id := ca.IssuerID(chainIn(t, from.Dir)[0])
	key, err := os.ReadFile(custody.Path(datadir.Dir(from.Dir), id))
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(custody.Path(datadir.Dir(to.Dir), id), key, 0o600))
}

// awaitFinding returns the finding with a code that at lists about another authority.
func awaitFinding(t *testing.T, at, about *fleettest.Authority, code string) (found *pb.HealthFinding) {
	t.Helper()
	soon(t, code+" is listed", func() bool {
		status, err := at.Admin.Status(t.Context(), &pb.StatusRequest{})
		require.NoError(t, err)
		i := slices.IndexFunc(status.GetFindings(), func(f *pb.HealthFinding) bool {
			return f.GetCode() == code && strings.HasSuffix(f.GetSubject(), ":"+about.Dir)
		})
		if i >= 0 {
			found = status.GetFindings()[i]
		}
		return i >= 0
	})
	return found
}

func adminAt(t *testing.T, dir string, addresses ...string) *client.Client {
	t.Helper()
	conn, err := client.Open(dir, pb.Role_ROLE_ADMIN, addresses)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func serving(t *testing.T, a *fleettest.Authority) bool {
	t.Helper()
	reply, err := healthpb.NewHealthClient(adminAt(t, a.Dir)).Check(t.Context(), &healthpb.HealthCheckRequest{})
	require.NoError(t, err)
	return reply.GetStatus() == healthpb.HealthCheckResponse_SERVING
}

func testPeerLacksKey(t *testing.T, a, b *fleettest.Authority) {
	requireKind(t, step(t, a, pb.Step_STEP_ACTIVATE), errkind.Conflict, b.Dir+": it cannot sign with the new key")
	awaitFinding(t, a, b, "authority-key")
	assert.True(t, serving(t, b), "the old CA still signs")

	copyKey(t, a, b)
	soon(t, "the new CA signs", func() bool { return step(t, a, pb.Step_STEP_ACTIVATE) == nil })
	soon(t, "the old CA is retired", func() bool { return step(t, a, pb.Step_STEP_RETIRE) == nil })
	require.NoError(t, listenerIn(t, b.Dir).CheckSignatureFrom(chainIn(t, a.Dir)[0]))

	key, err := ca.RSA2048.Generate()
	require.NoError(t, err)
	text, err := keyfile.Encode(key)
	require.NoError(t, err)
	a.Admin = pb.NewAdminServiceClient(adminAt(t, a.Dir)) // The first connection's CA is retired.
	_, err = a.Admin.ImportMasterSigning(t.Context(), &pb.ImportMasterSigningRequest{PrivateKey: text})
	require.NoError(t, err)
	soon(t, "master_sign is missed", func() bool { return strings.Contains(awaitFinding(t, a, b, "authority-key").GetCause(), "master_sign") })
}

func testPeerCannotSign(t *testing.T, a, b *fleettest.Authority) {
	_, dir := a.Join(&pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "fe1"})
	conn, err := client.Open(dir, pb.Role_ROLE_FRONTEND, []string{b.GRPCAddress, a.GRPCAddress})
	require.NoError(t, err)
	defer conn.Close()
	_, err = pb.NewIdentityServiceClient(conn).Renew(t.Context(), &pb.RenewRequest{})
	require.NoError(t, err)

	rotate(t, a, pb.Step_STEP_ACTIVATE)
	assert.False(t, serving(t, b))
	health, err := b.HTTP().Get("https://" + b.PuppetAddress + "/status/v1/simple")
	require.NoError(t, err)
	require.NoError(t, health.Body.Close())
	assert.Equal(t, http.StatusServiceUnavailable, health.StatusCode)
	_, err = pb.NewIdentityServiceClient(adminAt(t, b.Dir)).Renew(t.Context(), &pb.RenewRequest{})
	requireKind(t, err, errkind.Unavailable, "cannot use its signing key")
	assert.NotContains(t, err.Error(), b.Dir)
	_, err = pb.NewIdentityServiceClient(conn).Renew(t.Context(), &pb.RenewRequest{})
	require.NoError(t, err, "the frontend goes to the one that can sign")

	copyKey(t, a, b)
	soon(t, "it has moved to the new CA", func() bool { return listenerIn(t, b.Dir).CheckSignatureFrom(chainIn(t, a.Dir)[0]) == nil })
	assert.NoError(t, b.Enrol("web1").Leaf.CheckSignatureFrom(chainIn(t, a.Dir)[0]))
}

func testPeerKeepsOldCA(t *testing.T, a, b *fleettest.Authority) {
	copyKey(t, a, b)
	tls := datadir.Dir(b.Dir).Listener()
	require.NoError(t, os.RemoveAll(tls))
	require.NoError(t, os.WriteFile(tls, nil, 0o600))
	soon(t, "the new CA signs", func() bool { return step(t, a, pb.Step_STEP_ACTIVATE) == nil })
	requireKind(t, step(t, a, pb.Step_STEP_RETIRE), errkind.Conflict, b.Dir+": it still serves under the old CA")
	awaitFinding(t, a, b, "authority-old-ca")
}

func testPeerIsAway(t *testing.T, a, b *fleettest.Authority) {
	forget := func(name string) (bool, error) {
		reply, err := caService(t, a).ForgetAuthority(t.Context(), &pb.ForgetAuthorityRequest{Name: name})
		return reply.GetChanged(), err
	}
	name := awaitFinding(t, a, b, "authority-key").GetSubject()
	_, err := forget(name)
	requireKind(t, err, errkind.Conflict, "still serves")
	_, err = forget("nobody:/")
	requireKind(t, err, errkind.NotFound, "no authority")

	b.Stop()
	assert.Equal(t, pb.Level_LEVEL_UNKNOWN, awaitFinding(t, a, b, "authority-away").GetLevel())
	requireKind(t, step(t, a, pb.Step_STEP_ACTIVATE), errkind.Conflict, "store forget")
	for _, want := range []bool{true, false} {
		changed, err := forget(name)
		require.NoError(t, err)
		assert.Equal(t, want, changed)
	}
	assert.True(t, isOnCRL(t, a, listenerIn(t, b.Dir)))
	require.NoError(t, step(t, a, pb.Step_STEP_ACTIVATE))
}
