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

// quickStart runs the README's blocks as written, each in its own shell, on free ports and with the binary already built.
type quickStart struct {
	checkout, dir string
	ports         *strings.Replacer
	authority     *daemon
}

func beginQuickStart(t *testing.T) *quickStart {
	t.Helper()
	var moves []string
	for _, port := range []string{"8140", "8141", "8150", "14505", "14506"} {
		moves = append(moves, port, strconv.Itoa(freePort(t)))
	}
	q := &quickStart{checkout: shortTempDir(t), ports: strings.NewReplacer(moves...)}
	q.dir = filepath.Join(q.checkout, ".run")
	writeFile(t, q.checkout, "Makefile", q.ports.Replace(readFile(t, "../../Makefile")))
	require.NoError(t, os.Mkdir(filepath.Join(q.checkout, "bin"), 0o700))
	require.NoError(t, os.Symlink(os.Getenv(binaryVariable), filepath.Join(q.checkout, "bin", "fleetpki")))
	q.authority = startDaemon(t, "the first terminal", "sh", q.terminal(t, "make run", "")...)
	waitFor(t, "the authority", func() bool { return exists(filepath.Join(q.dir, "endpoint")) }, q.authority)
	return q
}

// terminal returns the arguments of a shell that runs the block which holds a text, and then another command.
func (q *quickStart) terminal(t *testing.T, holding, then string) []string {
	t.Helper()
	script, err := manualtest.Script("../../README.md", holding)
	require.NoError(t, err)
	const prelude = `cd "$0"; make() { [ "$1" = test ] || command make --assume-old=build "$@"; }` + "\n"
	return []string{"-ec", prelude + q.ports.Replace(script) + "\n" + then, q.checkout}
}

func TestReadmeEnrolsARealAgent(t *testing.T) {
	need(t, "puppet")
	t.Parallel()
	q := beginQuickStart(t)
	second := startDaemon(t, "the second terminal", "sh", q.terminal(t, "puppet ssl bootstrap", "touch enrolled; wait")...)
	waitFor(t, "the agent's request", func() bool { return fleetpki(t, q.dir, "show", "web1").code == 0 }, q.authority, second)

	require.Regexp(t, `(?m)^web1 +puppet `, run(t, "sh", q.terminal(t, "fleetpki sign", "")...).ok(t))
	waitFor(t, "the agent to finish", func() bool { return exists(filepath.Join(q.checkout, "enrolled")) }, q.authority, second)
	require.Equal(t, "web1", parseCertificate(t, readFile(t, filepath.Join(q.dir, "web1/ssl/certs/web1.pem"))).Subject.CommonName)
	require.DirExists(t, filepath.Join(q.dir, "web1/public"), "a user who is not root cannot make the default one")

	run(t, "sh", q.terminal(t, "revoke --dir .run web1", "")...).ok(t)
	require.Regexp(t, `(?m)^web1 +puppet +revoked `, fleetpki(t, q.dir, "list", "--all").ok(t))
}

func TestReadmeAcceptsARealMinion(t *testing.T) {
	need(t, "salt")
	t.Parallel()
	q := beginQuickStart(t)
	second := startDaemon(t, "the second terminal", "sh", q.terminal(t, "salt-minion", "wait")...)
	waitFor(t, "the minion's key", func() bool { return fleetpki(t, q.dir, "show", "minion1").code == 0 }, q.authority, second)

	require.Regexp(t, `(?m)^minion1 +salt `, run(t, "sh", q.terminal(t, "fleetpki accept", "")...).ok(t))
	waitFor(t, "the minion to sign in", func() bool {
		return strings.Contains(run(t, "salt", "-c", filepath.Join(q.dir, "salt"), "minion1", "test.ping").stdout, "True")
	}, q.authority, second)

	require.Contains(t, run(t, "sh", q.terminal(t, "test.ping", "")...).ok(t), "True")
	require.Regexp(t, `(?m)^minion1 +salt +(rejected|revoked) `, fleetpki(t, q.dir, "list", "--all").ok(t))
}
