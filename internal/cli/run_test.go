package cli

import (
	"io"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/test/support/fleettest"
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
	closed := fleettest.ReservePort(t)
	url := "postgres://pki@" + closed + "/pki?sslmode=prefer"

	var stderr strings.Builder
	assert.Equal(t, exitFailure, run([]string{"init", "--dir", t.TempDir(), "--key-type", "ec-p256", "--store", url}, io.Discard, &stderr))
	assert.Contains(t, stderr.String(), "\nfleetpki:   "+closed)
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
