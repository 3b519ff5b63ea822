package admission_test

import (
	"crypto"
	"crypto/x509"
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
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/api/puppetapi"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

const (
	changed   = pb.Result_RESULT_CHANGED
	refused   = pb.Result_RESULT_REFUSED
	forbidden = pb.Result_RESULT_FORBIDDEN
)

// fleet is an authority with a frontend, fe1, that agents also dial as "puppet".
type fleet struct {
	*fleettest.Authority
	t        *testing.T
	frontend pb.FrontendServiceClient
}

func startFleet(t *testing.T, configure ...func(*authority.Options)) fleet {
	t.Helper()
	t.Parallel()
	a := fleettest.StartAuthority(t, configure...)
	conn, _ := a.Join(&pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "fe1", AltNames: []string{"puppet"}})
	return fleet{a, t, pb.NewFrontendServiceClient(conn)}
}

// limitedAdmin joins as alice.
func (f fleet) limitedAdmin(patterns ...string) pb.AdminServiceClient {
	conn, _ := f.Join(&pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "alice", Patterns: patterns})
	return pb.NewAdminServiceClient(conn)
}

// token has an admin make an agent's token.
func (f fleet) token(by pb.AdminServiceClient, name string, uses uint32, replace bool, altNames ...string) token.Token {
	reply, err := by.CreateToken(f.t.Context(), &pb.CreateTokenRequest{Grant: &pb.Grant{Role: pb.Role_ROLE_AGENT, Name: name, AltNames: altNames}, Uses: uses, Replace: replace})
	require.NoError(f.t, err)
	secret, err := token.Parse(reply.GetToken())
	require.NoError(f.t, err)
	return secret
}

func (f fleet) spki(key crypto.Signer) []byte {
	der, err := x509.MarshalPKIXPublicKey(key.Public())
	require.NoError(f.t, err)
	return der
}

func (f fleet) saltText(key crypto.Signer) string {
	return string(pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: f.spki(key)}))
}

func (f fleet) request(name string, key crypto.Signer, altNames ...string) fleettest.Reply {
	return f.Puppet().Submit(name, fleettest.CSR(f.t, name, key, func(r *x509.CertificateRequest) { r.DNSNames = altNames }))
}

func (f fleet) bootPuppet(secret token.Token, name string, key crypto.Signer, altNames ...string) fleettest.Reply {
	proof := token.EncodeProof(secret.Prove(token.PuppetClaim(name, f.spki(key))))
	return f.Puppet().Submit(name, fleettest.CSRWithPassword(f.t, name, key, proof, altNames...))
}

func (f fleet) bootSalt(secret token.Token, id string, key crypto.Signer) fleettest.Reply {
	body, err := protojson.Marshal(&pb.EnrolMinionRequest{Id: id, PublicKey: f.saltText(key), Proof: secret.Prove(token.SaltClaim(id, f.spki(key)))})
	require.NoError(f.t, err)
	return f.Puppet().Do(http.MethodPost, puppetapi.MinionKeyPath, body)
}

func (f fleet) offer(id, text string) {
	_, err := f.frontend.Offer(f.t.Context(), &pb.OfferRequest{Keys: []*pb.OfferedKey{{Id: []byte(id), Text: []byte(text)}}})
	require.NoError(f.t, err)
}

func (f fleet) outcome(reply interface{ GetDecision() *pb.Decision }, err error) *pb.Outcome {
	f.t.Helper()
	require.NoError(f.t, err)
	return reply.GetDecision().GetOutcomes()[0]
}

func (f fleet) sign(by pb.AdminServiceClient, name string, matched bool) *pb.Outcome {
	return f.outcome(by.Sign(f.t.Context(), &pb.SignRequest{Selection: &pb.Selection{Targets: []*pb.Target{{Name: name, Matched: matched}}}, AllowAltNames: true}))
}

func (f fleet) accept(id string) *pb.Outcome {
	return f.outcome(f.Admin.Accept(f.t.Context(), &pb.AcceptRequest{Selection: fleettest.Names(id)}))
}

