package subprocess

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"
)

const maxOutput = 4 << 10

// ErrTimeout means that a program was killed for taking too long.
var ErrTimeout = errors.New("it did not finish in time")

// Run runs a program and returns the start of all that it printed. After limit
// it kills the program and its children. Our own variables, which may hold
// secrets, are not passed on. A failure status gives an *exec.ExitError.
func Run(ctx context.Context, limit time.Duration, stdin []byte, program string, args ...string) (string, error) {
	return runQuietly(ctx, limit, stdin, func(limited context.Context) *exec.Cmd {
		return exec.CommandContext(limited, program, args...) //nolint:gosec // Running the operator's program is the job.
	})
}

// RunLine is Run for a command line of the platform's shell.
func RunLine(ctx context.Context, limit time.Duration, line string) (string, error) {
	return runQuietly(ctx, limit, nil, func(limited context.Context) *exec.Cmd { return shell(limited, line) })
}

func runQuietly(ctx context.Context, limit time.Duration, stdin []byte, command func(context.Context) *exec.Cmd) (string, error) {
	output := &head{limit: maxOutput}
	err := run(ctx, limit, nil, func(limited context.Context) *exec.Cmd {
		cmd := command(limited)
		cmd.Stdin, cmd.Stdout, cmd.Stderr = bytes.NewReader(stdin), output, output
		killChildrenToo(cmd)
		return cmd
	})
	return strings.TrimSpace(string(output.text)), err
}

// Shell is a command line for the platform's shell, whose output is its result.
type Shell struct {
	Line string
	// Env is added to the environment.
	Env       []string
	Limit     time.Duration
	MaxOutput int
	// Interactive gives it our standard input and error. It then stays in our process group, as it must to read a terminal.
	Interactive bool
}

// ErrTooMuch means that a command was stopped for printing more than it may.
var ErrTooMuch = errors.New("it printed too much")

// Run is like the function Run, but returns the standard output apart from the start of the standard error.
func (s Shell) Run(ctx context.Context) (output []byte, complaints string, err error) {
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	stdout, stderr := &head{limit: s.MaxOutput, overflow: func() { stop(ErrTooMuch) }}, &head{limit: maxOutput}
	err = run(ctx, s.Limit, s.Env, func(limited context.Context) *exec.Cmd {
		cmd := shell(limited, s.Line)
		if cmd.Stdout, cmd.Stderr = stdout, stderr; s.Interactive {
			cmd.Stdin, cmd.Stderr = os.Stdin, os.Stderr
		} else {
			killChildrenToo(cmd)
		}
		return cmd
	})
	return stdout.text, strings.TrimSpace(string(stderr.text)), cmp.Or(context.Cause(ctx), err)
}

func run(ctx context.Context, limit time.Duration, env []string, prepare func(context.Context) *exec.Cmd) error {
	limited, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	cmd := prepare(limited)
	cmd.Env = append(slices.DeleteFunc(os.Environ(), func(variable string) bool { return strings.HasPrefix(variable, "FLEETPKI_") }), env...)
	// A child left in the background may keep the output open for ever.
	cmd.WaitDelay = time.Second
	switch err := cmd.Run(); {
	case err == nil, errors.Is(err, exec.ErrWaitDelay):
		return nil
	case ctx.Err() != nil:
		return ctx.Err()
	case limited.Err() != nil:
		return fmt.Errorf("%w (%s)", ErrTimeout, limit)
	default:
		return err
	}
}

// head keeps the start of what is written to it.
type head struct {
	text  []byte
	limit int
	// overflow, if set, is called when more comes.
	overflow func()
}

func (h *head) Write(p []byte) (int, error) {
	room := h.limit - len(h.text)
	if h.text = append(h.text, p[:min(len(p), room)]...); len(p) > room && h.overflow != nil {
		h.overflow()
	}
	return len(p), nil
}
