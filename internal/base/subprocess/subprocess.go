package subprocess

import (
	"bytes"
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
	limited, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	var output head
	cmd := exec.CommandContext(limited, program, args...) //nolint:gosec // Running the operator's program is the job.
	cmd.Stdin, cmd.Stdout, cmd.Stderr = bytes.NewReader(stdin), &output, &output
	cmd.Env = slices.DeleteFunc(os.Environ(), func(variable string) bool { return strings.HasPrefix(variable, "FLEETPKI_") })
	// A child left in the background may keep the output open for ever.
	cmd.WaitDelay = time.Second
	killChildrenToo(cmd)

	err := cmd.Run()
	switch {
	case errors.Is(err, exec.ErrWaitDelay):
		err = nil
	case err != nil && ctx.Err() != nil:
		err = ctx.Err()
	case err != nil && limited.Err() != nil:
		err = fmt.Errorf("%w (%s)", ErrTimeout, limit)
	}
	return strings.TrimSpace(string(output)), err
}

// head keeps the start of what is written to it.
type head []byte

func (h *head) Write(p []byte) (int, error) {
	*h = append(*h, p[:min(len(p), maxOutput-len(*h))]...)
	return len(p), nil
}
