//go:build unix

package cli

import (
	"os"
	"regexp"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/authority/policy"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func TestIdentityScript(t *testing.T) {
	sso := fleettest.ServeIssuer(t)
	runScripts(t, "testdata/identity", func(env *testscript.Env) {
		env.Setenv("ISSUER", sso.URL)
		env.Setenv("ALICE", sso.Command(fleettest.Claims{"email": "Alice@example.com", "groups": []string{"web-team"}}))
		env.Setenv("STALE", sso.Command(fleettest.Claims{"groups": "web-team", "iat": time.Now().Add(-time.Minute).Unix()}))
		env.Setenv("WEB", sso.Command(fleettest.Claims{"sub": "web"}))
	})
}

func TestTheRecipesAreSoundPolicies(t *testing.T) {
	t.Parallel()
	page, err := os.ReadFile("../../docs/identity.md")
	require.NoError(t, err)
	blocks := regexp.MustCompile("(?s)```yaml\n(.*?)```").FindAllSubmatch(page, -1)
	require.NotEmpty(t, blocks)
	for _, block := range blocks {
		_, err := policy.Parse(block[1])
		assert.NoError(t, err, "%s", block[1])
	}
}
