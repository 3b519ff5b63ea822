//go:build interop && linux

package interop

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const facterSetting = `facts : { blocklist : [ "EC2", "GCE", "az_metadata", "cloud" ] }`

var (
	facterComment   = regexp.MustCompile(`(#|//).*`)
	facterBlocklist = regexp.MustCompile(`\bfacts\s*[:=]?\s*\{[^}]*\bblocklist\s*[:=]\s*\[[^\]]*\]`)
)

// guardFacter fails the test if Puppet could dial a cloud's metadata address,
// as Facter does by default.
func guardFacter(t *testing.T, program string) {
	t.Helper()
	if isolated() {
		return
	}
	puppet, err := exec.LookPath(program)
	require.NoError(t, err)
	puppet, err = filepath.EvalSymlinks(puppet)
	require.NoError(t, err)
	// Only Debian's package moves the file.
	path := "/etc/puppetlabs/facter/facter.conf"
	if puppet == "/usr/bin/puppet" {
		path = "/etc/facter/facter.conf"
	}
	if config, err := os.ReadFile(path); err != nil || !blocksMetadata(string(config)) {
		t.Fatalf("refusing to run Puppet, which would dial cloud metadata addresses; run as root to get a network namespace, or put this in %s:\n%s", path, facterSetting)
	}
}

func blocksMetadata(config string) bool {
	list := facterBlocklist.FindString(facterComment.ReplaceAllString(config, ""))
	for _, group := range []string{"EC2", "GCE", "az_metadata", "cloud"} {
		if !strings.Contains(list, `"`+group+`"`) {
			return false
		}
	}
	return true
}

func TestBlocksMetadata(t *testing.T) {
	assert.True(t, blocksMetadata(facterSetting))
	assert.True(t, blocksMetadata(strings.ReplaceAll(facterSetting, ", ", ", # why\n")))
	assert.False(t, blocksMetadata(""))
	assert.False(t, blocksMetadata("# "+facterSetting))
	assert.False(t, blocksMetadata(strings.Replace(facterSetting, `"GCE", `, "", 1)))
	assert.False(t, blocksMetadata(strings.Replace(facterSetting, "blocklist", "ttls", 1)))
}
