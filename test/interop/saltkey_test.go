//go:build interop && linux

package interop

import (
	"fmt"
	"os"
	"os/user"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func TestSaltKeyPrintsWhatSaltDoes(t *testing.T) {
	need(t, "salt")
	if strings.Contains(run(t, "salt-key", "--version").stdout, " 3008.") {
		skipLoudly(t, "the salt-key of Salt 3008 has another order and other fingerprints than the earlier ones, which ours follows")
	}
	me, err := user.Current()
	require.NoError(t, err)
	root := shortTempDir(t)
	writeFile(t, root, "master", fmt.Sprintf("{user: %q, root_dir: %q, pki_dir: /pki, cachedir: /pki}", me.Username, root))
	for n, file := range []string{
		"minions/web1", "minions/Web2", "minions/rebuilt", "minions/10.0.0.1", "minions/1.5", "minions/узел 1", "minions/it's",
		"minions_pre/123", "minions_pre/yes", "minions_pre/db1", "minions_pre/DB2", "minions_pre/a: b", "minions_pre/.hidden",
		"minions_rejected/old", "minions_rejected/2020-01-01", "minions_denied/rebuilt",
	} {
		writeFile(t, root, "pki/"+file, fleettest.SaltKey(t, n))
	}
	f := startFleet(t)
	f.cli(t, "import", "salt", filepath.Join(root, "pki")).ok(t)
	link := filepath.Join(t.TempDir(), "salt-key")
	require.NoError(t, os.Symlink(os.Getenv(binaryVariable), link))

	compare := func(t *testing.T, line string) {
		t.Helper()
		want := run(t, "salt-key", append(strings.Fields(line), "-c", root)...)
		got := run(t, link, append(strings.Fields(line), "--dir", f.authority.dir)...)
		assert.Equal(t, want.stdout, got.stdout, want.stderr+got.stderr)
		assert.Equal(t, want.code, got.code)
	}
	t.Run("reading", func(t *testing.T) {
		for _, line := range []string{
			"-L", "-L --out json", "-L --out=yaml", "-L --force-color", "-L --out txt", "-L --out nested",
			"-l un --out json --out-indent -1", "-l rej --out json --out-indent 2", "-l pending",
			"-F", "--finger-all --output=json", "-F --out yaml --out-indent 4", "-f web?,db* --out nested", "-f nothing --out json",
			"-P", "-P --out json", "-P --out yaml", "-ya nothing --include-all --include-denied", "-yd nothing",
		} {
			t.Run(line, func(t *testing.T) {
				t.Parallel()
				compare(t, line)
			})
		}
	})
	// Each line meets the keys that those before it left.
	for _, line := range []string{
		"-ya db1,123", "-yr DB* --out json", "--include-accepted --yes -r web1", "--include-rejected --yes -a web1 --out yaml",
		"-ya rebuilt --include-denied", "-F --out json", "--yes -d old,Web2,yes", "-Ay", "-Ry --include-all --out json",
		"-Dy", "-L --out yaml",
	} {
		t.Run(line, func(t *testing.T) { compare(t, line) })
	}
}
