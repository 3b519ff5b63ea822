package policy_test

import (
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/identity"
	"github.com/fleetpki/fleetpki/internal/authority/policy"
	"github.com/fleetpki/fleetpki/internal/state"
)

const identities = `identities:
  aws: {issuer: "https://example.tokens.sts.global.api.aws"}
  sso: {issuer: "https://login.example.com", audience: fleetpki, jwks: '{"keys": []}'}
`

func TestAWrongPolicyIsRefusedWithItsLine(t *testing.T) {
	rule := func(text string) string {
		return identities + "rules:\n  - name: web\n    " + strings.ReplaceAll(text, "; ", "\n    ")
	}
	for text, want := range map[string]string{
		"":                             "line 1: the policy is empty",
		"# nothing yet\n":              "line 1: the policy is empty",
		"rules: []\n---\nrules: []":    "line 2: the policy is one YAML document",
		"rules: []\nrules: []":         `line 2: "rules" is given twice`,
		"rules:\n":                     "line 1: expected a list",
		"rules: [\n  {name: a\n":       "line ",
		"\nprotected_extension: [a]":   `line 2: unknown key "protected_extension"`,
		"protected_extensions: [role]": `line 1: "role" is no Puppet extension`,
		"identities:\n  lab: {issuer: 'http://lab.example.com'}": "line 2: the identity lab",
		rule("names: [a]"):                                                                                      "line 5: the rule web would admit anyone",
		rule("identity: aws"):                                                                                   "line 5: a rule needs a name, and the names",
		rule("identity: gcp; names: [a]"):                                                                       `line 6: there is no identity "gcp"`,
		rule("identity: aws; names: [“web*”]"):                                                                  "line 7: “web*” has a word processor's quotes",
		rule("identity: aws; names: a, b"):                                                                      `line 7: "a, b" would be one name`,
		rule("identity: aws; names: $id.test; claims: {sub: '${id}'}"):                                          "line 7: $id would stay",
		rule("identity: aws; names: []"):                                                                        "line 7: this list is empty",
		rule("identity: aws; names: a; from: []"):                                                               "line 8: this list is empty",
		rule("identity: aws; names: a; claims:"):                                                                "line 8: expected keys and values",
		rule("identity: aws; names: a; claims: {sub: {}}"):                                                      "line 8: these claims are empty",
		rule("identity: aws; names: a; claims: {sub: }"):                                                        "line 8: expected a value",
		rule("identity: aws; names: ['${id}.test']"):                                                            "line 7: no claim captures ${id}",
		rule("identity: aws; names: a; claims: {sub: '${i d}'}"):                                                "line 8: \"${i d}\" has a ${",
		rule("identity: aws; names: a; claims: {sub: ['${id}', x]}"):                                            "line 8: the alternatives",
		rule("from: 10.0.0.0/8; names: a; claims: {sub: x}"):                                                    "line 8: claims need an identity",
		rule("from: 10.0.0.1/8; names: a"):                                                                      "line 6: 10.0.0.1/8 has bits set",
		rule("from: 10.0.0.0/8; names: a; may: [replace]"):                                                      "line 8: replace needs an identity",
		rule("identity: aws; names: a; may: [delete]"):                                                          `line 8: this rule cannot allow "delete"`,
		rule("identity: aws; names: a; cert_ttl: 7"):                                                            `line 8: "7" is no duration`,
		rule("identity: aws; names: a; extensions: {pp_cli_auth: true}"):                                        "line 8: pp_cli_auth would make an admin",
		rule("identity: aws; names: a; extensions: {pp_role: a, 1.3.6.1.4.1.34380.1.1.13: b}"):                  "line 8: pp_role is given twice",
		rule("identity: aws; names: a") + "\n  - {name: web, identity: aws, names: b}":                          "line 8: another rule is named web",
		identities + "admins:\n  - {identity: sso, role: admin}":                                                "line 5: an admin needs an identity, and claims",
		identities + "admins:\n  - {identity: sso, claims: {sub: a}, role: viewer, extensions: {pp_role: [a]}}": "line 5: a viewer grants nothing",
		identities + "admins:\n  - {identity: aws, claims: {sub: a}, role: admin}":                              "line 5: the identity aws has no audience",
		identities + "admins:\n  - {identity: sso, claims: {sub: a}, role: admin, patterns: []}":                "line 5: this list is empty",
		rule("identity: aws; names: a; claims: &loop {a: *loop}"):                                               "line 8: ",
	} {
		_, err := policy.Parse([]byte(text))
		require.ErrorContains(t, err, want, text)
	}
}

func TestAliasesCannotBlowAPolicyUp(t *testing.T) {
	text := identities + "rules:\n  - name: a\n    identity: aws\n    names: a\n    claims:\n      l0: &l0 {a: x, b: x}\n"
	for i := range 13 {
		text += fmt.Sprintf("      l%d: &l%[1]d {a: *l%d, b: *l%[2]d, c: *l%[2]d, d: *l%[2]d, e: *l%[2]d}\n", i+1, i)
	}
	_, err := policy.Parse([]byte(text))
	require.ErrorContains(t, err, "the aliases expand")
}

