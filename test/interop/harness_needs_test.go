//go:build interop && linux

package interop

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
)

const requireVariable = "FLEETPKI_INTEROP_REQUIRE"

// programs lists what the tests of each product run. The first tells its version.
var programs = map[string][]string{
	"puppet": {"puppet", "openssl"},
	"salt":   {"salt-master", "salt-minion", "salt", "salt-call"},
}

// skipped maps the name of a test to what it lacked.
var skipped sync.Map

func required() []string {
	return strings.Fields(strings.ReplaceAll(os.Getenv(requireVariable), ",", " "))
}

// checkRequired keeps a typo from turning a requirement off.
func checkRequired() error {
	for _, product := range required() {
		if programs[product] == nil {
			return fmt.Errorf("%s lists %q; use puppet, salt or both", requireVariable, product)
		}
	}
	return nil
}

// need ends the test unless "puppet" or "salt" is installed and safe to run.
func need(t *testing.T, product string) {
	t.Helper()
	for _, program := range programs[product] {
		if _, err := exec.LookPath(program); err == nil {
			continue
		}
		if slices.Contains(required(), product) {
			t.Fatalf("%s is not on PATH, and %s lists %s", program, requireVariable, product)
		}
		skipped.Store(t.Name(), program)
		t.Skipf("%s is not on PATH", program)
	}
	if product == "puppet" {
		guardFacter(t)
	}
	t.Logf("%s: %s", product, strings.TrimSpace(run(t, programs[product][0], "--version").ok(t)))
}

func reportSkipped() {
	for test, program := range skipped.Range {
		fmt.Printf("!!! NOT TESTED: %s, because %s is not on PATH\n", test, program)
	}
}
