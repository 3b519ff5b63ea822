//go:build faults && linux

// Package faults kills, starves and damages the fleetpki binary on loopback, and
// holds it to what it had acknowledged. Run it with `make faults-short`, or at length
// with `make faults`. It needs PostgreSQL and OpenSSL, and root for a tmpfs.
//
// Clients enrol, revoke and clean while things break. They keep a ledger of what was acknowledged,
// and retry nothing. Afterwards each name must be in its last acknowledged state or in one asked for
// since, each certificate that was served must be revocable, `audit verify` and `doctor` must pass,
// and no server may have served an older CRL than before. The mixed run overlaps faults that a seed
// chooses, has OpenSSL judge each ready frontend's CRLs, and fails unless the fleet makes progress.
//
// A kill leaves the kernel's cache whole, so it is no power cut. PostgreSQL's own disk is never full,
// since a trigger fails its commits instead, and the Salt masters are simulated.
//
// FLEETPKI_CHECKS names a directory, absolute or from the project's root, that
// holds the source of caload. That independent client then adds its load and its verdict.
package faults

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
)

var (
	long = flag.Bool("long", false, "repeat each fault as often as the manual says")
	seed = flag.Uint64("seed", 1, "chooses the faults of the mixed run, their order and their victims")
)

// The programs under test. caload is empty unless FLEETPKI_CHECKS is set.
var binary, caload string

func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "fleetpki-faults")
	if err == nil {
		defer os.RemoveAll(dir)
		err = buildPrograms(dir)
	}
	if err != nil {
		panic(err)
	}
	m.Run()
}

func buildPrograms(dir string) error {
	const root = "../.."
	if checks := os.Getenv("FLEETPKI_CHECKS"); checks != "" {
		if !filepath.IsAbs(checks) {
			checks = filepath.Join(root, checks)
		}
		caload = filepath.Join(dir, "caload")
		if err := build(filepath.Join(checks, "caload"), caload); err != nil {
			return err
		}
	}
	binary = filepath.Join(dir, "fleetpki")
	return build(filepath.Join(root, "cmd", "fleetpki"), binary)
}

func build(source, program string) error {
	if output, err := exec.Command("go", "build", "-C", source, "-buildvcs=false", "-o", program).CombinedOutput(); err != nil {
		return fmt.Errorf("build %s: %w\n%s", source, err, output)
	}
	return nil
}

// times says how often to repeat something.
func times(inShort, inLong int) int {
	if *long {
		return inLong
	}
	return inShort
}
