package admission_test

import (
	"crypto"
	"crypto/x509"
	"encoding/base64"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.step.sm/crypto/x509util"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/keystore"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/api/puppetapi"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/link/client"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

// ruled is a fleet whose policy trusts an issuer, as "lab".
type ruled struct {
	fleet
	issuer *fleettest.Issuer
	policy pb.PolicyServiceClient
}

const webRule = `protected_extensions: [pp_role]
rules:
  - name: web
    identity: lab
    claims: {project: shop, sub: "vm/${id}"}
    names: ["${id}.test", "www.${id}.test"]
    extensions: {pp_role: web, pp_instance_id: "${id}"}
    cert_ttl: 7d
`

func startRuled(t *testing.T, rules string, configure ...func(*authority.Options)) ruled {
	t.Helper()
	r := ruled{fleet: startFleet(t, configure...), issuer: fleettest.NewIssuer(t, "https://issuer.test")}
	conn, _ := r.Join(&pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "root"})
	r.policy = pb.NewPolicyServiceClient(conn)
	r.set(rules)
	return r
}

func (r ruled) set(rules string) {
	_, err := r.policy.SetPolicy(r.t.Context(), &pb.SetPolicyRequest{Text: fmt.Sprintf("identities: {lab: {issuer: %q, jwks: '%s'}}\n%s", r.issuer.URL, r.issuer.JWKS(), rules)})
	require.NoError(r.t, err)
}

func (r ruled) audience(claim token.Claim) string {
	return claim.Audience(r.token(r.Admin, "unused", 1, false).Root())
}

func vm(id string) fleettest.Claims { return fleettest.Claims{"project": "shop", "sub": "vm/" + id} }

// ask sends a request that asks for a role, if one is given.
func (r ruled) ask(name string, key crypto.Signer, password, role string, altNames ...string) fleettest.Reply {
	template := x509util.CertificateRequest{Subject: x509util.Subject{CommonName: name}, DNSNames: altNames, ChallengePassword: password, Signer: key}
	if role != "" {
		template.Extensions = []x509util.Extension{{ID: x509util.ObjectIdentifier{1, 3, 6, 1, 4, 1, 34380, 1, 1, 13}, Value: []byte(role)}}
	}
	csr, err := template.GetCertificateRequest()
	require.NoError(r.t, err)
	return r.Puppet().Submit(name, ca.EncodeRequest(csr.Raw))
}

func (r ruled) identity(name string, key crypto.Signer, claims fleettest.Claims) string {
	return token.EncodeIdentity(r.issuer.Sign(r.audience(token.PuppetClaim(name, r.spki(key))), claims))
}

func (r ruled) enrol(id string, key crypto.Signer) fleettest.Reply {
	return r.ask(id+".test", key, r.identity(id+".test", key, vm(id)), "")
}

func (r ruled) enrolMinion(name string, key crypto.Signer, claims fleettest.Claims) fleettest.Reply {
	body, err := protojson.Marshal(&pb.EnrolMinionRequest{Id: name, PublicKey: r.saltText(key), Identity: r.issuer.Sign(r.audience(token.SaltClaim(name, r.spki(key))), claims)})
	require.NoError(r.t, err)
	return r.Puppet().Do(http.MethodPost, puppetapi.MinionKeyPath, body)
}

func (r ruled) explain(name string) *pb.Explanation {
	reply, err := r.policy.Explain(r.t.Context(), &pb.ExplainRequest{Name: name})
	require.NoError(r.t, err)
	return reply.GetExplanations()[0]
}

func (r ruled) teamAdmin() *client.Client {
	conn, _ := r.Join(&pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "team", Patterns: []string{"*.test"}, Extensions: []*pb.Entitlement{{Name: "pp_role", Values: []string{"web*"}}}})
	return conn
}

func facts(cert *x509.Certificate) map[string]string {
	return state.ExtensionValues(ca.SubjectOf(cert))
}

