//go:build interop && linux

package interop

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
)

const (
	requireVariable = "FLEETPKI_INTEROP_REQUIRE"
	checksVariable  = "FLEETPKI_CHECKS"
)

// programs lists what the tests of each product run. The first tells its version.
var programs = map[string][]string{
	"puppet":       {"puppet", "openssl"},
	"puppetserver": {"puppetserver", "java", "keytool"},
	"puppetdb":     {"java", "puppetdb", "curl", "setpriv"},
	"softhsm":      {"softhsm2-util", "openssl"},
	"opensc":       {"opensc-tool", "pkcs11-tool"},
	"chromium":     {"chromium"},
	"slapd":        {"slapd", "slapadd", "openssl"},
	"promtool":     {"promtool"},
	"haproxy":      {"haproxy"},
	"kubernetes":   {"kube-apiserver", "etcd", "openssl", "curl", "jq"},
	"helm":         {"helm"},
	"pepper":       {"salt-pepper"},
	"syndic":       {"salt-syndic"},
	"salt":         {"salt-master", "salt-minion", "salt", "salt-call"},
}

// versionFlags are for the products that do not know --version.
var versionFlags = map[string]string{"opensc": "--info", "slapd": "-VV", "haproxy": "-v", "helm": "version"}

// skipped maps the name of a test to the reason.
var skipped sync.Map

func required() []string {
	return strings.Fields(strings.ReplaceAll(os.Getenv(requireVariable), ",", " "))
}

// checkRequired keeps a typo from turning a requirement off.
func checkRequired() error {
	for _, product := range required() {
		if programs[product] == nil {
			return fmt.Errorf("%s lists %q; use one of %s", requireVariable, product, slices.Sorted(maps.Keys(programs)))
		}
	}
	return nil
}

// need ends the test unless a product is installed and safe to run.
func need(t *testing.T, product string) {
	t.Helper()
	for _, program := range programs[product] {
		if _, err := exec.LookPath(program); err == nil {
			continue
		}
		if slices.Contains(required(), product) {
			t.Fatalf("%s is not on PATH, and %s lists %s", program, requireVariable, product)
		}
		skipLoudly(t, program+" is not on PATH")
	}
	if strings.HasPrefix(product, "puppet") {
		guardFacter(t, "puppet")
	}
	version := run(t, programs[product][0], cmp.Or(versionFlags[product], "--version"))
	t.Logf("%s: %s", product, strings.TrimSpace(version.ok(t)+version.stderr))
}

// outsideCheck returns the path of a script that is kept outside the project, if
// their directory is named. The script must then be there.
func outsideCheck(t *testing.T, name string) (path string, ok bool) {
	t.Helper()
	dir := os.Getenv(checksVariable)
	if dir == "" {
		return "", false
	}
	if !filepath.IsAbs(dir) {
		dir = filepath.Join("..", "..", dir)
	}
	path, err := filepath.Abs(filepath.Join(dir, name))
	require.NoError(t, err)
	require.FileExists(t, path, "%s is set", checksVariable)
	return path, true
}

func skipLoudly(t *testing.T, reason string) {
	t.Helper()
	skipped.Store(t.Name(), reason)
	t.Skip(reason)
}

func reportSkipped() {
	for test, reason := range skipped.Range {
		fmt.Printf("!!! NOT TESTED: %s, because %s\n", test, reason)
	}
}
