package cli

import (
	"os"
	"strconv"
	"strings"
	"syscall"

	"github.com/rogpeppe/go-internal/testscript"
)

// hangup NAME sends a server SIGHUP, and puts what it then logs in stdout.
func cmdHangup(ts *testscript.TestScript, _ bool, args []string) {
	log := args[0] + ".log"
	before := len(ts.ReadFile(log))
	pid, err := strconv.Atoi(ts.Getenv(args[0] + "_PID"))
	ts.Check(err)
	process, err := os.FindProcess(pid)
	ts.Check(err)
	ts.Check(process.Signal(syscall.SIGHUP))
	poll(ts, "a reload", func() bool { return strings.Contains(ts.ReadFile(log)[before:], "reloaded") })
	_, err = ts.Stdout().Write([]byte(ts.ReadFile(log)[before:]))
	ts.Check(err)
}
