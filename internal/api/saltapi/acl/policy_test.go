package acl_test

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/acl"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
)

func perms(t *testing.T, rights acl.Rights) string {
	t.Helper()
	encoded, err := json.Marshal(rights.Perms())
	require.NoError(t, err)
	return string(encoded)
}

func TestUsersAndGroups(t *testing.T) {
	policy, err := load(`file:
  ^filename: users
  ops1: [web*: [a.web], a.own]
  ops*: [a.glob]
  re[0-9]+: [a.regexp]
  optedout:
  dev%: [a.dev]
  '*': [a.others]`, false)
	require.NoError(t, err)
	for _, tt := range []struct {
		login *pb.Login
		want  string
	}{
		{user("ops1"), `["a.own",{"web*":["a.web"]}]`},
		{user("ops1", "dev", "dev"), `["a.own","a.dev",{"web*":["a.web"]}]`},
		{user("bob", "dev"), `["a.others","a.dev"]`},
		{user("bob", "ops1", "d*"), `["a.others"]`},
		{user("ops2"), `["a.others"]`},
		{user("re12"), `["a.others"]`},
		{user("op?1"), `["a.others"]`},
		{user("dev%"), `["a.others"]`},
		{user("optedout"), `{}`},
		{&pb.Login{Eauth: "ldap", Name: "ops1"}, `{}`},
		{nil, `{}`},
	} {
		rights := policy.For(tt.login)
		require.JSONEq(t, tt.want, perms(t, rights), "%v", tt.login)
		require.Equal(t, tt.want != `{}`, rights.Any())
	}
	checkVerdicts(t, policy.For(user("ops1", "dev")), "local a.own; local a.dev", "local a.others")
	require.Equal(t, "users", policy.Backends()["file"]["filename"].Value)
	require.Len(t, policy.Warnings(), 2)
}

func TestAnchors(t *testing.T) {
	policy, err := load(`pam: &users
  alice: &basic [test.ping]
  bob: [a.overridden]
file:
  <<: *users
  bob: [*basic, web*: *basic]`, false)
	require.NoError(t, err)
	require.JSONEq(t, `["test.ping"]`, perms(t, policy.For(user("alice"))))
	require.JSONEq(t, `["test.ping",{"web*":["test.ping"]}]`, perms(t, policy.For(user("bob"))))
}

func TestBadConfiguration(t *testing.T) {
	swelling := "file: {a0: &a0 [test.ping]"
	for i := range 10 {
		swelling += fmt.Sprintf(", a%d: &a%[1]d [%s]", i+1, strings.Repeat(fmt.Sprintf("*a%d,", i), 10))
	}
	for text, want := range map[string]string{
		forAlice(`'*'`):                            `line 2: pattern "*"`,
		forAlice(`'(?!cmd).*'`):                    "line 2: pattern",
		forAlice(`'x)|(.*'`):                       "line 2: pattern",
		forAlice(`'G@role:web': [test.ping]`):      `line 2: scope "G@role:web" rests on grains`,
		forAlice(`'web* and not N@x': [a.b]`):      "line 2: scope",
		forAlice(`'not (db*)': [a.b]`):             "spaces around",
		forAlice(`'ldap(OU=web)': [a.b]`):          "LDAP",
		forAlice(`test.arg: {args: [a]}`):          `line 2: "test.arg" is read as a scope`,
		forAlice(`{a: [a.b], b: [a.b]}`):           "line 2: a rule is",
		forAlice(`null`):                           "line 2: a rule is",
		forAlice(`'@key.accept'`):                  "one module's name",
		forAlice(`web*: ['@wheel']`):               "inside another rule",
		forAlice(`web*: [a.b: {arg: [a]}]`):        `line 2: "arg" does not fit`,
		forAlice(`web*: [a.b: {args: a}]`):         `line 2: "args" does not fit`,
		forAlice(`web*: [a.b: {args: [[0-9]]}]`):   "in quotes",
		forAlice(`web*: [a.b: []]`):                "empty list",
		forAlice(`web*: [a.b: null]`):              "drop the colon",
		forAlice(`a.b`) + "\n  alice: []":          `line 3: "alice" is also on line 2`,
		forAlice(`a.b`) + "\n  filename: users.db": "line 3: \"filename\" needs a list",
		"file: [a]":                    "line 1: backend",
		"[file]":                       "line 1: external_auth must",
		"file: {alice: &self [*self]}": "line 1: external_auth nests",
		swelling + "}":                 "line 1: external_auth holds more",
	} {
		_, err := load(text, true)
		require.ErrorContains(t, err, want, text)
	}
}

