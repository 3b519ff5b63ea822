package authority_test

import (
	"crypto"
	"crypto/x509"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/statement"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

// signedBy returns a check-in of web1 with all that said leaves out.
func signedBy(t *testing.T, key crypto.Signer, said *pb.CheckIn) *pb.CheckInRequest {
	whole := &pb.CheckIn{Name: "web1", KeyIdentity: state.KeyIdentity(key.Public()), Time: timestamppb.Now(), Holding: &pb.Holding{}}
	proto.Merge(whole, said)
	text, err := proto.Marshal(whole)
	require.NoError(t, err)
	request := &pb.CheckInRequest{Statement: text}
	request.Signature, err = statement.CheckIn(request).Sign(key)
	require.NoError(t, err)
	return request
}

func rekeyTo(t *testing.T, next, old crypto.Signer) *pb.CheckIn {
	request, err := statement.NewKeyRequest(next, state.KeyIdentity(old.Public()))
	require.NoError(t, err)
	return &pb.CheckIn{NewKeyRequest: request}
}

func TestAFrontendCannotRekeyAHost(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	via, own := frontend(a, "fe1"), fleettest.NewKey(t)
	key := a.Enrol("web1").PrivateKey.(crypto.Signer)
	before := revision(t, a)

	forged := rekeyTo(t, own, key)
	forged.KeyIdentity = state.KeyIdentity(key.Public())
	_, err := via.CheckIn(t.Context(), signedBy(t, own, forged))
	requireKind(t, err, errkind.Conflict, "not signed by the key of web1")

	altered := signedBy(t, own, forged)
	altered.Signature = signedBy(t, key, nil).GetSignature()
	_, err = via.CheckIn(t.Context(), altered)
	requireKind(t, err, errkind.Conflict, "not signed by the key of web1")

	_, err = via.CheckIn(t.Context(), signedBy(t, own, nil))
	requireKind(t, err, errkind.Conflict, "certified for another key")

	_, err = via.CheckIn(t.Context(), signedBy(t, key, &pb.CheckIn{Time: timestamppb.New(time.Now().Add(-2 * day))}))
	requireKind(t, err, errkind.Conflict, "clock")

	_, err = via.CheckIn(t.Context(), signedBy(t, key, rekeyTo(t, own, own)))
	requireKind(t, err, errkind.Invalid, "not made for this rekey")

	_, err = via.CheckIn(t.Context(), signedBy(t, key, &pb.CheckIn{Holding: &pb.Holding{Serial: make([]byte, 100)}}))
	requireKind(t, err, errkind.Invalid, "no check-in")
	assert.Equal(t, before, revision(t, a))
}

func TestARekeyEndsTheOneThatAThiefBegan(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	via, ours, theirs := frontend(a, "fe1"), fleettest.NewKey(t), fleettest.NewKey(t)
	old := a.Enrol("web1").PrivateKey.(crypto.Signer)
	certify := func(next crypto.Signer) *x509.Certificate {
		reply, err := via.CheckIn(t.Context(), signedBy(t, old, rekeyTo(t, next, old)))
		require.NoError(t, err)
		cert, err := x509.ParseCertificate(reply.GetCertificate())
		require.NoError(t, err)
		return cert
	}
	stolen, cert := certify(theirs), certify(ours)
	assert.Equal(t, cert, certify(ours), "a retry signs nothing new")

	reply, err := via.CheckIn(t.Context(), signedBy(t, ours, nil))
	require.NoError(t, err)
	assert.True(t, reply.GetRekeyed())
	assert.True(t, a.Puppet().Lists(stolen))
	for _, key := range []crypto.Signer{old, theirs} {
		_, err = via.CheckIn(t.Context(), signedBy(t, key, nil))
		requireKind(t, err, errkind.Conflict, "certified for another key")
	}
}

func TestRevocationCoversAKeyThatAwaitsUse(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	via, next := frontend(a, "fe1"), fleettest.NewKey(t)
	old := a.Enrol("web1").PrivateKey.(crypto.Signer)
	_, err := via.CheckIn(t.Context(), signedBy(t, old, rekeyTo(t, next, old)))
	require.NoError(t, err)
	outcomes(t)(a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("web1"), Reason: state.ReasonKeyCompromise}))
	_, err = via.CheckIn(t.Context(), signedBy(t, next, nil))
	requireKind(t, err, errkind.Conflict, "is revoked")

	other := a.Enrol("web2").PrivateKey.(crypto.Signer)
	said := rekeyTo(t, next, other)
	said.Name = "web2"
	reply, err := via.CheckIn(t.Context(), signedBy(t, other, said))
	require.NoError(t, err)
	assert.Contains(t, reply.GetRefusal(), "compromised")
}

