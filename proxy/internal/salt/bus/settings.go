package bus

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/base/subprocess"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/salt/saltconfig"
	"github.com/fleetpki/fleetpki/internal/salt/saltwire"
)

// The releases of Salt whose files and events a frontend is tested with.
const oldestRelease, newestRelease = 3006, 3008

var (
	unreadCheck  = finding.Check{Code: "salt-config-unread", Level: finding.Unknown, Hold: finding.Blocks, Fix: "correct the Salt master's config"}
	unfoundCheck = finding.Check{
		Code: "salt-config-unknown", Level: finding.Unknown,
		Fix: "start the frontend with --salt-config in place of --salt-pki-dir and --salt-cache-dir",
	}
	movedCheck = finding.Check{
		Code: "salt-config-changed", Level: finding.Fault, Hold: finding.Blocks,
		Fix: "restart the frontend",
	}
	openCheck     = finding.Check{Code: "salt-keys-ignored", Level: finding.Fault, Hold: finding.Blocks, Fix: "remove that setting and restart salt-master"}
	admitsCheck   = finding.Check{Code: "salt-admits-alone", Level: finding.Fault, Fix: "remove that setting and restart salt-master"}
	doubtfulCheck = finding.Check{Code: "salt-setting", Level: finding.Warning, Fix: "remove that setting and restart salt-master"}
	idCheck       = finding.Check{
		Code: "salt-master-id", Level: finding.Fault, Hold: finding.Delays,
		Fix: "pass what `salt-run config.get id` prints to --salt-master-id, and restart the frontend",
	}
	versionCheck = finding.Check{Code: "salt-version", Level: finding.Warning, Fix: "run a release of Salt from 3006 to 3008, or upgrade fleetpki"}
)

var versionLine = regexp.MustCompile(`(?m)^salt-master ((\d{4})\S*)`)

// checkSettings compares the master's configuration with the one that the frontend works by.
func (w *Watcher) checkSettings() {
	w.checking.Lock()
	defer w.checking.Unlock()
	now, err := w.opts.Reread()
	w.settingsProblems.Set(unreadCheck, err)
	if err != nil {
		w.update(func(s *State) { s.inDoubt = true })
		return
	}
	var unfound error
	if now.File == "" {
		unfound = errors.New("the Salt master's config was not found, so nobody knows whether it has auto_accept, open_mode or key_cache, or sends its signature")
	}
	w.settingsProblems.Set(unfoundCheck, unfound)
	moved := differences(w.opts.Settings, now)
	w.settingsProblems.Set(movedCheck, moved)
	stale := w.checkRunning(now)
	w.settingsProblems.Set(staleCheck, stale)
	refused := admitsCheck
	if now.IgnoresKeys {
		refused = openCheck
	}
	w.settingsProblems.SetAmong([]finding.Check{admitsCheck, openCheck}, refused, now.Refusals)
	w.settingsProblems.Set(doubtfulCheck, errors.Join(now.Warnings...))
	w.update(func(s *State) {
		s.inDoubt = moved != nil || stale != nil || now.IgnoresKeys
		if old := s.Settings; old.File != now.File || old.Signs != now.Signs || old.SendsSignature != now.SendsSignature || !old.SigningSince.Equal(now.SigningSince) {
			s.Settings = now
		}
	})
	w.busProblems.Set(idCheck, w.compareID())
}

func differences(then, now *saltconfig.Master) error {
	var changes []string
	for _, setting := range [][3]string{
		{"pki_dir", then.PKIDir, now.PKIDir}, {"cachedir", then.CacheDir, now.CacheDir},
		{"event bus", then.Bus.Address, now.Bus.Address}, {"id", then.ID, now.ID},
	} {
		if name, was, is := setting[0], setting[1], setting[2]; is != was && is != "" {
			changes = append(changes, fmt.Sprintf("its %s is now %q, not %q", name, is, was))
		}
	}
	if len(changes) == 0 {
		return nil
	}
	return fmt.Errorf("the Salt master's config has changed since the frontend started: %s", strings.Join(changes, ", and "))
}

// compareID finds a wrong id before a dropfile is stuck on it. From 3008, a master
// names its key after its id, and makes master.pub a link to that.
func (w *Watcher) compareID() error {
	settings := w.opts.Settings
	if settings.StatedID != "" && settings.StatedID != settings.ID {
		return errkind.WithFix("leave out --salt-master-id, and restart the frontend",
			"the Salt master's config gives it the id %q, and from Salt 3007 it ignores dropfiles for %q", settings.StatedID, settings.ID)
	}
	target, _ := os.Readlink(settings.Pair + ".pub") // A plain file tells nothing.
	own := strings.TrimSuffix(filepath.Base(target), ".pub")
	if release(w.State().Version) < 3008 || filepath.Dir(target) != settings.PKIDir || own == strings.TrimSuffix(settings.ID, "_master") {
		return nil
	}
	return fmt.Errorf("the Salt master names its key after the id %q, so it ignores dropfiles for %q", own, settings.ID)
}

// checkVersion asks the installed program, since a running master does not tell.
func (w *Watcher) checkVersion(ctx context.Context) {
	output, _ := subprocess.Run(ctx, time.Minute, nil, "salt-master", "--version") // Without it, the version stays unknown.
	if ctx.Err() != nil {
		return
	}
	var version string
	var untested error
	if match := versionLine.FindStringSubmatch(output); match != nil {
		if version = match[1]; release(version) < oldestRelease || release(version) > newestRelease {
			untested = fmt.Errorf("fleetpki has not been tested with Salt %s", version)
		}
	}
	w.update(func(s *State) { s.Version = version })
	w.busProblems.Set(versionCheck, untested)
	w.checkSettings()
}

// release is the number that a version begins with, or zero.
func release(version string) int {
	number, _ := strconv.Atoi(version[:min(len(version), 4)])
	return number
}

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
	for w.opts.Settings.Requests != "" && flow.Sleep(ctx, interval) {
		var silent error
		err := saltwire.Ping(ctx, w.opts.Settings.Requests, workerPatience)
		w.update(func(s *State) { s.answered = err == nil })
		// A port that is closed is that of a master which is starting, or ending.
		if errors.Is(err, context.DeadlineExceeded) {
			silent = fmt.Errorf("the Salt master has answered no request at %s within %s", w.opts.Settings.Requests, workerPatience)
		}
		w.busProblems.Set(workersCheck, silent)
	}
}