func TestARuleWritesItsFactsWhateverTheHostAsks(t *testing.T) {
	r, key := startRuled(t, webRule), rsaKey(t)
	r.ok(r.request("i-1.test", fleettest.NewKey(t)))
	r.ok(r.ask("i-1.test", key, r.identity("i-1.test", key, vm("i-1")), "db", "www.i-1.test"))
	cert := r.Puppet().Certificate("i-1.test")
	assert.True(t, ca.SameKey(key.Public(), cert.PublicKey), "it displaces a waiting request")
	assert.Equal(t, map[string]string{"pp_role": "web", "pp_instance_id": "i-1"}, facts(cert))
	assert.WithinDuration(t, time.Now().Add(7*24*time.Hour), cert.NotAfter, time.Hour)
	assert.Equal(t, "repeat", r.enrol("i-1", key).Header.Get(puppetapi.ReasonHeader))
	assert.Contains(t, r.enrolMinion("i-1.test", key, vm("i-1")).Body, "STATE_ACCEPTED")
	assert.Contains(t, r.enrolMinion("i-1.test", key, fleettest.Claims{"iss": "https://away.test"}).Body, "STATE_ACCEPTED", "an accepted key needs no issuer")

	require.EventuallyWithT(t, func(c *assert.CollectT) {
		status, err := r.Admin.Status(t.Context(), &pb.StatusRequest{})
		require.NoError(c, err)
		require.NotNil(c, status.GetHostExpiry())
		assert.Zero(c, status.GetHostExpiry().GetEnding(), "a week's certificate is no fault on its first day")
	}, time.Minute, 20*time.Millisecond)

	reply, err := r.policy.Explain(t.Context(), &pb.ExplainRequest{Name: "i-1.test"})
	require.NoError(t, err)
	require.Len(t, reply.GetExplanations(), 2)
	for _, e := range reply.GetExplanations() {
		assert.Equal(t, []string{"policy", "web", `by the rule web, as "vm/i-1" of lab`}, []string{e.GetAdmittedBy(), e.GetRule(), e.GetDetail()})
		assert.Nil(t, e.GetAsked())
	}
}

func TestWhatAnIdentityDoesNotAdmitAndWhy(t *testing.T) {
	r, key := startRuled(t, webRule), fleettest.NewKey(t)
	forged := func(id string, by *fleettest.Issuer) string {
		return by.Sign(r.audience(token.PuppetClaim(id+".test", r.spki(key))), vm(id))
	}
	unsigned := strings.Split(forged("none", r.issuer), ".")
	expired := vm("expired")
	expired["exp"] = time.Now().Add(-time.Hour).Unix()
	for id, tt := range map[string]struct{ password, altName, want string }{
		"name":    {r.identity("name.test", key, vm("another")), "", `it admits ["another.test"`},
		"project": {r.identity("project.test", key, fleettest.Claims{"project": "lab", "sub": "vm/project"}), "", `the claim project is ["lab"]`},
		"star":    {r.identity("star.test", key, vm("*")), "", "has a wildcard"},
		"alt":     {r.identity("alt.test", key, vm("alt")), "db.test", `do not cover the alt name "db.test"`},
		"key":     {r.identity("key.test", fleettest.NewKey(t), vm("key")), "", "audience"},
		"moved":   {r.identity("elsewhere.test", key, vm("moved")), "", "audience"},
		"expired": {r.identity("expired.test", key, expired), "", "expired"},
		"signer":  {token.EncodeIdentity(forged("signer", fleettest.NewIssuer(t, r.issuer.URL))), "", "key"},
		"none":    {token.EncodeIdentity(base64.RawURLEncoding.EncodeToString([]byte(`{"alg":"none"}`)) + "." + unsigned[1] + "."), "", "algorithm"},
	} {
		r.ask(id+".test", key, tt.password, "", strings.Fields(tt.altName)...)
		assert.Equal(t, http.StatusNotFound, r.Puppet().Get("certificate/"+id+".test").Status, id)
		e := r.explain(id + ".test")
		assert.Contains(t, e.GetRefusal()+e.GetRules()[0].GetReason(), tt.want, id)

		stored, err := os.ReadFile(filepath.Join(r.Dir, "store.db"))
		require.NoError(t, err)
		assert.NotContains(t, string(stored), tt.password[len(tt.password)-40:], "the JWT is stored")
	}

	r.set(strings.Replace(webRule, "shop", "[shop, lab]", 1))
	assert.True(t, r.explain("project.test").GetRules()[0].GetFits())
	r.ok(r.ask("project.test", key, r.identity("project.test", key, fleettest.Claims{"project": "lab", "sub": "vm/project"}), ""))
}

