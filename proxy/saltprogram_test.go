//go:build unix

package proxy_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func TestAWaitingKeyIsDecidedAfreshWhenItsMinionKnocksAgain(t *testing.T) {
	t.Parallel()
	program := filepath.Join(t.TempDir(), "autosign")
	require.NoError(t, os.WriteFile(program, []byte("#!/bin/sh\ntest -e \"$0.agrees\"\n"), 0o700))
	a := fleettest.StartAuthority(t, func(o *authority.Options) { o.SaltAutosign = program })
	f, key := startFrontend(t, a, "fe1"), fleettest.SaltKey(t, 1)
	f.knock("web1", key)
	eventually(t, "the program has declined", func() bool { return len(show(t, a, "web1").GetHistory()) > 1 })
	f.awaitReplica()

	writeFile(t, program+".agrees", "")
	eventually(t, "the key is accepted", func() bool {
		f.knock("web1", key)
		return exists(f.pki("minions/web1"))
	})
}
