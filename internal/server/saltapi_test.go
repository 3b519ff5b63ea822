package server_test

import (
	"context"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/server"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func TestSaltAPIIsOffOrOnLoopbackByDefault(t *testing.T) {
	a, dir := fleettest.StartAuthority(t), t.TempDir()
	a.Stop()
	authFile := filepath.Join(dir, "auth.yaml")
	require.NoError(t, os.WriteFile(filepath.Join(dir, "users"), nil, 0o600))
	require.NoError(t, os.WriteFile(authFile, []byte("external_auth: {file: {^filename: users, alice: [test.ping]}}"), 0o600))
	for listen, want := range map[string]string{"": `^$`, ":0": `^127\.0\.0\.1:\d+$`} {
		ctx, stop := context.WithCancel(t.Context())
		taken := "never ready"
		require.NoError(t, server.Run(ctx, server.Config{
			Authority: a.Options, Listen: "127.0.0.1:0", GRPCListen: "127.0.0.1:0", SaltAPI: server.SaltAPI{Listen: listen, AuthFile: authFile},
			OnReady: func(at server.Addresses) {
				taken = at.SaltAPI
				stop()
			},
		}))
		assert.Regexp(t, want, taken)
	}
}
