package cli

import (
	"fmt"
	"runtime/debug"

	"golang.org/x/sys/unix"
)

// abortOnCrash makes a crash end the process with SIGABRT. Go would exit with
// status 2, which the units take for wrong usage, and do not restart.
func abortOnCrash() error {
	// That signal dumps core, with the keys in it, and the kernel applies no
	// size limit where it pipes cores to a program.
	if err := unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0); err != nil {
		return fmt.Errorf("turn core dumps off: %w; allow prctl in the unit's SystemCallFilter", err)
	}
	debug.SetTraceback("crash")
	return nil
}