func (f fleet) revoke(name string, reason int32) {
	f.t.Helper()
	require.Equal(f.t, changed, f.outcome(f.Admin.Revoke(f.t.Context(), &pb.RevokeRequest{Selection: fleettest.Names(name), Reason: reason})).GetResult())
}

func (f fleet) clean(by pb.AdminServiceClient, name string) pb.Result {
	return f.outcome(by.Clean(f.t.Context(), &pb.CleanRequest{Selection: fleettest.Names(name)})).GetResult()
}

func (f fleet) renew(cert *x509.Certificate) (*x509.Certificate, error) {
	reply, err := f.frontend.RenewHost(f.t.Context(), &pb.RenewHostRequest{Certificate: cert.Raw})
	if err != nil {
		return nil, err
	}
	return x509.ParseCertificate(reply.GetCertificate())
}

func (f fleet) entry(name string) *pb.Entry {
	reply, err := f.Admin.Show(f.t.Context(), &pb.ShowRequest{Name: name})
	require.NoError(f.t, err)
	return reply.GetEntries()[0]
}

func (f fleet) ok(reply fleettest.Reply) {
	f.t.Helper()
	require.Equal(f.t, http.StatusOK, reply.Status, reply.Body)
}

// rsaKey returns a key that serves for Puppet and for Salt.
func rsaKey(t *testing.T) crypto.Signer {
	t.Helper()
	key, err := ca.RSA2048.Generate()
	require.NoError(t, err)
	return key
}

func writeFile(t *testing.T, text string, mode os.FileMode) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(path, []byte(text), mode))
	return path
}

func TestAReservedNameIsGrantedOnlyOnPurpose(t *testing.T) {
	f := startFleet(t, func(o *authority.Options) {
		o.Names, o.PuppetAdmins, o.AllowAltNames = []string{"ca.test"}, []string{"foreman"}, true
	})
	limited := f.limitedAdmin("*")
	for i, reserved := range []string{"ca.test", "fe1", "puppet", "foreman", "alice"} {
		for name, altNames := range map[string][]string{reserved: nil, fmt.Sprint("web", i): {strings.ToUpper(reserved)}} {
			key := fleettest.NewKey(t)
			assert.Contains(t, f.bootPuppet(f.token(limited, name, 1, false, altNames...), name, key, altNames...).Body, reserved+" is a name of")
			f.ok(f.request(name, key, altNames...))
			assert.Equal(t, refused, f.sign(f.Admin, name, true).GetResult(), name)
			assert.Equal(t, forbidden, f.sign(limited, name, false).GetResult(), name)
			require.Equal(t, changed, f.sign(f.Admin, name, false).GetResult(), name)

			renewed, err := f.renew(f.Puppet().Certificate(name))
			require.NoError(t, err)
			assert.NoError(t, renewed.VerifyHostname(reserved))
		}
	}
	f.ok(f.bootPuppet(f.token(f.Admin, "compiler*", 2, false, "puppet"), "compiler1", fleettest.NewKey(t), "puppet"))
}

func TestATokenGivesAReservedCertnameOnlyByItsName(t *testing.T) {
	f, key := startFleet(t), fleettest.NewKey(t)
	limited := f.limitedAdmin("*")
	assert.Contains(t, f.bootPuppet(f.token(f.Admin, "*", 5, false, "puppet"), "puppet", key).Body, "make a token that spells it out")
	f.outcome(f.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: &pb.Selection{Targets: []*pb.Target{{Name: "fe1", Kind: pb.Kind_KIND_FRONTEND}}}}))
	assert.Contains(t, f.bootPuppet(f.token(limited, "puppet", 1, false), "puppet", key).Body, "is a name of", "agents still dial a revoked frontend")
	f.ok(f.bootPuppet(f.token(f.Admin, "puppet", 1, false), "puppet", key))
}

