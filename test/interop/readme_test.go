//go:build interop && linux

package interop

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/test/support/manualtest"
)

// The README's blocks run as written, each in its own shell, on free ports and with the binary already built.
func TestReadmeEnrolsARealAgent(t *testing.T) {
	need(t, "puppet")
	t.Parallel()
	var moves []string
	for _, port := range []string{"8140", "8141", "8150"} {
		moves = append(moves, port, strconv.Itoa(freePort(t)))
	}
	ports, checkout := strings.NewReplacer(moves...), t.TempDir()
	writeFile(t, checkout, "Makefile", ports.Replace(readFile(t, "../../Makefile")))
	require.NoError(t, os.Mkdir(filepath.Join(checkout, "bin"), 0o700))
	require.NoError(t, os.Symlink(os.Getenv(binaryVariable), filepath.Join(checkout, "bin", "fleetpki")))
	terminal := func(holding, then string) []string {
		script, err := manualtest.Script("../../README.md", holding)
		require.NoError(t, err)
		const prelude = `cd "$0"; make() { command make --assume-old=build "$@"; }` + "\n"
		return []string{"-ec", prelude + ports.Replace(script) + "\n" + then, checkout}
	}
	exists := func(name string) func() bool {
		return func() bool {
			_, err := os.Stat(filepath.Join(checkout, name))
			return err == nil
		}
	}
	dir := filepath.Join(checkout, ".run")

	first := startDaemon(t, "the first terminal", "sh", terminal("make run", "")...)
	waitFor(t, "the authority", exists(".run/endpoint"), first)
	second := startDaemon(t, "the second terminal", "sh", terminal("puppet ssl bootstrap", "touch enrolled; wait")...)
	waitFor(t, "the agent's request", func() bool { return fleetpki(t, dir, "show", "web1").code == 0 }, first, second)

	require.Regexp(t, `(?m)^web1 +puppet `, run(t, "sh", terminal("fleetpki sign", "")...).ok(t))
	waitFor(t, "the agent to finish", exists("enrolled"), first, second)
	require.Equal(t, "web1", parseCertificate(t, readFile(t, filepath.Join(dir, "web1/ssl/certs/web1.pem"))).Subject.CommonName)
	require.DirExists(t, filepath.Join(dir, "web1/public"), "a user who is not root cannot make the default one")

	run(t, "sh", terminal("fleetpki revoke", "")...).ok(t)
	require.Regexp(t, `(?m)^web1 +puppet +revoked `, fleetpki(t, dir, "list", "--all").ok(t))
}
