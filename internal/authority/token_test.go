package authority_test

import (
	"crypto"
	"crypto/x509"
	"encoding/asn1"
	"encoding/pem"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.step.sm/crypto/x509util"
	"google.golang.org/protobuf/encoding/protojson"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/api/puppetapi"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func agentToken(name string, altNames ...string) *pb.CreateTokenRequest {
	return &pb.CreateTokenRequest{Grant: &pb.Grant{Role: pb.Role_ROLE_AGENT, Name: name, AltNames: altNames}}
}

// knockWith submits a new key as a stock agent does, with the whole token.
func knockWith(t *testing.T, a *fleettest.Authority, name, password string, altNames ...string) fleettest.Reply {
	t.Helper()
	return a.Puppet().Submit(name, fleettest.CSRWithPassword(t, name, fleettest.NewKey(t), password, altNames...))
}

func enrolMinion(t *testing.T, a *fleettest.Authority, id string, seed int, secret token.Token) fleettest.Reply {
	t.Helper()
	key, err := keystore.ParseKey([]byte(fleettest.SaltKey(t, seed)))
	require.NoError(t, err)
	spki, err := x509.MarshalPKIXPublicKey(key.Public())
	require.NoError(t, err)
	body, err := protojson.Marshal(&pb.EnrolMinionRequest{Id: id, PublicKey: key.Text, Proof: secret.Prove(token.SaltClaim(id, spki))})
	require.NoError(t, err)
	return a.Puppet().Do(http.MethodPost, puppetapi.MinionKeyPath, body)
}

func TestOneUseAdmitsOneNameToBoth(t *testing.T) {
	a := fleettest.StartAuthority(t)
	secret := a.Token(agentToken("web*"))
	require.Equal(t, http.StatusOK, a.Puppet().Submit("web1", fleettest.CSR(t, "web1", fleettest.NewKey(t))).Status, "a squatter")
	offer(t, frontend(a, "fe1"), "web1", fleettest.SaltKey(t, 9))

	require.Equal(t, http.StatusOK, knockWith(t, a, "web1", secret.Reveal()).Status)
	assert.Contains(t, enrolMinion(t, a, "web2", 1, secret).Body, "has already been used")
	for range 2 {
		assert.Contains(t, enrolMinion(t, a, "web1", 1, secret).Body, "STATE_ACCEPTED")
	}
	assert.Contains(t, enrolMinion(t, a, "web1", 2, secret).Body, "has already been used")
	assert.Equal(t, []string{"web1 SIGNED", "web1 ACCEPTED"}, rows(list(t, a.Admin, &pb.ListRequest{})))

	outcomes(t)(a.Admin.Clean(t.Context(), &pb.CleanRequest{Selection: fleettest.Names("web1")}))
	knockWith(t, a, "web1", secret.Reveal())
	enrolMinion(t, a, "web1", 1, secret)
	assert.Equal(t, []string{"web1 REQUESTED"}, rows(list(t, a.Admin, &pb.ListRequest{})), "a spent token does not bring a cleaned host back")
}

func TestARevokedHostCannotUseTheRestOfItsToken(t *testing.T) {
	a := fleettest.StartAuthority(t)
	agent, minion := a.Token(agentToken("agent")), a.Token(agentToken("minion"))
	require.Equal(t, http.StatusOK, knockWith(t, a, "agent", agent.Reveal()).Status)
	require.Equal(t, http.StatusOK, enrolMinion(t, a, "minion", 1, minion).Status)
	outcomes(t)(a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("agent", "minion")}))

	assert.Contains(t, enrolMinion(t, a, "agent", 2, agent).Body, "has already been used")
	knockWith(t, a, "minion", minion.Reveal())
	assert.ElementsMatch(t, []string{"agent REVOKED", "minion REJECTED", "minion REQUESTED"}, rows(list(t, a.Admin, &pb.ListRequest{})))
}