func TestPuppetsOwnSignAllGrantsNoReservedName(t *testing.T) {
	f := startFleet(t)
	admin := f.Puppet(fleettest.Credentials(t, f.Dir, pb.Role_ROLE_ADMIN))
	signOne := func(name, userAgent string) int {
		return admin.Do(http.MethodPut, "certificate_status/"+name, []byte(`{"desired_state":"signed"}`), "Content-Type", "application/json", "User-Agent", userAgent).Status
	}
	f.ok(f.request("puppet", fleettest.NewKey(t)))
	assert.JSONEq(t, `{"signed":[],"no-csr":[],"signing-errors":["puppet"]}`, admin.Do(http.MethodPost, "sign/all", nil).Body)
	assert.Equal(t, http.StatusConflict, signOne("puppet", "PuppetserverCaCli"))
	f.ok(f.request("web1", fleettest.NewKey(t)))
	assert.Equal(t, http.StatusNoContent, signOne("web1", "PuppetserverCaCli"))
	assert.Equal(t, http.StatusNoContent, signOne("puppet", "curl"))
}

func TestACompromisedKeyNeverReturns(t *testing.T) {
	const words = "revoked as compromised"
	puppet := func(f fleet, key crypto.Signer) { f.ok(f.bootPuppet(f.token(f.Admin, "web1", 1, false), "web1", key)) }
	salt := func(f fleet, key crypto.Signer) { f.ok(f.bootSalt(f.token(f.Admin, "web1", 1, false), "web1", key)) }
	for name, tt := range map[string]struct {
		enrol   func(fleet, crypto.Signer)
		reasons []int32
	}{
		"puppet":              {puppet, []int32{state.ReasonKeyCompromise}},
		"salt":                {salt, []int32{state.ReasonKeyCompromise}},
		"puppet, found later": {puppet, []int32{0, state.ReasonKeyCompromise}},
		"salt, found later":   {salt, []int32{0, state.ReasonKeyCompromise}},
	} {
		t.Run(name, func(t *testing.T) {
			list := writeFile(t, "*\n", 0o600)
			f, key := startFleet(t, func(o *authority.Options) { o.Autosign, o.SaltAutosign = "true", list }), rsaKey(t)
			tt.enrol(f, key)
			f.ok(f.request("clone", key))
			for _, reason := range tt.reasons {
				f.revoke("web1", reason)
			}
			assert.Contains(t, f.bootPuppet(f.token(f.Admin, "web1", 1, true), "web1", key).Body, words)
			assert.Contains(t, f.bootSalt(f.token(f.Admin, "web1", 1, true), "web1", key).Body, words)
			require.Equal(t, changed, f.clean(f.Admin, "web1"))

			f.ok(f.request("other", key))
			assert.Contains(t, f.entry("other").GetNote(), words)
			assert.Contains(t, f.sign(f.Admin, "other", false).GetMessage(), words)
			f.offer("minion", strings.ReplaceAll(f.saltText(key), "\n", "\r\n"))
			assert.Contains(t, f.accept("minion").GetMessage(), words)
			assert.Equal(t, pb.State_STATE_PENDING, f.entry("minion").GetState())

			_, err := f.renew(f.Puppet().Certificate("clone"))
			require.ErrorContains(t, err, words)
			csr, _ := pem.Decode(fleettest.CSR(t, "fe1", key))
			_, err = f.frontend.CertifyCompiler(t.Context(), &pb.CertifyCompilerRequest{Csr: csr.Bytes})
			require.ErrorContains(t, err, words)
			_, err = f.Admin.ImportMinions(t.Context(), &pb.ImportMinionsRequest{Minions: []*pb.Minion{{Id: "old", Keys: []*pb.SaltKey{{Text: f.saltText(key), State: pb.State_STATE_ACCEPTED}}}}})
			require.NoError(t, err)
			assert.NotEqual(t, pb.State_STATE_ACCEPTED, f.entry("old").GetState())

			f.ok(f.bootPuppet(f.token(f.Admin, "web1", 1, false), "web1", fleettest.NewKey(t)))
		})
	}
}