func TestNoRuleAdmitsARevokedOrReservedName(t *testing.T) {
	r, first, second := startRuled(t, webRule, func(o *authority.Options) { o.Names = []string{"ca.test"} }), rsaKey(t), rsaKey(t)
	assert.Contains(t, r.enrol("ca", first).Body, "is a name of an authority")
	r.ok(r.enrol("i-1", first))
	assert.Contains(t, r.enrol("i-1", second).Body, "for another key")
	r.ok(r.enrolMinion("I-2.test", first, vm("I-2")))

	r.set(webRule + "    may: [replace]\n")
	old := r.Puppet().Certificate("i-1.test")
	r.ok(r.enrol("i-1", second))
	assert.True(t, r.Puppet().Lists(old))
	r.ok(r.enrolMinion("I-2.test", second, vm("I-2")))
	assert.Regexp(t, "no rule undoes.*cuts off the other machine", r.enrolMinion("I-2.test", first, vm("I-2")).Body, "the key that was replaced")
	trial := fleettest.Names("I-2.test")
	trial.DryRun = true
	cleaned, err := r.Admin.Clean(t.Context(), &pb.CleanRequest{Selection: trial})
	require.NoError(t, err)
	assert.Equal(t, keystore.Fingerprint(r.saltText(second)), cleaned.GetDecision().GetOutcomes()[0].GetFingerprint(), "a clean names the key that it cuts off")

	r.revoke("i-1.test", 0)
	r.revoke("I-2.test", 0)
	for _, id := range []string{"i-1", "i-2"} {
		assert.Contains(t, r.enrol(id, first).Body, "no rule undoes")
		refusal := r.enrolMinion(id+".test", first, vm(id)).Body
		assert.Contains(t, refusal, "no rule undoes")
		assert.NotContains(t, refusal, "other machine")
	}
	require.Equal(t, changed, r.clean(r.Admin, "i-1.test"))
	r.ok(r.enrol("i-1", first))
}

func TestNoRuleGetsAroundADecisionOnTheOtherKeyOrKind(t *testing.T) {
	r, first, second := startRuled(t, webRule+"    may: [replace]\n"), rsaKey(t), rsaKey(t)
	r.offer("i-1.test", r.saltText(first))
	r.outcome(r.Admin.Reject(t.Context(), &pb.RejectRequest{Selection: fleettest.Names("i-1.test")}))
	assert.Contains(t, r.enrolMinion("i-1.test", second, vm("i-1")).Body, "no rule undoes", "it would erase the rejection")

	r.ok(r.enrol("i-2", first))
	r.ok(r.enrolMinion("i-2.test", first, vm("i-2")))
	r.outcome(r.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: &pb.Selection{Targets: []*pb.Target{{Name: "i-2.test", Kind: pb.Kind_KIND_SALT}}}}))
	assert.Contains(t, r.enrol("i-2", first).Body, "no rule undoes")
}

func TestARuleForANetworkAdmitsStockAgents(t *testing.T) {
	r := startRuled(t, `rules:
  - {name: elsewhere, from: 10.0.0.0/8, names: "*"}
  - {name: here, from: [127.0.0.0/8, "::1"], names: "lab*", extensions: {pp_zone: lab}}`)
	r.ok(r.request("lab1", fleettest.NewKey(t)))
	assert.Equal(t, map[string]string{"pp_zone": "lab"}, facts(r.Puppet().Certificate("lab1")))
	r.ok(r.request("web1", fleettest.NewKey(t)))
	assert.Contains(t, r.explain("web1").GetRules()[0].GetReason(), "is not in [10.0.0.0/8]")
	r.offer("lab2", fleettest.SaltKey(t, 1))
	assert.Contains(t, r.explain("lab2").GetRules()[1].GetReason(), "the host's is not known")
}

