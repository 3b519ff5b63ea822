package cli

import (
	"io"
	"net"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/urfave/cli/v2"
)

type fullDisk struct{}

func (fullDisk) Write([]byte) (int, error) { return 0, syscall.ENOSPC }

func TestLostResultIsAFailure(t *testing.T) {
	for _, args := range []string{"version", "version --json", "--help"} {
		t.Run(args, func(t *testing.T) {
			var stderr strings.Builder
			assert.Equal(t, exitFailure, run(strings.Fields(args), fullDisk{}, &stderr))
			assert.Equal(t, 1, strings.Count(stderr.String(), "the result was not printed"))
		})
	}
}

func TestEachFailedAttemptAtADatabaseIsAPlainLine(t *testing.T) {
	closed, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	require.NoError(t, closed.Close())
	url := "postgres://pki@" + closed.Addr().String() + "/pki?sslmode=prefer"

	var stderr strings.Builder
	assert.Equal(t, exitFailure, run([]string{"init", "--dir", t.TempDir(), "--key-type", "ec-p256", "--store", url}, io.Discard, &stderr))
	assert.Contains(t, stderr.String(), "\nfleetpki:   "+closed.Addr().String())
	assert.NotContains(t, stderr.String(), `\t`)
}

func TestEveryCommandsHelpHasAnExample(t *testing.T) {
	var check func(path []string, command *cli.Command)
	check = func(path []string, command *cli.Command) {
		var page strings.Builder
		assert.Equal(t, exitSuccess, run(append([]string{"--help"}, path...), &page, io.Discard), path)
		assert.Regexp(t, `Examples:\n(  .*\n)*  fleetpki `+strings.Join(path, " "), page.String())
		for _, child := range command.Subcommands {
			check(append(path, child.Name), child)
		}
	}
	check(nil, rootCommand())
}