func TestNoCheckInPassesTheEndThatAnAdminGave(t *testing.T) {
	t.Parallel()
	var now clock
	a := fleettest.StartAuthority(t, now.install)
	via, key := frontend(a, "fe1"), fleettest.NewKey(t)
	a.Puppet().Submit("web1", fleettest.CSR(t, "web1", key))
	outcomes(t)(a.Admin.Sign(t.Context(), &pb.SignRequest{Selection: fleettest.Names("web1"), Ttl: durationpb.New(time.Hour)}))
	signed := a.Puppet().Certificate("web1")

	reply, err := via.CheckIn(t.Context(), signedBy(t, key, &pb.CheckIn{Within: durationpb.New(30 * day)}))
	require.NoError(t, err)
	assert.Equal(t, signed.Raw, reply.GetCertificate())
	assert.Contains(t, reply.GetLimit(), "an admin has given")

	now.advance(2 * time.Hour)
	for _, said := range []*pb.CheckIn{nil, rekeyTo(t, fleettest.NewKey(t), key)} {
		reply, err = via.CheckIn(t.Context(), signedBy(t, key, said))
		require.NoError(t, err)
		assert.Equal(t, signed.Raw, reply.GetCertificate())
		assert.Contains(t, reply.GetRefusal(), "only until")
	}
}

func TestAKeyCompromiseReachesTheKeyThatAThiefMovedFrom(t *testing.T) {
	t.Parallel()
	for _, cleanedFirst := range []bool{false, true} {
		a := fleettest.StartAuthority(t)
		via := frontend(a, "fe1")
		move := func(old crypto.Signer) crypto.Signer {
			next := fleettest.NewKey(t)
			_, err := via.CheckIn(t.Context(), signedBy(t, old, rekeyTo(t, next, old)))
			require.NoError(t, err)
			reply, err := via.CheckIn(t.Context(), signedBy(t, next, nil))
			require.NoError(t, err)
			require.True(t, reply.GetRekeyed())
			return next
		}
		clean := func() { outcomes(t)(a.Admin.Clean(t.Context(), &pb.CleanRequest{Selection: fleettest.Names("web1")})) }
		earlier := a.Enrol("web1").PrivateKey.(crypto.Signer)
		move(earlier)
		clean()
		stolen := a.Enrol("web1").PrivateKey.(crypto.Signer)
		move(move(stolen))
		if cleanedFirst {
			clean()
		}
		outcomes(t)(a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("web1"), Reason: state.ReasonKeyCompromise}))

		enrol := func(name string, key crypto.Signer) string {
			a.Puppet().Submit(name, fleettest.CSR(t, name, key))
			reply, err := a.Admin.Sign(t.Context(), &pb.SignRequest{Selection: fleettest.Names(name)})
			require.NoError(t, err)
			return reply.GetDecision().GetOutcomes()[0].GetMessage()
		}
		assert.Contains(t, enrol("web2", stolen), "compromised")
		assert.NotContains(t, enrol("web3", earlier), "compromised", "that was an earlier holder of the name")
	}
}
