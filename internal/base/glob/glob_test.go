package glob_test

import (
	"flag"
	"math/rand/v2"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/fleetpki/fleetpki/internal/base/glob"
)

func TestMatch(t *testing.T) {
	tests := []struct {
		pattern, name string
		want          bool
	}{
		{"web*", "web1.example.test", true},
		{"web", "web1", false},
		{"web*", "Web1", false},
		{"*.test", "a.test.evil", false},
		{"*", "a/b\n", true},
		{"узел?", "узел1", true},
		{"web[1-3]", "web2", true},
		{"web[!1-3]", "web2", false},
		{"web[^1]", "web2", false},
		{"web[3-1]", "web2", false},
		{"a[b-]", "a-", true},
		{"[]]", "]", true},
		{"[*]", "a", false},
		{"web[1", "web[1", true},
		{`a\*`, `a\b`, true},
		{"", "web1", false},
		{strings.Repeat("*a", 40) + "b", strings.Repeat("a", 255), false},
	}
	for _, tt := range tests {
		assert.Equal(t, tt.want, glob.Match(tt.pattern, tt.name), "%q on %q", tt.pattern, tt.name)
	}
	assert.True(t, glob.MatchAny([]string{"db*", "web*"}, "web1"))
	assert.False(t, glob.MatchAny(nil, "web1"))
}

func TestMatchAgreesWithRegexp(t *testing.T) {
	// Runs repeat unless -rapid.seed asks for other cases.
	if seed := flag.Lookup("rapid.seed"); seed.Value.String() == "0" {
		require.NoError(t, seed.Value.Set("1"))
	}
	translate := strings.NewReplacer("*", ".*", "?", ".", "!", "^")
	rapid.Check(t, func(t *rapid.T) {
		pattern := rapid.StringMatching(`(a|b|é|\*|\?|\[a-b\]|\[!a\]){0,5}`).Draw(t, "pattern")
		oracle := regexp.MustCompile("^" + translate.Replace(pattern) + "$")
		for _, name := range rapid.SliceOfN(rapid.StringMatching(`[abé]{0,5}`), 30, 30).Draw(t, "names") {
			matched := glob.Match(pattern, name)
			require.Equal(t, oracle.MatchString(name), matched, name)
			if matched {
				// Listings scan by prefix, and look a plain name up directly.
				require.True(t, strings.HasPrefix(name, glob.Prefix(pattern)), name)
				require.True(t, glob.IsPattern(pattern) || name == pattern, name)
			}
		}
	})
}

func TestAnEscapedNameMatchesItselfAlone(t *testing.T) {
	names := rapid.StringOfN(rapid.RuneFrom([]rune("a*?[]!-")), 0, 5, -1)
	rapid.Check(t, func(t *rapid.T) {
		name, other := names.Draw(t, "name"), names.Draw(t, "other")
		pattern := glob.Escape(name)
		require.True(t, glob.Match(pattern, name))
		require.Equal(t, name == other, glob.Match(pattern, other))
		back, ok := glob.Unescape(pattern)
		require.True(t, ok)
		require.Equal(t, name, back)
	})
	for _, pattern := range []string{"web*", "web[1]", "web[*]?", "web["} {
		_, ok := glob.Unescape(pattern)
		assert.False(t, ok, pattern)
	}
}

func TestExpressionMatchesWhatItsPatternDoes(t *testing.T) {
	dice := rand.New(rand.NewPCG(1, 2))
	word := func(alphabet string) string {
		letters, text := []rune(alphabet), ""
		for range dice.IntN(7) {
			text += string(letters[dice.IntN(len(letters))])
		}
		return text
	}
	for range 20_000 {
		pattern, name := word(`ab*?[[]]!-^\é`), word("ab]-^!\\é\n")
		assert.Equal(t, glob.Match(pattern, name), regexp.MustCompile(`(?s)\A`+glob.Expression(pattern)+`\z`).MatchString(name), "%q on %q", pattern, name)
	}
}

func TestAMatcherAgreesWithMatch(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	text := func(alphabet string) string {
		letters := []rune(alphabet)
		made := make([]rune, random.IntN(6))
		for i := range made {
			made[i] = letters[random.IntN(len(letters))]
		}
		return string(made)
	}
	for range 20_000 {
		pattern, name := text("aé**?[]"), text("aaé[")
		assert.Equal(t, glob.Match(pattern, name), glob.Matcher(pattern)(name), "%q on %q", pattern, name)
	}
}