func verified(t *testing.T, issuer, claims string) *identity.Verified {
	t.Helper()
	who, err := identity.NewVerified([]string{issuer}, []byte(claims))
	require.NoError(t, err)
	return who
}

func TestWhatARuleFits(t *testing.T) {
	p, err := policy.Parse([]byte(identities + `rules:
  - name: web
    identity: aws
    claims:
      "https://sts.amazonaws.com/": {aws_account: 012345678901234567890, arn: "*:instance/${id}"}
      teams: ["team-${team}", "[!a-m]?-${team}"]
    from: [10.20.0.0/16]
    names: ["${id}.${team}.example.com"]
    extensions: {pp_role: web, pp_instance_id: "${id}"}
`))
	require.NoError(t, err)
	const account = `"012345678901234567890"`
	for _, tt := range []struct{ name, account, id, teams, source, want string }{
		{"i-1.b.example.com", account, "i-1", `["team-a", "other", "team-b"]`, "10.20.0.1", ""},
		{"i-1.b.example.com", account, "I-1", `"zz-b"`, "10.20.0.1", ""},
		{"i-1.b.example.com", account, "i-1", `"az-b"`, "10.20.0.1", `the claim teams is ["az-b"]`},
		{"i-2.b.example.com", account, "i-1", `"team-b"`, "10.20.0.1", `it admits ["i-1.b.example.com"], not the name`},
		{"i-1.b.example.com", "12345678901234567890", "i-1", `"team-b"`, "10.20.0.1", `aws_account is ["12345678901234567890"]`},
		{"i-1.b.example.com", `"*"`, "i-1", `"team-b"`, "10.20.0.1", `aws_account is ["*"]`},
		{"i-1.b.example.com", account, "*", `"team-b"`, "10.20.0.1", "has a wildcard"},
		{"*.b.example.com", account, "*", `"team-b"`, "10.20.0.1", "has a wildcard"},
		{"k.b.example.com", account, "\u212a", `"team-b"`, "10.20.0.1", "not the name"},
		{"i-1.b.example.com", account, "${team}", `"team-b"`, "10.20.0.1", "not the name"},
		{"i-1.b.example.com", account, "i-1", `{"team-b": true}`, "10.20.0.1", "the JWT has no claim teams"},
		{"i-1.b.example.com", account, "i-1", `"team-b"`, "10.21.0.1", "the address 10.21.0.1 is not in"},
		{"i-1.b.example.com", account, "i-1", `"team-b"`, "", "the host's is not known"},
	} {
		source, _ := netip.ParseAddr(tt.source)
		host := policy.Host{Kind: pb.Kind_KIND_PUPPET, Name: tt.name, Source: source, Identity: verified(t, "aws",
			fmt.Sprintf(`{"https://sts.amazonaws.com/": {"aws_account": %s, "arn": "arn:aws:ec2:instance/%s"}, "teams": %s}`, tt.account, tt.id, tt.teams))}
		fit, verdict := p.Match(host), p.Explain(host)[0]
		require.Equal(t, tt.want == "", fit != nil, "%+v: %s", tt, verdict)
		assert.Equal(t, fit != nil, verdict.GetFits())
		assert.Contains(t, verdict.GetReason(), tt.want)
		if fit != nil {
			assert.Equal(t, map[string]string{"pp_role": "web", "pp_instance_id": tt.id}, state.ExtensionValues(ca.Subject{Extensions: fit.Extensions()}))
		}
	}
	assert.Contains(t, p.Explain(policy.Host{Identity: verified(t, "sso", "{}")})[0].GetReason(), "it needs the identity aws, not sso")
}

func TestAnAdminWithEntitlementsIsLimited(t *testing.T) {
	p, err := policy.Parse([]byte(identities + `admins:
  - {identity: sso, claims: {groups: "team-${team}"}, role: admin, extensions: {pp_role: ["${team}"]}}`))
	require.NoError(t, err)
	grant, ttl, err := p.MatchAdmin(verified(t, "sso", `{"groups": ["staff", "team-web"]}`))
	require.NoError(t, err)
	assert.Equal(t, []string{"*"}, grant.GetPatterns())
	assert.Equal(t, []string{"web"}, grant.GetExtensions()[0].GetValues())
	assert.Equal(t, 8*time.Hour, ttl)
	_, _, err = p.MatchAdmin(verified(t, "sso", `{"groups": ["team-*"]}`))
	require.ErrorContains(t, err, "has a wildcard")
}

func TestTheManualsPolicyIsValid(t *testing.T) {
	page, err := os.ReadFile("../../../docs/policy.md")
	require.NoError(t, err)
	_, text, _ := strings.Cut(string(page), "```yaml\n")
	text, _, _ = strings.Cut(text, "```")
	p, err := policy.Parse([]byte(text))
	require.NoError(t, err)
	assert.Len(t, p.Rules, 2)
}