func TestWhoCanGrantAProtectedExtension(t *testing.T) {
	r, key := startRuled(t, webRule, func(o *authority.Options) { o.Autosign = "true" }), fleettest.NewKey(t)
	team := pb.NewAdminServiceClient(r.teamAdmin())
	for name, role := range map[string]string{"a.test": "web-eu", "b.test": "db"} {
		r.ok(r.ask(name, key, "", role))
		assert.Contains(t, r.entry(name).GetNote(), "which the policy protects")
	}
	assert.Equal(t, changed, r.sign(team, "a.test", false).GetResult())
	assert.Equal(t, forbidden, r.sign(team, "b.test", false).GetResult())
	assert.Equal(t, refused, r.sign(r.Admin, "b.test", true).GetResult())
	assert.Equal(t, changed, r.sign(r.Admin, "b.test", false).GetResult())

	create := func(name string, extensions map[string]string) (string, error) {
		reply, err := team.CreateToken(t.Context(), &pb.CreateTokenRequest{
			Grant: &pb.Grant{Role: pb.Role_ROLE_AGENT, Name: name}, Extensions: extensions, Terms: &pb.Terms{CertTtl: durationpb.New(time.Hour)},
		})
		return reply.GetToken(), err
	}
	_, err := create("c.test", map[string]string{"1.3.6.1.4.1.34380.1.1.13": "db"})
	require.ErrorContains(t, err, "not entitled")
	secret, err := create("c.test", map[string]string{"pp_role": "web", "pp_zone": "a"})
	require.NoError(t, err)
	r.ok(r.ask("c.test", key, secret, "db"))
	cert := r.Puppet().Certificate("c.test")
	assert.Equal(t, map[string]string{"pp_role": "web", "pp_zone": "a"}, facts(cert))
	assert.WithinDuration(t, time.Now().Add(time.Hour), cert.NotAfter, 30*time.Minute)

	r.ok(r.ask("d.test", key, r.token(r.Admin, "d.test", 1, false).Reveal(), "db"))
	assert.Contains(t, r.entry("d.test").GetNote(), "which the policy protects", "a token that does not write it")
	secret, err = create("e.test", map[string]string{"pp_zone": "a"})
	require.NoError(t, err)
	r.set("protected_extensions: [pp_zone]")
	earlier, err := token.Parse(secret)
	require.NoError(t, err)
	assert.Contains(t, r.bootPuppet(earlier, "e.test", key).Body, "not entitled", "it was protected after the token was made")
}

func TestAnAmendmentComesWithTheNextRenewal(t *testing.T) {
	r, key := startRuled(t, webRule), fleettest.NewKey(t)
	team := pb.NewPolicyServiceClient(r.teamAdmin())
	r.ok(r.enrol("i-1", key))
	first := r.Puppet().Certificate("i-1.test")
	amend := func(by pb.PolicyServiceClient, role string, altNames ...string) error {
		_, err := by.Amend(t.Context(), &pb.AmendRequest{Name: "i-1.test", SetExtensions: map[string]string{"pp_role": role}, RemoveExtensions: []string{"pp_instance_id"}, AddAltNames: altNames})
		return err
	}
	require.ErrorContains(t, amend(team, "db"), "not entitled")
	require.ErrorContains(t, amend(team, "web-eu", "db.example"), "outside the patterns")
	require.NoError(t, amend(r.policy, "db", "db.test"))
	require.ErrorContains(t, amend(team, "web"), "not entitled", "it cannot take another team's role away")

	// An agent that lost the reply, or one that wants its old role back, asks with the older certificate.
	for range 2 {
		renewed, err := r.renew(first)
		require.NoError(t, err)
		assert.Equal(t, map[string]string{"pp_role": "db"}, facts(renewed))
		assert.ElementsMatch(t, []string{"i-1.test", "db.test"}, renewed.DNSNames)
		assert.WithinDuration(t, first.NotAfter, renewed.NotAfter, time.Hour, "it keeps the rule's cert_ttl")
	}
	require.NoError(t, amend(r.policy, "cache"))
	r.ok(r.enrol("i-1", key))
	assert.Equal(t, "cache", facts(r.Puppet().Certificate("i-1.test"))["pp_role"], "its identity renews it too")

	require.NoError(t, amend(r.policy, "db"))
	require.Equal(t, changed, r.clean(r.Admin, "i-1.test"))
	r.ok(r.enrol("i-1", key))
	renewed, err := r.renew(r.Puppet().Certificate("i-1.test"))
	require.NoError(t, err)
	assert.Equal(t, "web", facts(renewed)["pp_role"], "a later holder of the name gets none of it")
}

func TestOnlyAnAdminWithoutLimitsSetsThePolicy(t *testing.T) {
	r := startRuled(t, webRule)
	_, err := pb.NewPolicyServiceClient(r.teamAdmin()).SetPolicy(t.Context(), &pb.SetPolicyRequest{Text: "rules: []"})
	require.ErrorContains(t, err, "is limited")
	_, err = r.policy.SetPolicy(t.Context(), &pb.SetPolicyRequest{Text: "rules: []\nrule: []"})
	require.ErrorContains(t, err, "line 2")
	r.ok(r.enrol("i-1", fleettest.NewKey(t)))
}
