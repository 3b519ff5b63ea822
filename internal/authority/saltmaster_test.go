package authority_test

import (
	"crypto"
	"crypto/rsa"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/authority/signer"
	"github.com/fleetpki/fleetpki/internal/authority/signer/custody"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/keystore"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
	"github.com/fleetpki/fleetpki/test/support/pgtest"
)

func signingFrontend(a *fleettest.Authority, name string) pb.FrontendServiceClient {
	conn, _ := a.Join(&pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: name, SaltMaster: true})
	return pb.NewFrontendServiceClient(conn)
}

func register(t *testing.T, via pb.FrontendServiceClient, text string) (*pb.RegisterMasterResponse, error) {
	t.Helper()
	return via.RegisterMaster(t.Context(), &pb.RegisterMasterRequest{PublicKey: []byte(text)})
}

func importSigning(t *testing.T, a *fleettest.Authority, keyType ca.KeyType) (crypto.PublicKey, error) {
	t.Helper()
	key, err := keyType.Generate()
	require.NoError(t, err)
	text, err := keyfile.Encode(key)
	require.NoError(t, err)
	_, err = a.Admin.ImportMasterSigning(t.Context(), &pb.ImportMasterSigningRequest{PrivateKey: text})
	return key.Public(), err
}

func TestEachJoinBuysOneMasterSignature(t *testing.T) {
	a := fleettest.StartAuthority(t)
	_, err := importSigning(t, a, ca.ECP256)
	requireKind(t, err, errkind.Invalid, "not an RSA key")
	_, err = importSigning(t, a, ca.RSA2048)
	require.NoError(t, err)
	signing, err := importSigning(t, a, ca.RSA2048)
	require.NoError(t, err, "a key that has signed nothing may be replaced")

	via, first, second := signingFrontend(a, "fe1"), fleettest.SaltKey(t, 1), fleettest.SaltKey(t, 2)
	reply, err := register(t, via, "\n\n"+first)
	require.NoError(t, err)
	master := reply.GetMaster()
	assert.Equal(t, strings.TrimSpace(first), master.GetText(), "only the key is signed")
	require.NoError(t, keystore.VerifyMaster(signing.(*rsa.PublicKey), master.GetText(), master.GetSignatureSha1(), crypto.SHA1))
	require.NoError(t, keystore.VerifyMaster(signing.(*rsa.PublicKey), master.GetText(), master.GetSignatureSha224(), crypto.SHA224))
	require.ErrorIs(t, keystore.VerifyMaster(signing.(*rsa.PublicKey), first, master.GetSignatureSha1(), crypto.SHA1), keystore.ErrSignature)

	before := revision(t, a)
	again, err := register(t, via, strings.ReplaceAll(first, "\n", "\r\n"))
	require.NoError(t, err)
	assert.Equal(t, master.GetSignatureSha1(), again.GetMaster().GetSignatureSha1())
	_, err = register(t, via, second)
	requireKind(t, err, errkind.Conflict, "the one that is signed is")
	assert.Equal(t, before, revision(t, a))

	_, err = a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: &pb.Selection{Targets: []*pb.Target{{Name: "fe1", Kind: pb.Kind_KIND_FRONTEND}}}})
	require.NoError(t, err)
	via = signingFrontend(a, "fe1")
	_, err = importSigning(t, a, ca.RSA2048)
	requireKind(t, err, errkind.Conflict, "minions trust only one")
	reply, err = register(t, via, second)
	require.NoError(t, err)
	assert.NotEmpty(t, reply.GetMaster().GetSignatureSha1())
}

func TestMasterIsNotSignedWithoutTheGrant(t *testing.T) {
	a := fleettest.StartAuthority(t)
	signingFrontend(a, "other")
	via := frontend(a, "fe1")
	for seed := 1; seed <= 2; seed++ {
		reply, err := register(t, via, fleettest.SaltKey(t, seed))
		require.NoError(t, err)
		assert.Empty(t, reply.GetMaster().GetSignatureSha1()+reply.GetMaster().GetSignatureSha224())
	}
	masters, err := a.Admin.ListMasters(t.Context(), &pb.ListMastersRequest{})
	require.NoError(t, err)
	require.Len(t, masters.GetMasters(), 1)
	assert.Equal(t, strings.TrimSpace(fleettest.SaltKey(t, 2)), masters.GetMasters()[0].GetText())
	assert.Contains(t, masters.GetSigning().GetPublicKey(), "BEGIN PUBLIC KEY")
}

func TestASigningKeyIsMissedBeforeItIsFirstUsed(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	_, err := register(t, frontend(a, "fe1"), fleettest.SaltKey(t, 1))
	require.NoError(t, err)
	signingFrontend(a, "later")
	a.Stop()
	keys, err := filepath.Glob(filepath.Join(datadir.Dir(a.Dir).SigningKeys(), "master_sign*"))
	require.NoError(t, err)
	require.Len(t, keys, 1)
	require.NoError(t, os.Remove(keys[0]))
	a.Start()
	status, err := a.Admin.Status(t.Context(), &pb.StatusRequest{})
	require.NoError(t, err)
	require.True(t, slices.ContainsFunc(status.GetFindings(), func(f *pb.HealthFinding) bool { return f.GetCode() == "authority-key" }))
}