func TestExactlyOneOfTheRacersGetsIn(t *testing.T) {
	a := fleettest.StartAuthority(t)
	request := agentToken("*")
	request.Replace = true
	secret := a.Token(request)
	var group sync.WaitGroup
	var admitted atomic.Int32
	for i := range 16 {
		name, key := fmt.Sprint("web", i%4), fleettest.NewKey(t)
		spki, err := x509.MarshalPKIXPublicKey(key.Public())
		require.NoError(t, err)
		csr := fleettest.CSRWithPassword(t, name, key, token.EncodeProof(secret.Prove(token.PuppetClaim(name, spki))))
		group.Go(func() {
			if a.Puppet().Submit(name, csr).Status == http.StatusOK {
				admitted.Add(1)
			}
		})
	}
	group.Wait()
	assert.EqualValues(t, 1, admitted.Load())
	assert.Len(t, list(t, a.Admin, &pb.ListRequest{}), 1)
}

func TestAProofFitsOneKeyOnly(t *testing.T) {
	a := fleettest.StartAuthority(t)
	spki, err := x509.MarshalPKIXPublicKey(fleettest.NewKey(t).Public())
	require.NoError(t, err)
	stolen := token.EncodeProof(a.Token(agentToken("web1")).Prove(token.PuppetClaim("web1", spki)))
	assert.Equal(t, http.StatusBadRequest, knockWith(t, a, "web1", stolen).Status)
	assert.Empty(t, list(t, a.Admin, &pb.ListRequest{}))
}

func TestAWaitingRequestSaysWhyAndKeepsNoToken(t *testing.T) {
	var now clock
	a := fleettest.StartAuthority(t, now.install)
	frontend(a, "fe1")
	expired := a.Token(agentToken("expired")).Reveal()
	now.advance(2 * day)
	revoked := a.Token(agentToken("revoked"))
	_, err := a.Admin.RevokeToken(t.Context(), &pb.RevokeTokenRequest{Id: token.ID(revoked.PublicKey())})
	require.NoError(t, err)
	wide := a.Token(agentToken("*")).Reveal()
	tests := []struct {
		name, password, altName, want string
	}{
		{"expired", expired, "expired", "expired at"},
		{"revoked", revoked.Reveal(), "revoked", "has been revoked"},
		{"other", a.Token(agentToken("web*")).Reveal(), "other", "does not cover"},
		{"cut", wide[:len(wide)-3], "cut", "mistyped"},
		{"alt", wide, "puppet", "does not allow the alt name"},
		{"fe1", wide, "fe1", "a name of an authority or a frontend"},
		{"admin", a.Token(&pb.CreateTokenRequest{Grant: &pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "admin"}}).Reveal(), "admin", "for the role admin"},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			csr := fleettest.CSRWithPassword(t, tt.name, fleettest.NewKey(t), tt.password, tt.altName)
			require.Equal(t, http.StatusOK, a.Puppet().Submit(tt.name, csr).Status)
			entry := show(t, a, tt.name).GetEntries()[0]
			assert.Equal(t, pb.State_STATE_REQUESTED, entry.GetState())
			assert.Contains(t, entry.GetNote(), tt.want)
			sent, _ := pem.Decode(csr)
			assert.Equal(t, ca.Fingerprint(sent.Bytes), entry.GetFingerprint(), "the agent prints this one")

			stored, err := os.ReadFile(filepath.Join(a.Dir, "store.db"))
			require.NoError(t, err)
			assert.NotContains(t, string(stored), tt.password[50:90])

			selection := &pb.Selection{Targets: []*pb.Target{{Name: tt.name, Fingerprint: entry.GetFingerprint()}}}
			assert.Equal(t, []pb.Result{changed}, results(outcomes(t)(a.Admin.Sign(t.Context(), &pb.SignRequest{Selection: selection, AllowAltNames: true}))))
		})
	}
}

