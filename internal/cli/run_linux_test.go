package cli

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOtherUsersCannotReadASecretInTheArguments(t *testing.T) {
	t.Parallel()
	// It waits for its settings for as long as the pipe is open.
	serve := exec.CommandContext(t.Context(), "fleetpki", "serve", "--config", "/dev/stdin", "--kms=pkcs11:token=a?pin-value=s3cret",
		"--store", "postgres://ca:s3cret@db/ca", "--dir", "postgres://db/ca?password=s3cret", "--name", "postgres://ca@db:5432/open")
	settings, err := serve.StdinPipe()
	require.NoError(t, err)
	require.NoError(t, serve.Start())
	defer func() { _, _ = settings.Close(), serve.Wait() }()
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		shown, err := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", serve.Process.Pid))
		require.NoError(t, err)
		assert.NotContains(t, string(shown), "s3cret")
		assert.True(t, strings.HasSuffix(string(shown), "postgres://ca@db:5432/open\x00"))
	}, time.Minute, 10*time.Millisecond)
	require.NoError(t, serve.Process.Kill())
}
