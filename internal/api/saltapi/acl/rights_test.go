package acl_test

import (
	"encoding/json"
	"errors"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/acl"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

func load(text string, allowUnsafe bool) (*acl.Policy, error) {
	var node yaml.Node
	if err := yaml.Unmarshal([]byte(text), &node); err != nil {
		return nil, err
	}
	return acl.Load(rootOf(&node), allowUnsafe)
}

// forAlice puts rules on line 2 of a configuration.
func rootOf(document *yaml.Node) *yaml.Node {
	if len(document.Content) == 0 {
		return document
	}
	return document.Content[0]
}

func forAlice(rules string) string { return "file:\n  alice: [" + rules + "]" }

func user(name string, groups ...string) *pb.Login {
	return &pb.Login{Eauth: "file", Name: name, Groups: groups}
}

func rightsOf(t *testing.T, rules string) acl.Rights {
	t.Helper()
	policy, err := load(forAlice(rules), true)
	require.NoError(t, err)
	return policy.For(user("alice"))
}

func accepted() ([]string, error) { return []string{"db1", "web1"}, nil }

// call reads "CLIENT FUN[+FUN] [ARG|KEY=VALUE]... [on TYPE TARGET]". Values may be JSON.
func call(text string) lowstate.Call {
	text, on, _ := strings.Cut(text, " on ")
	words := strings.Split(text, " ")
	c := lowstate.Call{Client: lowstate.Client(words[0]), Target: "*", TargetType: "glob"}
	if on != "" {
		c.TargetType, c.Target, _ = strings.Cut(on, " ")
	}
	if c.TargetType == "list" {
		c.Target, c.IDs = "", strings.Split(c.Target, ",")
	}
	function := lowstate.Function{Kwargs: map[string]lowstate.Value{}}
	for _, word := range words[2:] {
		if key, value, ok := strings.Cut(word, "="); ok {
			function.Kwargs[key] = decode(value)
		} else {
			function.Args = append(function.Args, decode(word))
		}
	}
	for name := range strings.SplitSeq(words[1], "+") {
		function.Name = name
		c.Functions = append(c.Functions, function)
	}
	c.Compound = len(c.Functions) > 1
	return c
}

func decode(text string) (value lowstate.Value) {
	decoder := json.NewDecoder(strings.NewReader(text))
	decoder.UseNumber()
	if decoder.Decode(&value) != nil {
		return text
	}
	return value
}

// Calls are separated by "; ". One that starts with ! is refused here though Salt allows it.
var verdicts = []struct{ rules, allowed, refused string }{
	{`.*`, "local test.ping", "wheel key.list_all; runner test.arg"},
	{`test.ec`, "", "!local test.echo"},
	{`ping`, "", "local test.ping"},
	{`test.*`, "local test.ping; local testinfra.x", "!local test.ping,cmd.run; !local test.ping\n"},
	{`test.ping|test.echo`, "local test.echo; local test.ping+test.echo", "!local test.ping_more; local mytest.echo"},
	{
		`test.arg`, "local test.arg",
		"!local test.arg_repr; !local saltutil.find_job; !local test.arg+test.echo; !local test.echo+test.arg; local TEST.arg; local test.ping; runner test.arg",
	},
	{`test.arg$`, "local test.arg", "local test.arg_repr"},
	{`'@jobs'`, "runner jobs.list_jobs", "runner test.arg; runner jobsx.list; local jobs.list_jobs"},
	{`'@key'`, "wheel key.list_all", "wheel minions.connected"},
	{`'@wheels'`, "wheel key.list_all", "runner test.arg"},
	{`'@runner'`, "runner test.arg", "local test.ping; wheel key.list_all"},
	{`'@test'`, "runner test.arg", "local test.ping"},
	{`'@key': [finger]`, "wheel key.finger", "!wheel key.finger_master; wheel key.list_all; wheel other.finger"},
	{`'@wheel': [key.gen]`, "wheel key.gen", "!wheel key.gen_accept; wheel key.list_all"},
	{`'@runner': [test.arg: {kwargs: {a: ok$}}]`, "runner test.arg a=ok", "runner test.arg a=no"},
	{
		`'@wheel': [key.finger: {kwargs: {match: web}}]`, "wheel key.finger match=web",
		`wheel key.finger match=web1; !wheel key.finger match=* kwarg={"match":"web"}`,
	},
	{
		`'@key': [accept: {kwargs: {match: web.*}}]`, "wheel key.accept match=web1; wheel key.accept match=web1,web2",
		`!wheel key.accept match=web1 include_rejected=true; wheel key.accept match=web1,*; wheel key.accept * match=web1; wheel key.accept match=["web1","*"]`,
	},
	{
		`web*: [test.ping]`,
		"local test.ping on glob web1; local test.ping on glob w*; local test.ping on pcre web.; local test.ping on list web1,nosuch; " +
			"local test.ping on compound G@role:web and web*; local test.ping on glob nosuch",
		"local test.ping; local test.ping on glob db1; local test.ping on list web1,db1; local test.ping on grain role:web; " +
			"local test.echo on glob web1; local test.echo on glob nosuch; local test.ping on compound not G@role:db; " +
			"local test.ping on nodegroup web; !local saltutil.find_job on glob db1",
	},
	{`web*: [test.ping], db*: [test.ping]`, "local test.ping on glob db1", "local test.ping"},
	{
		`test.ping, web*: [test.echo], db*: [test.arg]`, "local test.ping+test.echo on glob web1",
		"!local test.ping+test.echo; !local test.echo+test.arg on glob web1",
	},
	{`'L@web1,db1': [test.ping]`, "local test.ping", ""},
	{`'* and not db*': [test.ping]`, "local test.ping on glob web1", "local test.ping on glob db1"},
	{
		`'*': [test.arg: {args: [a, null, c$]}]`, "local test.arg a b c; local test.arg a [1] c",
		"!local test.arg a b c extra; !local test.arg abc b c; local test.arg a b; local test.arg a b cd; !local test.arg a b c\n; !local test.arg a b c name=x",
	},
	{
		`'*': [test.arg: {kwargs: {k: v$, any: null}}]`, "local test.arg k=v any=1",
		"!local test.arg k=v any=1 more=2; !local test.arg x k=v any=1; local test.arg k=v more=2; local test.arg k=v; local test.arg k=x any=1",
	},
	{`'*': [test.arg: {args: [null]}]`, "local test.arg a", "!local test.arg a b; !local test.arg a k=v"},
	{`'*': [state.apply: {}]`, "local state.apply", "!local state.apply other; !local state.apply pillar={}"},
	{`'*': [test.arg: [{args: [a$]}, {args: [b$]}]]`, "local test.arg b", "local test.arg c"},
	{`'*': [test.arg: {args: ['.*']}]`, "local test.arg 7", `!local test.arg ["a"]; !local test.arg {"a":1}; !local test.arg null; local test.arg 1e9`},
	{`'*': [state.apply: {kwargs: {test: true}}]`, "local state.apply test=true", "local state.apply test=false; local state.apply"},
	{`web*: [test.arg: {args: [a]}], db*: [test.arg]`, "local test.arg b on glob db1", "local test.arg b on glob web1"},
}

func checkVerdicts(t *testing.T, rights acl.Rights, allowed, refused string) {
	t.Helper()
	for calls, want := range map[string]bool{allowed: true, refused: false} {
		if calls == "" {
			continue
		}
		for text := range strings.SplitSeq(calls, "; ") {
			run, _, err := rights.Authorize(call(strings.TrimPrefix(text, "!")), accepted)
			if want {
				require.NoError(t, err, text)
				continue
			}
			require.Equal(t, errkind.Forbidden, errkind.Of(err), "%q: %v", text, err)
			require.NotContains(t, err.Error(), "db1")
			require.Empty(t, run.Functions)
		}
	}
}

func TestVerdicts(t *testing.T) {
	for _, tt := range verdicts {
		t.Run(tt.rules, func(t *testing.T) { checkVerdicts(t, rightsOf(t, tt.rules), tt.allowed, tt.refused) })
	}
}

func TestForwardedTarget(t *testing.T) {
	rights := rightsOf(t, `test.ping, '*': [test.arg], web*: [test.echo], 'E@.*': [test.version]`)
	for _, tt := range []struct{ asked, forwarded string }{
		{"local test.ping on compound (broken", "local test.ping on compound (broken"},
		{"local test.arg on grain os:Red Hat", "local test.arg on grain os:Red Hat"},
		{"local test.echo x on glob w*", "local test.echo x on list web1"},
		{"local test.echo x on list web1,nosuch", "local test.echo x on list web1"},
		{"local test.ping+test.echo on pcre w", "local test.ping+test.echo on list web1"},
		{"local test.echo on compound G@role:web  not db1", "local test.echo on compound L@web1 and ( G@role:web and not db1 )"},
		{"local test.version on grain role:web", "local test.version on compound L@db1,web1 and ( G@role:web )"},
	} {
		run, empty, err := rights.Authorize(call(tt.asked), accepted)
		require.NoError(t, err)
		require.False(t, empty)
		require.Equal(t, call(tt.forwarded), run)
	}

	_, empty, err := rights.Authorize(call("local test.echo on glob nosuch"), accepted)
	require.NoError(t, err)
	require.True(t, empty)

	_, _, err = rights.Authorize(call("local test.echo on compound web1 ) or ( *"), accepted)
	require.Equal(t, errkind.Invalid, errkind.Of(err))

	_, _, err = rights.Authorize(lowstate.Call{Client: lowstate.Local}, accepted)
	require.Equal(t, errkind.Invalid, errkind.Of(err))

	down := errors.New("store is down")
	_, _, err = rights.Authorize(call("local test.echo on glob web1"), func() ([]string, error) { return nil, down })
	require.ErrorIs(t, err, down)
}

func TestMayCall(t *testing.T) {
	rights := rightsOf(t, `'*': [test.ping, test.arg: {args: [a]}], web*: [test.echo], '@key': [list_all]`)
	require.True(t, rights.MayCall(lowstate.Local, "test.ping"))
	require.True(t, rights.MayCall(lowstate.Wheel, "key.list_all"))
	require.False(t, rights.MayCall(lowstate.Local, "test.arg"))
	require.False(t, rights.MayCall(lowstate.Local, "test.echo"))
	require.False(t, acl.Rights{}.MayCall(lowstate.Local, "test.ping"))
}
