package proxy_test

import (
	"crypto"
	"crypto/rsa"
	"crypto/x509"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/keystore"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

const (
	signOrder, rekeyOrder    = pb.MasterOrder_MASTER_ORDER_SIGN, pb.MasterOrder_MASTER_ORDER_REKEY
	begin, activate, abandon = pb.SigningStep_SIGNING_STEP_BEGIN, pb.SigningStep_SIGNING_STEP_ACTIVATE, pb.SigningStep_SIGNING_STEP_ABANDON
)

// startSigned joins without the grant, and has the key of a master that has never run signed afterwards.
func startSigned(t *testing.T, a *fleettest.Authority, name string) *frontend {
	t.Helper()
	f := newFrontend(t, a, name)
	f.startConfigured(t.TempDir(), "id: "+name+"\nmaster_sign_pubkey: yes\nmaster_use_pubkey_signature: yes")
	f.awaitProblem("master sign " + name)
	require.ErrorContains(t, f.order(rekeyOrder), "would lock its minions out")
	require.NoError(t, f.order(signOrder))
	eventually(t, "the signature is written", func() bool { return exists(f.pki(name + "_pubkey_signature")) })
	f.awaitSigning()
	return f
}

// awaitSigning restarts the master, which then has read its signature.
func (f *frontend) awaitSigning() {
	f.t.Helper()
	f.awaitProblem("written after the master started")
	f.restartMaster()
	eventually(f.t, "the master sends its signature", func() bool {
		report, _ := f.report()
		return report.GetSaltMaster().GetSigning() && report.GetSaltMaster().GetRekeyObstacle() == "" && len(report.GetProblems()) == 0
	})
}

func (f *frontend) order(order pb.MasterOrder) error {
	_, err := f.authority.Admin.OrderMaster(f.t.Context(), &pb.OrderMasterRequest{Frontend: f.name, Order: order})
	return err
}

func (f *frontend) record() (*pb.Master, *pb.MasterSigning) {
	reply, err := f.authority.Admin.ListMasters(f.t.Context(), &pb.ListMastersRequest{})
	require.NoError(f.t, err)
	for _, master := range reply.GetMasters() {
		if master.GetFrontend() == f.name {
			return master, reply.GetSigning()
		}
	}
	return nil, reply.GetSigning()
}

// stageKey returns the master's new key, once the replica has its signature.
func (f *frontend) stageKey() (text string) {
	f.t.Helper()
	require.NoError(f.t, f.order(rekeyOrder))
	eventually(f.t, "the order is answered", func() bool {
		master, _ := f.record()
		text = master.GetNext().GetText()
		return master.GetOrder() != rekeyOrder
	})
	f.awaitReplica()
	f.awaitProblem("when it next stops")
	return text
}

func (f *frontend) requirePair(stem, text string) {
	f.t.Helper()
	f.awaitGone("master.pem.next")
	private, err := keyfile.Read(f.pki(stem + ".pem"))
	require.NoError(f.t, err)
	public, err := keystore.PublicText(private.Public().(*rsa.PublicKey))
	require.NoError(f.t, err)
	require.Equal(f.t, []string{text, text}, []string{strings.TrimSpace(public), readFile(f.t, f.pki(stem+".pub"))})
	f.requireSigned(signatureFile, crypto.SHA1)
}

func TestANewKeyWaitsUntilTheMasterStops(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	f := startSigned(t, a, "salt1")
	// Salt 3008 reads these, and a restore has made copies of its links.
	old := readFile(t, f.pki("master.pem"))
	writeFile(t, f.pki("salt1.pem"), old)
	writeFile(t, f.pki("salt1.pub"), readFile(t, f.pki("master.pub")))

	dropped := f.stageKey()
	require.NoError(t, f.order(signOrder))
	f.awaitGone("master.pem.next")
	next := f.stageKey()
	assert.NotEqual(t, dropped, next, "that one was called off")
	assert.Equal(t, next, f.stageKey())
	_, err := a.Admin.RotateSigning(t.Context(), &pb.RotateSigningRequest{Step: begin})
	require.ErrorContains(t, err, "has yet to take its new key")
	f.restart()
	f.awaitFindings("warning salt-rekey-waiting")
	assert.Equal(t, old, readFile(t, f.pki("master.pem")))

	a.Stop()
	f.master.Stop()
	f.requirePair("master", next)
	f.requirePair("salt1", next)
	assert.Equal(t, []string{old}, f.setAside("master.pem"))
	f.master.Start()
	a.Start()
	eventually(t, "the authority has heard of it", func() bool {
		master, _ := f.record()
		return master.GetText() == next && master.GetNext() == nil
	})
}

func TestARekeyThatWasKilledHalfwayIsFinished(t *testing.T) {
	t.Parallel()
	f := startSigned(t, fleettest.StartAuthority(t), "salt1")
	lost := f.stageKey()
	require.NoError(t, os.Remove(f.pki("master.pem.next")))
	f.awaitProblem("new key, is gone")
	next := f.stageKey()
	assert.NotEqual(t, lost, next)

	f.stop()
	f.master.Stop()
	require.NoError(t, os.Remove(f.pki(signatureFile)))
	require.NoError(t, os.Remove(f.pki("master.pem")))
	writeFile(t, f.pki("master.pem"), readFile(t, f.pki("master.pem.next")))
	f.restart()
	f.requirePair("master", next)
}

func TestAMasterWhoseKeyIsLostIsRekeyed(t *testing.T) {
	t.Parallel()
	f := startSigned(t, fleettest.StartAuthority(t), "salt1")
	f.master.Stop()
	require.NoError(t, os.Remove(f.pki("master.pem")))
	require.NoError(t, os.Remove(f.pki("master.pub")))
	f.awaitProblem("master rekey salt1")
	old, _ := f.record()
	require.NoError(t, f.order(rekeyOrder))
	eventually(t, "it has another key", func() bool {
		master, _ := f.record()
		return master.GetText() != old.GetText()
	})
	master, _ := f.record()
	f.requirePair("master", master.GetText())
}

// returnState is a minion's return of the state that gives it a signing key.
func (f *frontend) returnState(id, signingKey string, result *bool) {
	key, err := keystore.ParseKey([]byte(signingKey))
	require.NoError(f.t, err)
	name := "file_|-fleetpki-master-sign-" + key.Identity + "_|-" + filepath.Join("pki", "master_sign.pub") + "_|-managed"
	f.master.Fire("salt/job/1/ret/"+id, map[string]any{"return": map[string]any{name: map[string]any{"result": result, "comment": strings.Repeat("x", 2000)}}})
}

func awaitUnmoved(t *testing.T, a *fleettest.Authority, notMoved, unknown string) {
	t.Helper()
	eventually(t, "these have not moved: "+notMoved+", and these are unknown: "+unknown, func() bool {
		page, err := a.Admin.ListUnmoved(t.Context(), &pb.ListUnmovedRequest{})
		require.NoError(t, err)
		return strings.Join(page.GetNotMoved(), " ") == notMoved && strings.Join(page.GetUnknown(), " ") == unknown
	})
}

// awaitSignedBy waits until a minion that holds this key would trust the master's files.
func (f *frontend) awaitSignedBy(signingKey string) {
	f.t.Helper()
	key, err := keystore.ParseKey([]byte(signingKey))
	require.NoError(f.t, err)
	eventually(f.t, f.name+" has its signature", func() bool {
		return keystore.VerifyMaster(key.Public(), readFile(f.t, f.pki("master.pub")), readFile(f.t, f.pki(f.name+"_pubkey_signature")), crypto.SHA1) == nil
	})
	assert.Equal(f.t, signingKey, readFile(f.t, f.pki("master_sign.pub")))
}

func TestTheSigningKeyChangesOnlyAfterTheMinions(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	one, two := startSigned(t, a, "salt1"), startSigned(t, a, "salt2")
	one.enrolMinion("web1", fleettest.SaltKey(t, 1))
	one.enrolMinion("web2", fleettest.SaltKey(t, 2))
	step := func(r *pb.RotateSigningRequest) bool {
		t.Helper()
		reply, err := a.Admin.RotateSigning(t.Context(), r)
		require.NoError(t, err)
		return reply.GetChanged()
	}

	// The first attempt is given up after one master has moved.
	assert.True(t, step(&pb.RotateSigningRequest{Step: begin}))
	assert.False(t, step(&pb.RotateSigningRequest{Step: begin}))
	_, signing := one.record()
	old, dropped := signing.GetPublicKey(), signing.GetNextKey()
	require.ErrorContains(t, one.order(rekeyOrder), "is being replaced")
	assert.True(t, step(&pb.RotateSigningRequest{Step: activate, Frontends: []string{"salt2"}, Force: true}))
	two.awaitSignedBy(dropped)
	one.awaitSignedBy(old)
	two.returnState("web1", dropped, new(true))
	awaitUnmoved(t, a, "", "web2")
	assert.True(t, step(&pb.RotateSigningRequest{Step: abandon}))
	two.awaitSignedBy(old)
	awaitUnmoved(t, a, "web1", "web2")
	require.ErrorContains(t, one.order(rekeyOrder), "(2, such as web1, web2)")

	step(&pb.RotateSigningRequest{Step: begin})
	_, signing = one.record()
	next := signing.GetNextKey()
	one.returnState("web1", next, new(true))
	one.returnState("web2", next, nil)
	awaitUnmoved(t, a, "web2", "")
	_, err := a.Admin.RotateSigning(t.Context(), &pb.RotateSigningRequest{Step: activate})
	require.ErrorContains(t, err, "(1, such as web2)")
	two.returnState("web2", next, new(true))
	awaitUnmoved(t, a, "", "")

	two.stop()
	eventually(t, "the authority misses it", func() bool { return !connected(t, a, "salt2") })
	_, err = a.Admin.RotateSigning(t.Context(), &pb.RotateSigningRequest{Step: activate})
	require.ErrorContains(t, err, "salt2 is not connected")
	assert.True(t, step(&pb.RotateSigningRequest{Step: activate, Force: true}))
	assert.False(t, step(&pb.RotateSigningRequest{Step: activate}))
	two.restart()
	for _, f := range []*frontend{one, two} {
		f.awaitSignedBy(next)
		f.awaitSigning()
	}
	_, signing = one.record()
	assert.Equal(t, next, signing.GetPublicKey())
	endorsed, err := x509.ParseCertificate(signing.GetCertificate())
	require.NoError(t, err)
	text, err := keystore.PublicText(endorsed.PublicKey.(*rsa.PublicKey))
	require.NoError(t, err)
	assert.Equal(t, next, text, "bootstrap gives new minions that key")
	one.stageKey()
}

func connected(t *testing.T, a *fleettest.Authority, name string) bool {
	status, err := a.Admin.Status(t.Context(), &pb.StatusRequest{})
	require.NoError(t, err)
	return slices.ContainsFunc(status.GetFrontends(), func(f *pb.FrontendStatus) bool { return f.GetName() == name && f.GetConnected() })
}