func TestUnsafeRules(t *testing.T) {
	for _, rules := range []string{
		`.*`, `cmd.*`, `'cmd\..*'`, `(test|cmd).run`, `'(?i)CMD.SHELL'`, `'[^x]+'`, `cmd.script`,
		`'*': [.*]`, `'*': cmd.run`, `'E@.*': [cmd.run]`, `'E@.': [cmd.run]`, `'?*': [cmd.run]`, `'( * )': [cmd.run]`,
		`'web* or not web*': [cmd.run]`, `not nosuch: [cmd.run]`, `'*': [cmd.run: {args: [uptime]}]`,
	} {
		_, err := load(forAlice(rules), false)
		require.Error(t, err, rules)
		require.Regexp(t, `^line 2: rule ".+" grants cmd\..*allow_unsafe_rules: true$`, err.Error())
		_, err = load(forAlice(rules), true)
		require.NoError(t, err, rules)
	}
}

func TestWarnings(t *testing.T) {
	for want, all := range map[string][]string{
		"start of a name":  {`test.ec`, `test`, `pkg.`, `'(a|b)\.'`, `pkg*`, `pkg.list`, `'@key': [fing]`},
		"start of a value": {`web*: [a.b: {args: [/srv/]}]`, `web*: [a.b: {kwargs: {k: ^web}}]`},
		"run any command":  {`'@runner'`, `'@wheel'`, `state.*`},
	} {
		for _, rules := range all {
			policy, err := load(forAlice(rules), false)
			require.NoError(t, err)
			require.Len(t, policy.Warnings(), 1, rules)
			require.Regexp(t, "^line 2: .*"+want, policy.Warnings()[0])
		}
	}
	policy, err := load(forAlice(`test.*, key.gen, my.own, cmd.which, '@jobs', '@key': [accept], web*: [.*]`), false)
	require.NoError(t, err)
	require.Empty(t, policy.Warnings())
}

func TestTypicalUsers(t *testing.T) {
	policy, err := load(`file:
  admin:
    - test.ping
    - grains.items
    - '@wheel': [key.list, key.list_all, key.name_match, key.print, key.accept, key.accept_dict, key.reject,
                 key.reject_dict, key.delete, key.delete_dict, key.finger, key.finger_master,
                 key.master_key_str, key.gen, key.gen_accept]
    - '@runner': [jobs.list_jobs, jobs.list_job, jobs.lookup_jid, test.arg, auth.mk_token]
  limited:
    - test.ping
    - key.print
    - 'web*': [test.echo]
    - '*':
        - test.arg: {args: ['ok-[0-9]+$'], kwargs: {mode: 'safe$'}}
    - '@wheel': ['key\.(list_all|finger)$']
    - '@key': ['accept$']
    - '@runner': [jobs.lookup_jid]`, false)
	require.NoError(t, err)
	require.Empty(t, policy.Warnings())
	checkVerdicts(t, policy.For(user("admin")), "wheel key.gen_accept id_=a; runner auth.mk_token; local grains.items", "local cmd.run")
	checkVerdicts(t, policy.For(user("limited")),
		"wheel key.list_all; wheel key.finger match=a; wheel key.accept match=a include_rejected=true; local test.ping; "+
			"local test.echo x on glob web1; local test.arg ok-12 mode=safe",
		"wheel key.delete; wheel key.gen; wheel key.gen_accept; wheel key.print; local grains.items; local test.echo x; "+
			"local test.arg ok-x mode=safe; local test.arg ok-12 mode=fast; runner test.arg; runner jobs.list_jobs")
}

func TestManualsExample(t *testing.T) {
	page, err := os.ReadFile("../../../../docs/salt-api-access.md")
	require.NoError(t, err)
	_, example, _ := strings.Cut(string(page), "```yaml")
	example, _, _ = strings.Cut(example, "```")
	var file map[string]yaml.Node
	require.NoError(t, yaml.Unmarshal([]byte(example), &file))
	section := file["external_auth"]
	policy, err := acl.Load(&section, false)
	require.NoError(t, err)
	require.Empty(t, policy.Warnings())
	checkVerdicts(t, policy.For(user("ci")), "local state.apply shop on glob web*; local state.apply shop test=true on glob web1",
		"local state.apply shop; local state.apply shop pillar={} on glob web1")
}

// Whatever loads without the switch gives nobody a shell on any minion at all.
func FuzzLoad(f *testing.F) {
	for _, tt := range verdicts {
		f.Add(forAlice(tt.rules))
	}
	f.Fuzz(func(t *testing.T, text string) {
		var node yaml.Node
		if yaml.Unmarshal([]byte(text), &node) != nil {
			return
		}
		policy, err := acl.Load(rootOf(&node), false)
		if err != nil {
			require.Regexp(t, `^line \d+: `, err.Error())
			return
		}
		rights := policy.For(user("alice"))
		perms(t, rights)
		require.False(t, rights.MayCall(lowstate.Local, "cmd.run"))
		if run, _, err := rights.Authorize(call("local cmd.run id"), accepted); err == nil {
			require.Equal(t, "list", run.TargetType)
		}
	})
}