func TestALeakCanBeReportedAfterAClean(t *testing.T) {
	f, agent, minion := startFleet(t), fleettest.NewKey(t), rsaKey(t)
	secret := f.token(f.Admin, "*", 9, false)
	f.ok(f.bootPuppet(secret, "web1", agent))
	f.ok(f.bootSalt(secret, "web1", minion))
	require.Equal(t, changed, f.clean(f.Admin, "web1"))
	f.revoke("web1", state.ReasonKeyCompromise)
	assert.Contains(t, f.bootPuppet(secret, "web2", agent).Body, "compromised")
	assert.Contains(t, f.bootSalt(secret, "web2", minion).Body, "compromised")
}

func TestTheNamesOfAFrontendThatHasYetToJoinAreReserved(t *testing.T) {
	f := startFleet(t)
	f.Token(&pb.CreateTokenRequest{Grant: &pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "fe2", AltNames: []string{"lb"}}})
	for _, name := range []string{"fe2", "lb"} {
		f.ok(f.request(name, fleettest.NewKey(t)))
		assert.Contains(t, f.sign(f.Admin, name, true).GetMessage(), "has yet to join")
	}
	made, err := f.limitedAdmin("*").CreateToken(t.Context(), &pb.CreateTokenRequest{Grant: &pb.Grant{Role: pb.Role_ROLE_AGENT, Name: "lb"}})
	require.NoError(t, err)
	assert.Contains(t, made.GetWarning(), "lb is a name of")
}

func TestAKeyThatWasOnlyOfferedCannotBeCompromised(t *testing.T) {
	f, key := startFleet(t), rsaKey(t)
	f.offer("impostor", f.saltText(key))
	f.outcome(f.Admin.Reject(t.Context(), &pb.RejectRequest{Selection: fleettest.Names("impostor")}))
	f.outcome(f.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("impostor"), Reason: state.ReasonKeyCompromise}))
	f.offer("owner", f.saltText(key))
	assert.Equal(t, changed, f.accept("owner").GetResult())
}

func TestALimitedAdminUndoesOnlyWhatItCouldHaveDone(t *testing.T) {
	f := startFleet(t)
	limited := f.limitedAdmin("web*", "fe*")
	f.Enrol("web1", func(r *x509.CertificateRequest) { r.DNSNames = []string{"db1"} })
	f.Enrol("web2")
	replace := func(name string) fleettest.Reply {
		return f.bootPuppet(f.token(limited, name, 1, true), name, fleettest.NewKey(t))
	}
	assert.Contains(t, replace("web1").Body, `"db1" is outside the patterns`, "it could not revoke that certificate")
	f.revoke("web1", 0)
	f.revoke("web2", 0)
	assert.Contains(t, replace("web1").Body, `"db1" is outside the patterns`)
	assert.Equal(t, forbidden, f.clean(limited, "web1"))
	f.ok(replace("web2"))

	f.Enrol("fe1")
	f.outcome(f.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: &pb.Selection{Targets: []*pb.Target{{Name: "fe1", Kind: pb.Kind_KIND_FRONTEND}}}}))
	assert.Contains(t, replace("fe1").Body, "was revoked as a frontend")
	assert.Equal(t, forbidden, f.clean(limited, "fe1"))
	assert.Equal(t, changed, f.clean(f.Admin, "fe1"))
}

