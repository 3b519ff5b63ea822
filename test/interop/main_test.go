//go:build interop && linux

// Package interop drives real Puppet and Salt against the fleetpki binary, as
// separate processes and through the command line alone. Run it with
// `make interop`. The files named harness_* hold what the tests share. A JVM or an
// agent keeps one core busy while it starts, so the Puppet tests run in parallel.
//
// A program that is not on PATH skips its tests. These variables change what runs:
//
//   - FLEETPKI_INTEROP_REQUIRE lists, with commas, the products that may not be
//     skipped: puppet, puppetserver, puppetdb, salt, syndic, pepper, softhsm, opensc,
//     slapd, chromium, promtool, haproxy, kubernetes, helm.
//   - FLEETPKI_INTEROP_BINARY names a binary to test instead of a fresh build.
//   - FLEETPKI_INTEROP_DEPLOY=1 runs the tests named TestDeploy, which boot machines.
//   - FLEETPKI_INTEROP_PACKAGES names a directory of packages for them, instead of a fresh build.
//   - FLEETPKI_INTEROP_PUPPET8 names a Puppet 8 agent, if the one on PATH is older.
//   - FLEETPKI_INTEROP_SCREENSHOTS names a directory for pictures of the console.
//   - FLEETPKI_CHECKS names a directory, absolute or from the project's root, of
//     independent scripts: puppet-ca, which checks the wire contract, and
//     start-compiler, which then starts the compilers that have no CA.
package interop

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"syscall"
	"testing"
)

const binaryVariable = "FLEETPKI_INTEROP_BINARY"

func TestMain(m *testing.M) {
	code, err := runSuite(m)
	if err != nil {
		fmt.Fprintln(os.Stderr, "interop:", err)
		code = 1
	}
	os.Exit(code)
}

func runSuite(m *testing.M) (int, error) {
	if err := checkRequired(); err != nil {
		return 0, err
	}
	if os.Getenv(namespaceVariable) != "" {
		if err := raiseLoopback(); err != nil {
			return 0, fmt.Errorf("bring up loopback: %w", err)
		}
	} else {
		dir, err := os.MkdirTemp("", "fleetpki-interop")
		if err != nil {
			return 0, err
		}
		defer os.RemoveAll(dir)
		// The build comes first, since it may have to download modules.
		if err := provideBinary(dir); err != nil {
			return 0, err
		}
		code, err := rerunInNamespace()
		if !errors.Is(err, errNoNamespace) {
			return code, err
		}
		fmt.Printf("interop: %v; running on this machine's loopback\n", err)
	}
	// Under nohup a JVM would inherit the ignored signal and never reload. A caught one is not inherited.
	if signal.Ignored(syscall.SIGHUP) {
		signal.Notify(make(chan os.Signal, 1), syscall.SIGHUP)
	}
	defer reportSkipped()
	return m.Run(), nil
}

func provideBinary(dir string) error {
	if os.Getenv(binaryVariable) != "" {
		return nil
	}
	binary := filepath.Join(dir, "fleetpki")
	if output, err := exec.Command("go", "build", "-o", binary, "../../cmd/fleetpki").CombinedOutput(); err != nil {
		return fmt.Errorf("build fleetpki: %w\n%s", err, output)
	}
	return os.Setenv(binaryVariable, binary)
}
