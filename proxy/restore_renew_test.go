package proxy_test

import (
	"crypto"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/api/puppetapi"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/link/statement"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
	"github.com/fleetpki/fleetpki/proxy"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

// checkIn sends the authority a host's statement, which asks for a rekey if next is set.
func checkIn(t *testing.T, a *fleettest.Authority, name string, key, next crypto.Signer) fleettest.Reply {
	t.Helper()
	said, request := &pb.CheckIn{Name: name, KeyIdentity: state.KeyIdentity(key.Public()), Time: timestamppb.Now()}, &pb.CheckInRequest{}
	var err error
	if next != nil {
		said.NewKeyRequest, err = statement.NewKeyRequest(next, said.GetKeyIdentity())
		require.NoError(t, err)
	}
	request.Statement, err = proto.Marshal(said)
	require.NoError(t, err)
	request.Signature, err = statement.CheckIn(request).Sign(key)
	require.NoError(t, err)
	body, err := protojson.Marshal(request)
	require.NoError(t, err)
	return a.Puppet().Do(http.MethodPost, "check_in", body)
}

func TestARevokedHostCannotCheckInPastARestore(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	f := startFrontend(t, a, "fe1")
	stolen, honest := a.Enrol("stolen").PrivateKey.(crypto.Signer), a.Enrol("honest").PrivateKey.(crypto.Signer)
	path := takeBackup(t, a)
	revoke(t, a, fleettest.Names("stolen"))
	f.awaitSameCRLs()
	f.stop()
	restore(t, a, path)

	require.Contains(t, checkIn(t, a, "stolen", stolen, fleettest.NewKey(t)).Body, "fe1 has yet to say")
	require.NotContains(t, checkIn(t, a, "honest", honest, nil).Body, "refusal")
	f.start()
	eventually(t, "another host can rekey", func() bool {
		return !strings.Contains(checkIn(t, a, "honest", honest, fleettest.NewKey(t)).Body, "refusal")
	})
	require.Contains(t, checkIn(t, a, "stolen", stolen, fleettest.NewKey(t)).Body, "is revoked")
}

func TestARestoreGivesNoGraceToAHostThatWasRevoked(t *testing.T) {
	t.Parallel()
	var ahead atomic.Int64
	now := func() time.Time { return time.Now().Add(time.Duration(ahead.Load())) }
	a := fleettest.StartAuthority(t, func(o *authority.Options) { o.Now, o.CertTTL = now, time.Hour })
	f := newFrontend(t, a, "fe1")
	f.run = proxy.RunWithClock(now, time.Hour)
	f.start()
	stolen, honest := a.Enrol("stolen").PrivateKey.(crypto.Signer), a.Enrol("honest").PrivateKey.(crypto.Signer)
	path := takeBackup(t, a)
	ahead.Store(int64(2 * time.Hour))
	revoke(t, a, fleettest.Names("stolen"))
	f.awaitSameCRLs()
	f.stop()
	restore(t, a, path)

	require.Contains(t, checkIn(t, a, "stolen", stolen, nil).Body, "fe1 has yet to say")
	f.start()
	eventually(t, "a host that only lapsed renews", func() bool { return !strings.Contains(checkIn(t, a, "honest", honest, nil).Body, "refusal") })
	require.Contains(t, checkIn(t, a, "stolen", stolen, nil).Body, "is revoked")
}

func TestAHostNewerThanTheBackupKeepsItsBarOrItsLifetime(t *testing.T) {
	t.Parallel()
	const week = 7 * 24 * time.Hour
	a := fleettest.StartAuthority(t)
	f := startFrontend(t, a, "fe1")
	path, key := takeBackup(t, a), fleettest.NewKey(t)
	secret := a.Token(&pb.CreateTokenRequest{Grant: &pb.Grant{Role: pb.Role_ROLE_AGENT, Name: "short"}, Terms: &pb.Terms{CertTtl: durationpb.New(week)}})
	require.Equal(t, http.StatusOK, a.Puppet().Submit("short", fleettest.CSRWithPassword(t, "short", key, secret.Reveal())).Status)
	short := a.Puppet().Certificate("short")
	a.Enrol("revoked")
	a.Enrol("cleaned")
	revoke(t, a, fleettest.Names("revoked"))
	clean(t, a, "cleaned")
	f.awaitReplica()
	f.awaitSameCRLs()
	f.stop()
	restore(t, a, path)
	f.start()
	eventually(t, "the revoked serial has its name", func() bool {
		shown, err := a.Admin.Show(t.Context(), &pb.ShowRequest{Name: "revoked"})
		return err == nil && len(shown.GetHistory()) > 0
	})
	settle(t, a, false, awaitLosses(t, a, 1)...)

	require.Contains(t, a.Puppet().Submit("revoked", fleettest.CSR(t, "revoked", fleettest.NewKey(t))).Body, "fleetpki clean revoked")
	a.Enrol("cleaned")
	clean(t, a, "revoked")
	a.Enrol("revoked")
	renewed := renew(t, a, tls.Certificate{Certificate: [][]byte{short.Raw}, PrivateKey: key, Leaf: short})
	require.WithinDuration(t, time.Now().Add(week), renewed.Leaf.NotAfter, time.Hour)
}

func TestARuleGoesOnReplacingAMinionAfterARestore(t *testing.T) {
	t.Parallel()
	a, issuer := fleettest.StartAuthority(t), fleettest.NewIssuer(t, "https://issuer.test")
	f := startFrontend(t, a, "fe1")
	a.UsePolicy(fmt.Sprintf(`{identities: {lab: {issuer: %q, jwks: '%s'}}, rules: [{name: web, identity: lab, claims: {sub: vm}, names: "web*", may: [replace]}]}`, issuer.URL, issuer.JWKS()))
	root := a.Token(&pb.CreateTokenRequest{Grant: &pb.Grant{Role: pb.Role_ROLE_AGENT, Name: "unused"}}).Root()
	enrol := func(id string, seed int) fleettest.Reply {
		key, err := keystore.ParseKey([]byte(fleettest.SaltKey(t, seed)))
		require.NoError(t, err)
		spki, err := x509.MarshalPKIXPublicKey(key.Public())
		require.NoError(t, err)
		jwt := issuer.Sign(token.SaltClaim(id, spki).Audience(root), fleettest.Claims{"sub": "vm"})
		body, err := protojson.Marshal(&pb.EnrolMinionRequest{Id: id, PublicKey: key.Text, Identity: jwt})
		require.NoError(t, err)
		return a.Puppet().Do(http.MethodPost, puppetapi.MinionKeyPath, body)
	}
	boot := func(id string, seed int) int { return enrol(id, seed).Status }
	// The backup has the first two keys of web1, and none of web2.
	require.Equal(t, []int{http.StatusOK, http.StatusOK}, []int{boot("web1", 7), boot("web1", 0)})
	// A rival's key, which is denied, must not count as one that an admin turned away.
	f.knock("web1", fleettest.SaltKey(t, 6))
	eventually(t, "the rival is on record", func() bool { return len(states(t, a, "web1")) == 3 })
	path := takeBackup(t, a)
	require.Equal(t, []int{http.StatusOK, http.StatusOK, http.StatusOK}, []int{boot("web1", 1), boot("web2", 2), boot("web2", 3)})
	f.awaitReplica()
	f.stop()
	restore(t, a, path)
	f.start()
	losses := awaitLosses(t, a, 4)
	require.Contains(t, enrol("web1", 4).Body, "fleetpki settle")
	settle(t, a, false, losses...)

	require.Equal(t, []int{http.StatusConflict, http.StatusConflict}, []int{boot("web1", 0), boot("web2", 2)}, "a replaced key stays out")
	require.Equal(t, []int{http.StatusOK, http.StatusOK}, []int{boot("web1", 4), boot("web2", 5)})
	requireSoundStore(t, a)
}
