package puppetmirror

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/fleetpki/fleetpki/internal/subprocess"
)

const (
	// reloadTimeout allows for `systemctl reload`, which waits until Puppet Server is up again.
	reloadTimeout = 5 * time.Minute
)

// reloadIfDue needs files that fit together, and that hold the CRLs of generation.
func (m *Mirror) reloadIfDue(ctx context.Context, generation uint64) {
	if m.reloading.running {
		return
	}
	found := m.measure()
	switch {
	case found.Identity == m.loaded.Identity && (found.CRLs == m.loaded.CRLs || !m.opts.ReloadOnCRL):
		m.problems.Set(reloadCheck, nil)
		if m.opts.ReloadOnCRL {
			m.confirm(generation)
		}
	case m.opts.Reload == "":
		m.problems.Set(reloadCheck, fmt.Errorf("a reload of the compiler is due, since its CA bundle, certificate or key changed; reload it and delete %s to clear this, or pass --puppet-reload", m.ledger()))
	default:
		m.start(&m.reloading, func() error { return runCommand(ctx, m.opts.Reload, reloadTimeout) }, func(err error) {
			if err != nil {
				m.problems.Set(reloadCheck, fmt.Errorf("the --puppet-reload command failed, and will be tried again: %w; start the compiler, or correct the command", err))
				return
			}
			m.opts.Logger.Info("reloaded the compiler")
			// Even if the ledger cannot be written, this reload is not to be repeated.
			m.loaded = &found
			m.problems.Set(reloadCheck, m.record(found))
			m.confirm(generation)
		})
	}
}

// runCommand puts a failed command's first words in its error, on one line.
func runCommand(ctx context.Context, command string, limit time.Duration) error {
	output, err := subprocess.Run(ctx, limit, nil, "sh", "-c", command)
	if err != nil && output != "" {
		return fmt.Errorf("%w: %.300s", err, strings.Join(strings.Fields(output), " "))
	}
	return err
}
