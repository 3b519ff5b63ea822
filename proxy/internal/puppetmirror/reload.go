package puppetmirror

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"
)

const (
	reloadTopic = "the compiler's reload"
	// reloadTimeout allows for `systemctl reload`, which waits until Puppet Server is up again.
	reloadTimeout = 5 * time.Minute
	// maxOutput is how much of a failed command's last words is reported.
	maxOutput = 300
)

// reloadIfDue needs files that fit together, and that hold the CRLs of generation.
func (m *Mirror) reloadIfDue(ctx context.Context, generation uint64) {
	if m.reloading.running {
		return
	}
	found := m.measure()
	switch {
	case found.Identity == m.loaded.Identity && (found.CRLs == m.loaded.CRLs || !m.opts.ReloadOnCRL):
		m.problems.Set(reloadTopic, nil)
		if m.opts.ReloadOnCRL {
			m.confirm(generation)
		}
	case m.opts.Reload == "":
		m.problems.Set(reloadTopic, fmt.Errorf("a reload of the compiler is due, since its CA bundle, certificate or key changed; reload it and delete %s to clear this, or pass --puppet-reload", m.ledger()))
	default:
		m.start(&m.reloading, func() error { return runCommand(ctx, m.opts.Reload, m.opts.Dir, reloadTimeout) }, func(err error) {
			if err != nil {
				m.problems.Set(reloadTopic, fmt.Errorf("the --puppet-reload command failed, and will be tried again: %w; start the compiler, or correct the command", err))
				return
			}
			m.opts.Logger.Info("reloaded the compiler")
			// Even if the ledger cannot be written, this reload is not to be repeated.
			m.loaded = &found
			m.problems.Set(reloadTopic, m.record(found))
			m.confirm(generation)
		})
	}
}

// runCommand collects the output in a file, since a server that the command
// starts would hold a pipe open, and die of its closing.
func runCommand(ctx context.Context, command, scratchDir string, limit time.Duration) error {
	output, err := os.CreateTemp(scratchDir, ".reload-*.tmp")
	if err != nil {
		return err
	}
	defer os.Remove(output.Name())
	defer output.Close()

	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	cmd := shell(ctx, command)
	cmd.Stdout, cmd.Stderr = output, output
	if err = cmd.Run(); err == nil {
		return nil
	}
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		err = fmt.Errorf("it was stopped after %s", limit)
	}
	size, _ := output.Seek(0, io.SeekEnd)
	tail, _ := io.ReadAll(io.NewSectionReader(output, max(0, size-maxOutput), maxOutput))
	if words := strings.Fields(string(tail)); len(words) > 0 {
		return fmt.Errorf("%w: %s", err, strings.Join(words, " "))
	}
	return err
}