func TestOnlyThePolicyProgramSeesAChallengePassword(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("needs sh")
	}
	const password = "fleet-wide-secret"
	program := filepath.Join(t.TempDir(), "policy")
	require.NoError(t, os.WriteFile(program, []byte("#!/bin/sh\ncat >\"$0.input\"\nexit 1\n"), 0o700))
	a := fleettest.StartAuthority(t, func(o *authority.Options) { o.Autosign = program })
	key := fleettest.NewKey(t)
	csr := fleettest.CSRWithPassword(t, "web1", key, password)
	require.Equal(t, http.StatusOK, a.Puppet().Submit("web1", csr).Status)
	assert.Contains(t, a.Puppet().Submit("web1", csr).Body, "the same key has asked before")

	input, err := os.ReadFile(program + ".input")
	require.NoError(t, err)
	assert.Equal(t, csr, input)
	entry := show(t, a, "web1").GetEntries()[0]
	for _, text := range []string{a.Puppet().Get("certificate_request/web1").Body, entry.GetPem()} {
		block, _ := pem.Decode([]byte(text))
		assert.NotContains(t, string(block.Bytes), password)
	}
	stored, err := os.ReadFile(filepath.Join(a.Dir, "store.db"))
	require.NoError(t, err)
	assert.NotContains(t, string(stored), password)

	sent, _ := pem.Decode(csr)
	assert.Equal(t, ca.Fingerprint(sent.Bytes), entry.GetFingerprint(), "the agent prints this one")
	selection := &pb.Selection{Targets: []*pb.Target{{Name: "web1", Fingerprint: entry.GetFingerprint()}}}
	assert.Equal(t, []pb.Result{changed}, results(outcomes(t)(a.Admin.Sign(t.Context(), &pb.SignRequest{Selection: selection}))))
	assert.True(t, ca.SameKey(key.Public(), a.Puppet().Certificate("web1").PublicKey))
}

func TestReplaceSwapsTheKeysInOneChange(t *testing.T) {
	a := fleettest.StartAuthority(t)
	old, first := a.Enrol("web1"), a.Token(agentToken("web1", "www"))
	require.Equal(t, http.StatusOK, enrolMinion(t, a, "web1", 1, first).Status)
	plain := a.Token(agentToken("web1"))
	assert.Contains(t, knockWith(t, a, "web1", plain.Reveal()).Body, "--replace")
	assert.Contains(t, enrolMinion(t, a, "web1", 2, plain).Body, "--replace")

	for rebuild := range 10 {
		request := agentToken("web1", "www")
		request.Replace = true
		secret := a.Token(request)
		before := revision(t, a)
		require.Equal(t, http.StatusOK, knockWith(t, a, "web1", secret.Reveal()+"\n", "www").Status)
		require.Equal(t, http.StatusOK, enrolMinion(t, a, "web1", 2+rebuild, secret).Status)
		assert.Equal(t, before+2, revision(t, a))
	}
	assert.True(t, a.Puppet().Lists(old.Leaf))
	assert.False(t, a.Puppet().Lists(a.Puppet().Certificate("web1")))
	assert.Equal(t, []string{"web1 SIGNED", "web1 REJECTED", "web1 ACCEPTED"}, rows(list(t, a.Admin, &pb.ListRequest{})))
}

func TestALimitedAdminsTokensStayWithinItsPatterns(t *testing.T) {
	a := fleettest.StartAuthority(t)
	conn, _ := a.Join(&pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "limited", Patterns: []string{"web?"}})
	limited := pb.NewAdminServiceClient(conn)
	for _, request := range []*pb.CreateTokenRequest{agentToken("db1"), agentToken("web1", "puppet")} {
		_, err := limited.CreateToken(t.Context(), request)
		requireKind(t, err, errkind.Forbidden, "outside the patterns")
	}
	made, err := limited.CreateToken(t.Context(), agentToken("web*"))
	require.NoError(t, err)
	knockWith(t, a, "web-admin", made.GetToken())
	knockWith(t, a, "web1", made.GetToken())
	assert.Equal(t, []string{"web-admin REQUESTED", "web1 SIGNED"}, rows(list(t, a.Admin, &pb.ListRequest{})))

	_, err = limited.RevokeToken(t.Context(), &pb.RevokeTokenRequest{Id: token.ID(a.Token(agentToken("db1")).PublicKey())})
	requireKind(t, err, errkind.NotFound, "no token has this id")
}