func TestSaltLists(t *testing.T) {
	autosign, autoreject := filepath.Join(t.TempDir(), "autosign"), filepath.Join(t.TempDir(), "autoreject")
	require.NoError(t, os.WriteFile(autosign, []byte("web*\n"), 0o600))
	a := fleettest.StartAuthority(t, func(o *authority.Options) { o.SaltAutosign, o.SaltAutoreject = autosign, autoreject })
	via, key, rival := frontend(a, "fe1"), fleettest.SaltKey(t, 1), fleettest.SaltKey(t, 2)

	offer(t, via, "web1", key)
	offer(t, via, "web2", key)
	offer(t, via, "web2", rival)
	assert.Equal(t, []string{"web1 PENDING"}, rows(show(t, a, "web1").GetEntries()), "the autoreject list is missing")
	status, err := a.Admin.Status(t.Context(), &pb.StatusRequest{})
	require.NoError(t, err)
	require.Len(t, status.GetWarnings(), 1)
	warning := status.GetWarnings()[0]
	assert.Equal(t, pb.WarningKind_WARNING_KIND_POLICY_FILE, warning.GetKind())
	assert.Contains(t, warning.GetCause(), "no Salt key is autosigned")
	assert.Equal(t, "create it, or correct the path", warning.GetFix())

	require.NoError(t, os.WriteFile(autoreject, []byte(`web\d\d`), 0o600))
	for _, id := range []string{"web1", "web2", "web33", "db1"} {
		offer(t, via, id, key)
	}
	offer(t, via, "web1", rival)
	assert.Equal(t, []string{"db1 PENDING", "web1 ACCEPTED", "web1 DENIED", "web2 PENDING", "web2 DENIED", "web33 REJECTED"}, rows(list(t, a.Admin, &pb.ListRequest{})))
	assert.Equal(t, "autosign line 1, web*", show(t, a, "web1").GetHistory()[1].GetEvent().GetDetail())

	outcomes(t)(a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("web1")}))
	offer(t, via, "web1", key)
	offer(t, via, "web1", rival)
	assert.Equal(t, []string{"web1 REJECTED", "web1 DENIED"}, rows(show(t, a, "web1").GetEntries()), "a list does not undo a revocation")
}

func TestAFrontendCannotOrderItsOwnRekey(t *testing.T) {
	t.Parallel()
	via := signingFrontend(fleettest.StartAuthority(t), "fe1")
	for seed, order := range []pb.MasterOrder{pb.MasterOrder_MASTER_ORDER_REKEY, pb.MasterOrder_MASTER_ORDER_SIGN} {
		_, err := register(t, via, fleettest.SaltKey(t, 9))
		require.NoError(t, err)
		_, err = via.RegisterMaster(t.Context(), &pb.RegisterMasterRequest{PublicKey: []byte(fleettest.SaltKey(t, seed)), Order: order})
		requireKind(t, err, errkind.Conflict, "the master beside fe1")
	}
}

func testSigningRotationAtBoth(t *testing.T, server *pgtest.Server) {
	url := server.NewDatabase()
	a := fleettest.StartAuthorityOn(t, url)
	_, err := importSigning(t, a, ca.RSA2048)
	require.NoError(t, err)
	b := a.StartPeer(url)
	step := func(at *fleettest.Authority, step pb.SigningStep) error {
		_, err := at.Admin.RotateSigning(t.Context(), &pb.RotateSigningRequest{Step: step})
		return err
	}
	const activate = pb.SigningStep_SIGNING_STEP_ACTIVATE
	require.NoError(t, step(a, pb.SigningStep_SIGNING_STEP_BEGIN))
	for _, at := range []*fleettest.Authority{a, b} {
		require.Error(t, step(at, activate), "only one of them has the new key")
	}

	keys, err := a.Admin.ListMasters(t.Context(), &pb.ListMastersRequest{})
	require.NoError(t, err)
	name := signer.MasterSigningName(keys.GetSigning().GetNextKey())
	key, err := os.ReadFile(custody.Path(datadir.Dir(a.Dir), name))
	require.NoError(t, err)
	require.NoError(t, durable.WriteFile(custody.Path(datadir.Dir(b.Dir), name), key, 0o600))
	require.Eventually(t, func() bool { return step(a, activate) == nil }, time.Minute, 50*time.Millisecond)
	reply, err := register(t, signingFrontend(b, "fe1"), fleettest.SaltKey(t, 1))
	require.NoError(t, err)
	assert.Equal(t, keys.GetSigning().GetNextKey(), reply.GetSigning().GetPublicKey())
}