func TestNoRenewalPassesAnEndDate(t *testing.T) {
	var ahead atomic.Int64
	f := startFleet(t, func(o *authority.Options) {
		o.RenewalTTL, o.Now = 2*time.Hour, func() time.Time { return time.Now().Add(time.Duration(ahead.Load())) }
	})
	csr, err := os.ReadFile("../../../ca/testdata/ec.pem") // Puppet 8 says that it renews.
	require.NoError(t, err)
	const name = "ec01.example.test"
	f.ok(f.Puppet().Submit(name, csr))
	f.outcome(f.Admin.Sign(t.Context(), &pb.SignRequest{Selection: fleettest.Names(name), Ttl: durationpb.New(3 * time.Hour)}))
	end, first := time.Now().Add(3*time.Hour), f.Puppet().Certificate(name)

	ahead.Store(int64(90 * time.Minute))
	second, err := f.renew(first)
	require.NoError(t, err)
	assert.WithinRange(t, second.NotAfter, first.NotAfter.Add(30*time.Minute), end)

	ahead.Store(int64(150 * time.Minute))
	third, err := f.renew(second)
	require.NoError(t, err)
	assert.True(t, third.Equal(second), "another certificate would last no longer")
}

func TestATokenLiftsAnEndDateOnlyForANewMachineAndIfItIsNewer(t *testing.T) {
	f, key := startFleet(t), fleettest.NewKey(t)
	earlier := f.token(f.Admin, "web1", 1, true)
	f.ok(f.request("web1", fleettest.NewKey(t)))
	f.outcome(f.Admin.Sign(t.Context(), &pb.SignRequest{Selection: fleettest.Names("web1"), Ttl: durationpb.New(time.Hour)}))
	end := f.Puppet().Certificate("web1").NotAfter
	f.ok(f.bootPuppet(earlier, "web1", key))
	f.ok(f.bootPuppet(f.token(f.Admin, "web1", 1, true), "web1", key))
	assert.Equal(t, end, f.Puppet().Certificate("web1").NotAfter)
	f.ok(f.bootPuppet(f.token(f.Admin, "web1", 1, true), "web1", fleettest.NewKey(t)))
	assert.Greater(t, f.Puppet().Certificate("web1").NotAfter, end.AddDate(1, 0, 0))
}

func TestARevokedHostGetsNothingFromAnEarlierToken(t *testing.T) {
	f, key := startFleet(t), rsaKey(t)
	group, unspent := f.token(f.Admin, "[Ww]eb*", 100, true), f.token(f.Admin, "web1", 1, true)
	f.ok(f.bootPuppet(group, "web1", fleettest.NewKey(t)))
	f.ok(f.bootSalt(group, "Web2", key))
	f.revoke("web1", 0)
	f.revoke("Web2", 0)
	for _, reply := range []fleettest.Reply{
		f.bootSalt(group, "web1", key), f.bootSalt(group, "Web1", key), f.bootPuppet(group, "web1", key),
		f.bootSalt(unspent, "web1", key), f.bootPuppet(unspent, "web1", key),
		f.bootPuppet(group, "web2", key), f.bootSalt(group, "web2", key),
	} {
		assert.Equal(t, "token-refused", reply.Header.Get(puppetapi.ReasonHeader), reply.Body)
	}
	f.ok(f.bootPuppet(f.token(f.Admin, "web1", 1, true), "web1", key))
}

func TestACleanedNameTakesAnotherUseOfItsToken(t *testing.T) {
	f, key := startFleet(t), rsaKey(t)
	secret := f.token(f.Admin, "ip-*", 3, false)
	for range 2 {
		f.ok(f.bootPuppet(secret, "ip-5", fleettest.NewKey(t)))
		f.ok(f.bootSalt(secret, "ip-5", key))
		require.Equal(t, changed, f.clean(f.Admin, "ip-5"))
	}
	f.ok(f.bootSalt(secret, "ip-5", key))
	require.Equal(t, changed, f.clean(f.Admin, "ip-5"))
	assert.Contains(t, f.bootPuppet(secret, "ip-5", key).Body, "has already been used")
	assert.Contains(t, f.bootPuppet(secret, "ip-6", key).Body, "has already been used")
}

func policyProgram(t *testing.T, script string) string {
	t.Helper()
	if runtime.GOOS == "windows" {
		t.Skip("needs sh")
	}
	return writeFile(t, "#!/bin/sh\ncat >/dev/null\n"+script+"\n", 0o700)
}

