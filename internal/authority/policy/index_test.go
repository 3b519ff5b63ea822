package policy

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/identity"
)

// Explain tries every rule, without the index.
func TestMatchPassesOverNoRuleThatFits(t *testing.T) {
	t.Parallel()
	joined := func(parts ...string) *rapid.Generator[string] {
		return rapid.Map(rapid.SliceOfN(rapid.SampledFrom(parts), 1, 3), func(s []string) string { return strings.Join(s, "") })
	}
	claims, names, texts := joined("a", "b", "*", "?", "[ab]"), joined("a", "B", "*", "?", "[ab]", "${x}"), joined("a", "b")
	rapid.Check(t, func(t *rapid.T) {
		text := "identities: {lab: {issuer: 'https://issuer.example.com'}}\nrules:\n"
		for i := range 8 {
			text += fmt.Sprintf("- {name: r%d, identity: lab, claims: {sub: '%s${x}', team: {id: [%q, %q]}}, names: [%q, %q]}\n",
				i, claims.Draw(t, "sub"), claims.Draw(t, "id"), claims.Draw(t, "id"), names.Draw(t, "name"), names.Draw(t, "name"))
		}
		p, err := Parse([]byte(text))
		require.NoError(t, err)
		for range 8 {
			who, err := identity.NewVerified([]string{"lab"}, fmt.Appendf(nil, `{"sub": "%sa", "team": {"id": [%q, %q]}}`, texts.Draw(t, "sub"), texts.Draw(t, "id"), texts.Draw(t, "id")))
			require.NoError(t, err)
			h := Host{Kind: rapid.SampledFrom([]pb.Kind{pb.Kind_KIND_PUPPET, pb.Kind_KIND_SALT}).Draw(t, "kind"), Name: texts.Draw(t, "host"), Identity: who}
			found := -1
			if fit := p.Match(h); fit != nil {
				found = slices.Index(p.Rules, fit.Rule)
			}
			require.Equal(t, slices.IndexFunc(p.Explain(h), (*pb.RuleVerdict).GetFits), found)
		}
	})
}