func TestTheCAVouchesForMasterSign(t *testing.T) {
	a := fleettest.StartAuthority(t)
	assert.Equal(t, http.StatusNotFound, a.Puppet().Get(puppetapi.MasterSignPath).Status)
	var certs []*x509.Certificate
	for range 2 {
		public, err := importSigning(t, a, ca.RSA2048)
		require.NoError(t, err)
		served, err := ca.ParseCertificates([]byte(a.Puppet().Get(puppetapi.MasterSignPath).Body))
		require.NoError(t, err)
		assert.True(t, ca.SameKey(public, served[0].PublicKey))
		assert.True(t, strings.HasSuffix(served[0].URIs[0].String(), "master-sign"))
		certs = append(certs, served[0])
	}
	assert.True(t, a.Puppet().Lists(certs[0]), "the replaced key's certificate is revoked")
	assert.False(t, a.Puppet().Lists(certs[1]))
}

func TestReplaceForTheSameKeyKeepsExtensionsAndAltNames(t *testing.T) {
	a := fleettest.StartAuthority(t)
	const role, zone = 13, 20
	replace := func(key crypto.Signer, facts map[int]string, asked []string, allowed ...string) fleettest.Reply {
		request := agentToken("db1", allowed...)
		request.Replace = true
		template := x509util.CertificateRequest{Subject: x509util.Subject{CommonName: "db1"}, DNSNames: asked, ChallengePassword: a.Token(request).Reveal(), Signer: key}
		for member, value := range facts {
			template.Extensions = append(template.Extensions, x509util.Extension{
				ID: x509util.ObjectIdentifier(asn1.ObjectIdentifier{1, 3, 6, 1, 4, 1, 34380, 1, 1, member}), Value: []byte(value),
			})
		}
		csr, err := template.GetCertificateRequest()
		require.NoError(t, err)
		return a.Puppet().Submit("db1", ca.EncodeRequest(csr.Raw))
	}
	requireHolds := func(facts map[string]string, altNames ...string) {
		t.Helper()
		cert := a.Puppet().Certificate("db1")
		require.False(t, a.Puppet().Lists(cert))
		require.Equal(t, facts, state.ExtensionValues(ca.SubjectOf(cert)))
		require.ElementsMatch(t, append(altNames, "db1"), cert.DNSNames)
	}
	key := fleettest.NewKey(t)
	require.Equal(t, http.StatusOK, replace(key, map[int]string{role: "db"}, []string{"pgsql"}, "pgsql").Status)

	require.Equal(t, http.StatusOK, replace(key, nil, nil).Status)
	requireHolds(map[string]string{"pp_role": "db"}, "pgsql")

	both := map[string]string{"pp_role": "db", "pp_zone": "a"}
	require.Equal(t, http.StatusOK, replace(key, map[int]string{zone: "a"}, []string{"www"}, "www").Status)
	requireHolds(both, "pgsql", "www")

	assert.Contains(t, replace(key, map[int]string{role: "web"}, nil).Body, "another value of pp_role")
	requireHolds(both, "pgsql", "www")

	outcomes(t)(a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("db1")}))
	assert.Contains(t, replace(key, nil, nil).Body, "does not allow the alt name", "a revocation took them away")
	require.Equal(t, http.StatusOK, replace(key, nil, nil, "pgsql", "www").Status)
	requireHolds(both, "pgsql", "www")

	require.Equal(t, http.StatusOK, replace(fleettest.NewKey(t), map[int]string{role: "web"}, nil).Status)
	requireHolds(map[string]string{"pp_role": "web"})
}