func TestAHeldRequestIsDecidedAgain(t *testing.T) {
	program := policyProgram(t, `[ -e "$0.up" ]`)
	f, key := startFleet(t, func(o *authority.Options) { o.Autosign = program }), fleettest.NewKey(t)
	f.ok(f.request("web1", key))
	held := f.entry("web1")
	assert.Equal(t, "repeat", f.request("web1", key).Header.Get(puppetapi.ReasonHeader))
	assert.Equal(t, held.GetFingerprint(), f.entry("web1").GetFingerprint())

	require.NoError(t, os.WriteFile(program+".up", nil, 0o600))
	assert.Contains(t, f.request("web1", fleettest.NewKey(t)).Body, "for another key")
	f.ok(f.request("web1", key))
	assert.True(t, ca.SameKey(key.Public(), f.Puppet().Certificate("web1").PublicKey))
}

func TestSlowPolicyProgramsHoldUpNoTokenAndNoJoin(t *testing.T) {
	// Each run waits until the test lets it go.
	program := policyProgram(t, `touch "$0.$1"; while [ ! -e "$0.go" ]; do sleep 0.2; done`)
	f := startFleet(t, func(o *authority.Options) { o.Autosign, o.AutosignTimeout, o.RequestRate = program, time.Minute, 1000 })
	var agents sync.WaitGroup
	defer agents.Wait()
	defer func() { assert.NoError(t, os.WriteFile(program+".go", nil, 0o600)) }()
	// That is twice as many as there are slots.
	for i := range 64 {
		name := fmt.Sprint("slow", i)
		csr := fleettest.CSR(t, name, fleettest.NewKey(t))
		agents.Go(func() { f.Puppet().Submit(name, csr) })
	}
	require.Eventually(t, func() bool {
		running, _ := filepath.Glob(program + ".slow*")
		return len(running) == 16
	}, time.Minute, 20*time.Millisecond)
	f.ok(f.bootPuppet(f.token(f.Admin, "web1", 1, false), "web1", fleettest.NewKey(t)))
	f.limitedAdmin("*")
}

func TestARevokedHostDoesNotReturnInAnotherLetterCase(t *testing.T) {
	f, key := startFleet(t), rsaKey(t)
	exact, group := f.token(f.Admin, "WIN1", 1, false), f.token(f.Admin, "*", 9, false)
	f.offer("WIN1", f.saltText(key))
	require.Equal(t, changed, f.accept("WIN1").GetResult())
	f.outcome(f.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: &pb.Selection{Targets: []*pb.Target{{Name: "WIN1"}}, WholeMachine: true}}))
	assert.NotEqual(t, http.StatusOK, f.bootSalt(exact, "WIN1", key).Status)
	assert.NotEqual(t, http.StatusOK, f.bootPuppet(exact, "win1", key).Status, "puppet win1")
	assert.NotEqual(t, http.StatusOK, f.bootSalt(group, "Win1", key).Status, "salt Win1")
}

func TestACompromisedServerKeyIsNotCertifiedAgain(t *testing.T) {
	f, key := startFleet(t), fleettest.NewKey(t)
	csr, _ := pem.Decode(fleettest.CSR(t, "fe1", key))
	_, err := f.frontend.CertifyListener(t.Context(), &pb.CertifyListenerRequest{Csr: csr.Bytes})
	require.NoError(t, err)
	f.outcome(f.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: &pb.Selection{Targets: []*pb.Target{{Name: "fe1", Kind: pb.Kind_KIND_FRONTEND}}}, Reason: state.ReasonKeyCompromise}))
	assert.Contains(t, f.bootPuppet(f.token(f.Admin, "x", 1, false), "x", key).Body, "compromised")
	conn, _ := f.Join(&pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "fe1", AltNames: []string{"puppet"}})
	_, err = pb.NewFrontendServiceClient(conn).CertifyListener(t.Context(), &pb.CertifyListenerRequest{Csr: csr.Bytes})
	assert.ErrorContains(t, err, "compromised")
}
