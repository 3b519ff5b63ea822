//go:build interop && linux

package interop

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"
)

func TestPuppetCAContract(t *testing.T) {
	t.Parallel()
	script, ok := outsideCheck(t, "puppet-ca")
	if !ok {
		skipLoudly(t, checksVariable+" is not set")
	}
	for name, flags := range map[string][]string{"default": nil, "ec-p256": {"--key-type", "ec-p256"}} {
		t.Run(name, func(t *testing.T) {
			a := startFleet(t, append(flags, "--allow-alt-names", "--request-rate", "0")...).authority
			// The script succeeds only if every one of its checks does.
			t.Log(strings.TrimSpace(run(t, script, "--puppet8", "--legacy",
				"--url", fmt.Sprintf("https://localhost:%d", a.port), "--ca", a.bundle,
				"--cert", filepath.Join(a.dir, "admin", "cert.pem"), "--key", filepath.Join(a.dir, "admin", "key.pem")).ok(t)))
		})
	}
}
