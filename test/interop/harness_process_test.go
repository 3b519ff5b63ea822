//go:build interop && linux

package interop

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// patience only ends a test that hangs. No test passes or fails by its speed.
const patience = 8 * time.Minute

// command gives a program a process group of its own, since Salt forks, and
// keeps the developer's settings from it.
func command(ctx context.Context, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Env = slices.DeleteFunc(os.Environ(), func(variable string) bool {
		name, _, _ := strings.Cut(strings.ToUpper(variable), "=")
		return strings.HasPrefix(name, "FLEETPKI_") || strings.HasSuffix(name, "_PROXY")
	})
	// Clean-ups do not run when the test binary times out or is interrupted.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGTERM}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	return cmd
}

// result is what a command did.
type result struct {
	command, stdout, stderr string
	code                    int
}

func (r result) String() string {
	return fmt.Sprintf("`%s` exited with %d:\n%s%s", r.command, r.code, r.stdout, r.stderr)
}

// ok returns the output of a command that must have succeeded.
func (r result) ok(t *testing.T) string {
	t.Helper()
	require.Zero(t, r.code, r)
	return r.stdout
}

// fails checks that a command failed, and said why.
func (r result) fails(t *testing.T, saying string) {
	t.Helper()
	require.NotZero(t, r.code, r)
	require.Contains(t, r.stdout+r.stderr, saying, r)
}

// run runs a program to its end.
func run(t *testing.T, program string, args ...string) result {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	var stdout, stderr strings.Builder
	cmd := command(ctx, program, args...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	err := cmd.Run()
	r := result{cmd.String(), stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
	if exit, ok := errors.AsType[*exec.ExitError](err); !ok || !exit.Exited() {
		require.NoError(t, err, r)
	}
	return r
}

// daemon is a program that runs until it is stopped, or its test ends. A failed
// test shows its log.
type daemon struct {
	name  string
	pid   int
	ended chan struct{}
	err   error // set once ended is closed
}

func startDaemon(t *testing.T, name, program string, args ...string) *daemon {
	t.Helper()
	log, err := os.Create(filepath.Join(t.TempDir(), "log"))
	require.NoError(t, err)
	defer log.Close()
	cmd := command(t.Context(), program, args...)
	cmd.Stdout, cmd.Stderr = log, log
	require.NoError(t, cmd.Start())

	d := &daemon{name: name, pid: cmd.Process.Pid, ended: make(chan struct{})}
	go func() {
		d.err = cmd.Wait()
		_ = syscall.Kill(-d.pid, syscall.SIGKILL) // Its children, if any are left.
		close(d.ended)
	}()
	t.Cleanup(func() {
		<-d.ended
		if t.Failed() {
			t.Logf("log of %s (pid %d):\n%s", name, d.pid, readFile(t, log.Name()))
		}
	})
	return d
}

func (d *daemon) requireRunning(t *testing.T) {
	t.Helper()
	select {
	case <-d.ended:
		t.Fatalf("%s has ended: %v", d.name, d.err)
	default:
	}
}

// stop ends the daemon as a service manager would, and expects a clean exit.
func (d *daemon) stop(t *testing.T) {
	t.Helper()
	d.end(t, syscall.SIGTERM)
	require.NoError(t, d.err, d.name)
}

// kill ends the daemon as a crash would.
func (d *daemon) kill(t *testing.T) {
	t.Helper()
	d.end(t, syscall.SIGKILL)
}

func (d *daemon) end(t *testing.T, signal syscall.Signal) {
	t.Helper()
	d.requireRunning(t)
	require.NoError(t, syscall.Kill(d.pid, signal))
	select {
	case <-d.ended:
	case <-time.After(patience):
		t.Fatalf("%s is still running after the signal %q", d.name, signal)
	}
}

// waitFor polls until done, and gives up at once if one of the daemons ends.
func waitFor(t *testing.T, what string, done func() bool, daemons ...*daemon) {
	t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(10 * time.Millisecond) {
		for _, d := range daemons {
			d.requireRunning(t)
		}
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}
