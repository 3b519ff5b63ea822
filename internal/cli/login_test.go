//go:build unix

package cli

import (
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"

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
