package acl

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

var fleet = []string{"db1", "web1", "web2"}

var compounds = []struct{ text, ids, confined string }{
	{"web* not web2", "web1", ""},
	{"db1 or web* and web2", "db1 web2", ""},
	{"not db1 and web1", "web1", ""},
	{"not ( db1 or web1 )", "web2", ""},
	{"web1\x1cor\u00a0db1\n", "db1 web1", ""},
	{"E@we", "web1 web2", ""},
	{"E@x|eb1", "", ""},
	{"L@web1,nosuch,web*", "web1", ""},
	{"L@ or X@web1 or WEB1", "", ""},
	{"G@role:web and web*", "web1 web2", "L@web1,web2 and ( G@role:web and web* )"},
	{"web1 not I|@a|b", "web1", "L@web1 and ( web1 and not I|@a|b )"},
	{"not ( not S@10.0.0.0/8 )", "db1 web1 web2", "L@db1,web1,web2 and ( not ( not S@10.0.0.0/8 ) )"},
	{"not ( db1 or P@os:D.* )", "web1 web2", "L@web1,web2 and ( not ( db1 or P@os:D.* ) )"},
	{"web1 and N@all", "web1", "L@web1 and ( web1 and ( N@all ) )"},
	{"G@a:b and not G@a:b", "db1 web1 web2", "L@db1,web1,web2 and ( G@a:b and not G@a:b )"},
}

func TestCompound(t *testing.T) {
	for _, tt := range compounds {
		t.Run(tt.text, func(t *testing.T) {
			expr, err := parseTarget(tt.text, "compound")
			require.NoError(t, err)
			ids := expr.expand(fleet)
			require.Equal(t, tt.ids, strings.Join(ids, " "))
			confined, err := expr.confine(ids, fleet)
			require.NoError(t, err)
			require.Equal(t, tt.confined, confined)
		})
	}
}

func TestBadTargets(t *testing.T) {
	for _, tt := range []struct{ text, targetType, want string }{
		{" ", "compound", "ends where"},
		{"web1 and", "compound", "ends where"},
		{"or web1", "compound", "stands where"},
		{"not not web1", "compound", "stands where"},
		{"web1 db1", "compound", "join terms"},
		{"G@a:b ) or ( *", "compound", "pair the parentheses"},
		{"( web1", "compound", "not closed"},
		{"not (db*)", "compound", "spaces around"},
		{strings.Repeat("( ", 40), "compound", "deep"},
		{strings.Repeat("a or ", 300), "compound", "words"},
		{strings.Repeat("*", 2000), "glob", "longer"},
		{"a)|(b", "pcre", "RE2"},
		{`db\d{,3}`, "pcre", "Python"},
		{"a:b ) or ( *", "grain", "one word"},
		{"a:b\x1for\x1f*", "pillar", "one word"},
		{"@a", "grain", "one word"},
		{"a", "data", "tgt_type"},
	} {
		_, err := parseTarget(tt.text, tt.targetType)
		require.ErrorContains(t, err, tt.want, "%.40q", tt.text)
	}
}

func TestOddIDsDoNotWiden(t *testing.T) {
	for _, tt := range []struct{ text, odd, confined, refusal string }{
		{"not db*", ",db1,", "", "several ids"},
		{"web* and G@a:b", "web,db1", "", "several ids"},
		{"web* and G@a:b", "web or *", "", "several ids"},
		{"web*", "web or *", "", ""},
		{"web* and G@a:b", "web*", "L@web1,web2,web* and ( web* and G@a:b )", ""},
		{"web? and G@a:b", "web1,web2", "L@web1,web2 and not *,* and ( web? and G@a:b )", ""},
	} {
		expr, err := parseTarget(tt.text, "compound")
		require.NoError(t, err)
		accepted := append(slices.Clone(fleet), tt.odd)
		confined, err := expr.confine(expr.expand(accepted), accepted)
		if tt.refusal != "" {
			require.ErrorContains(t, err, tt.refusal, tt.odd)
			continue
		}
		require.NoError(t, err)
		require.Equal(t, tt.confined, confined)
	}
}

// What is forwarded means the same as the target, and its last parenthesis is
// the one that closes the first.
func FuzzConfine(f *testing.F) {
	for _, tt := range compounds {
		f.Add(tt.text, "compound", "web3")
	}
	f.Add("role:web", "grain", "a b")
	f.Fuzz(func(t *testing.T, text, targetType, id string) {
		expr, err := parseTarget(text, targetType)
		if err != nil || len(text) > 60 {
			return
		}
		accepted := append(slices.Clone(fleet), id)
		ids := expr.expand(accepted)
		confined, err := expr.confine(ids, accepted)
		if err != nil || confined == "" || len(ids) == 0 {
			return
		}
		again, err := parseTarget(confined, "compound")
		require.NoError(t, err)
		require.Equal(t, ids, again.expand(append(accepted, id+"-unknown")))
		_, inner, _ := strings.Cut(confined, " and ( ")
		_, err = parseTarget(strings.TrimSuffix(inner, " )"), "compound")
		require.NoError(t, err)
	})
}

func TestRepeatsCannotMakeAHugeExpression(t *testing.T) {
	for targetType, text := range map[string]string{
		"pcre": strings.Repeat(`\pL{999}`, 100), "compound": strings.Repeat("E@a{999} or ", 200) + "a",
	} {
		_, err := parseTarget(text, targetType)
		require.ErrorContains(t, err, "too large", targetType)
	}
}
