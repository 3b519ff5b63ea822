package saltwatch

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"time"

	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/salt/saltconfig"
	"github.com/fleetpki/fleetpki/internal/salt/saltwire"
	"github.com/fleetpki/fleetpki/proxy/internal/retry"
)

const (
	// startUp is how long after opening its bus a master may still be writing beside its config.
	startUp = 5 * time.Second
	// workerPatience is long, since a busy master keeps requests waiting.
	workerPatience = 30 * time.Second
)

var (
	staleCheck   = finding.Check{Code: "salt-config-newer", Level: finding.Unknown, Hold: finding.Blocks, Fix: "restart salt-master"}
	workersCheck = finding.Check{Code: "salt-master-busy", Level: finding.Fault, Fix: "read its log, and restart salt-master; if it is overloaded, raise worker_threads"}
)

// run is one run of a master, with the settings that decide whether removing a key file shuts a minion out.
type run struct {
	Started     int64  `json:"started"`
	PKIDir      string `json:"pki_dir"`
	IgnoresKeys bool   `json:"ignores_keys"`
}

// checkRunning fails unless the master that runs is known to have started with these settings.
// A master reads its config once, so a file that was changed since says nothing about it. What
// the file said before is kept on disk, so that an edit of anything else needs no restart.
func (w *Watcher) checkRunning(settings *saltconfig.Master) error {
	state := w.State()
	if state.Started.IsZero() || settings.File == "" {
		return nil
	}
	path := filepath.Join(w.opts.Dir, "salt-master.json")
	var known run
	text, _ := textfile.ReadRegular(path) // Without it, nothing is known.
	_ = json.Unmarshal(text, &known)
	switch now := (run{state.Started.UnixNano(), settings.PKIDir, settings.IgnoresKeys}); {
	case now == known:
		return nil
	case now.Started == known.Started:
		return errors.New("the Salt master started with another pki_dir, open_mode or key store than its config has now")
	case settings.Modified.After(state.Started.Add(startUp)):
		return errors.New("the Salt master's config was changed after the master started, so nobody knows which key files it goes by")
	default:
		text, _ = json.Marshal(now)
		_ = durable.WriteFile(path, text, 0o600) // At worst, a later edit needs a restart.
		return nil
	}
}

// checkWorkers finds a master whose bus is well, but which answers no minion and no `salt` command.
func (w *Watcher) checkWorkers(ctx context.Context) {
	defer w.busProblems.Set(workersCheck, nil)
	for w.opts.Settings.Requests != "" && retry.Sleep(ctx, w.interval) {
		var silent error
		// A port that is closed is that of a master which is starting, or ending.
		if err := saltwire.Ping(ctx, w.opts.Settings.Requests, workerPatience); errors.Is(err, context.DeadlineExceeded) {
			silent = fmt.Errorf("the Salt master has answered no request at %s within %s", w.opts.Settings.Requests, workerPatience)
		}
		w.busProblems.Set(workersCheck, silent)
	}
}
