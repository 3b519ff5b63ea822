package bus

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/link/sighting"
	"github.com/fleetpki/fleetpki/internal/salt/idlist"
	"github.com/fleetpki/fleetpki/internal/salt/saltconfig"
	"github.com/fleetpki/fleetpki/internal/salt/saltwire"
	"github.com/fleetpki/fleetpki/proxy/internal/replica"
	"github.com/fleetpki/fleetpki/proxy/internal/worker"
)

const (
	// redial is short because a master that starts takes a dropfile at once. If its event is missed, another minute is lost.
	redial = 200 * time.Millisecond
	// interval is the time between checks, and how long the master has to answer one.
	interval = 5 * time.Second
)

var (
	downCheck = finding.Check{
		Code: "salt-master-down", Level: finding.Fault, Hold: finding.Blocks,
		Fix: "start salt-master; if it runs, give the frontend its sock_dir with --salt-sock-dir",
	}
	closedCheck = finding.Check{
		Code: "salt-bus", Level: finding.Unknown, Hold: finding.Blocks,
		Fix: "run the frontend as root or as the master's user, and see that --salt-sock-dir is the master's sock_dir",
	}
	hungCheck = finding.Check{Code: "salt-master-hung", Level: finding.Fault, Hold: finding.Delays, Fix: "restart salt-master"}
)

// Options say which master to observe.
type Options struct {
	worker.Env
	// Settings are those that the frontend started with, with the master's id.
	Settings *saltconfig.Master
	// Scope is reported with the master.
	Scope idlist.Scope
	// Sightings is told of each minion that shows itself.
	Sightings *sighting.Log
	// Hear is told of each event. It must not block.
	Hear func(saltwire.Event)
	// Reread returns them as they are now, with an empty id if it has to be derived.
	Reread func() (*saltconfig.Master, error)
}

// State is what is known of the master.
type State struct {
	// Alive means that its event bus is open, and answers.
	Alive bool
	// Stopped means that nothing listens at that bus, which is more than that it does not answer.
	Stopped bool
	// Started is when it opened that bus, or zero if that is not known.
	Started time.Time
	// Rotated is when it was last seen to change its session key.
	Rotated time.Time
	// Version is that of the salt-master on the PATH, or empty.
	Version string
	// Settings is its configuration as last read.
	Settings *saltconfig.Master
	// answered means that its workers replied to the last request.
	answered bool
	// inDoubt means that it may not be using the files that the frontend keeps.
	inDoubt bool
}

// Watcher observes one master. It is safe for concurrent use.
type Watcher struct {
	opts Options
	// A problem with the bus holds up only the cut-off; one with the settings, the key files too.
	busProblems, settingsProblems *worker.Board
	changed                       flow.Signal
	tried, heard, met             atomic.Bool

	checking sync.Mutex // one reading of the settings at a time, so that the last one stands

	mu    sync.Mutex
	state State
	// The master has listed who is present from firstList to lastList, without a break.
	firstList, lastList time.Time
}

// New returns a watcher that does nothing until Run.
func New(opts Options) *Watcher {
	return &Watcher{
		opts: opts, state: State{Settings: opts.Settings},
		busProblems:      opts.NewBoard(pb.ProblemKind_PROBLEM_KIND_SALT_MASTER),
		settingsProblems: opts.NewBoard(pb.ProblemKind_PROBLEM_KIND_SALT_MIRROR),
	}
}

// State returns what is known now.
func (w *Watcher) State() State {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.state
}

// Changed returns a channel that is closed when State next changes.
func (w *Watcher) Changed() <-chan struct{} { return w.changed.Next() }

func (w *Watcher) update(change func(*State)) {
	w.mu.Lock()
	old := w.state
	change(&w.state)
	changed := w.state != old
	w.mu.Unlock()
	if changed {
		w.changed.Broadcast()
		w.opts.OnChange()
	}
}

// Observe does nothing, since no decision changes what there is to watch.
func (*Watcher) Observe(replica.Update) {}

// Ready reports whether the bus has been tried, whatever came of that.
func (w *Watcher) Ready() bool { return w.tried.Load() }

// Amend describes the master. It comes after the mirror's, whose progress it may void.
func (w *Watcher) Amend(report *pb.Report) {
	state := w.State()
	report.SaltMaster = &pb.SaltMasterStatus{Id: w.opts.Settings.ID, Alive: state.Alive, Version: state.Version, Scope: w.opts.Scope}
	report.SaltMaster.Unanswered = w.opts.Settings.Requests != "" && !state.answered
	if !state.Rotated.IsZero() {
		report.SaltMaster.LastRotation = timestamppb.New(state.Rotated)
	}
	if state.inDoubt || !w.Ready() {
		report.SaltRevision, report.SaltFilesRevision = new(uint64), new(uint64)
	}
	report.Problems = append(append(report.Problems, w.busProblems.List()...), w.settingsProblems.List()...)
}

// Run observes until ctx ends.
func (w *Watcher) Run(ctx context.Context) error {
	var helpers sync.WaitGroup
	defer helpers.Wait()
	w.checkSettings()
	helpers.Go(func() {
		for flow.Sleep(ctx, interval) {
			w.checkSettings()
		}
	})
	for again := true; again; again = flow.Sleep(ctx, redial) {
		if conn, err := w.dial(ctx); err == nil {
			w.follow(ctx, conn)
		} else if ctx.Err() == nil {
			w.lost(err)
			w.update(func(s *State) { s.Stopped = isClosed(err) })
		}
	}
	return nil
}

func (w *Watcher) dial(ctx context.Context) (net.Conn, error) {
	bus := w.opts.Settings.Bus
	return (&net.Dialer{Timeout: interval}).DialContext(ctx, bus.Network, bus.Address)
}

func isClosed(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ECONNREFUSED)
}

// CheckStopped fails unless the master is seen to have stopped: its bus was open once, and now that
// and its request port are closed. A master is many processes, and its workers can outlive its bus.
func (w *Watcher) CheckStopped(ctx context.Context) error {
	settings := w.opts.Settings
	for _, at := range [][2]string{{settings.Bus.Network, settings.Bus.Address}, {"tcp", settings.Requests}} {
		if at[1] == "" {
			continue
		}
		conn, err := (&net.Dialer{Timeout: interval}).DialContext(ctx, at[0], at[1])
		if err == nil {
			_ = conn.Close()
		}
		if !isClosed(err) {
			return fmt.Errorf("its Salt master at %s has not stopped", at[1])
		}
	}
	if !w.met.Load() {
		return fmt.Errorf("its Salt master may be starting, or have another event bus than %s", settings.Bus.Address)
	}
	return nil
}

// lost records why the bus cannot be read.
func (w *Watcher) lost(cause error) {
	found := downCheck
	err := fmt.Errorf("no Salt master is running with the event bus %s", w.opts.Settings.Bus.Address)
	if errors.Is(cause, fs.ErrPermission) || errors.Is(cause, saltwire.ErrNoEvent) {
		found = closedCheck
		err = fmt.Errorf("cannot read the Salt master's event bus %s: %w", w.opts.Settings.Bus.Address, cause)
	}
	w.busProblems.SetAmong([]finding.Check{downCheck, closedCheck, hungCheck}, found, err)
	w.update(func(s *State) { s.Alive, s.answered, s.Started = false, false, time.Time{} })
	w.opts.SetReady(&w.tried)
}

// follow reads events until the connection ends.
func (w *Watcher) follow(ctx context.Context, conn net.Conn) {
	var helpers sync.WaitGroup
	defer helpers.Wait()
	following, stop := context.WithCancel(ctx)
	defer stop()
	context.AfterFunc(following, func() { _ = conn.Close() })

	w.met.Store(true)
	var started time.Time
	if info, err := os.Stat(w.opts.Settings.Bus.Address); err == nil {
		started = info.ModTime()
	}
	// Nothing counts until the settings of this run have been checked.
	w.update(func(s *State) { s.Alive, s.Stopped, s.Started, s.inDoubt = true, false, started, true })
	w.checkSettings()
	w.busProblems.Set(downCheck, nil)
	w.busProblems.Set(closedCheck, nil)
	w.opts.SetReady(&w.tried)
	helpers.Go(func() { w.checkVersion(following) })
	helpers.Go(func() { w.checkPulse(following) })
	helpers.Go(func() { w.checkWorkers(following) })

	for events := saltwire.NewBus(conn); ; {
		event, err := events.Next()
		if err != nil {
			w.breakLists()
			stop()
			helpers.Wait()
			if ctx.Err() == nil {
				w.lost(err)
			}
			return
		}
		w.heard.Store(true)
		w.sight(event)
		w.opts.Hear(event)
		if !event.Rotated.IsZero() {
			w.update(func(s *State) { s.Rotated = event.Rotated })
		}
	}
}

// checkPulse finds a master that hangs. Its socket stays open, and a quiet bus is usual.
func (w *Watcher) checkPulse(ctx context.Context) {
	for flow.Sleep(ctx, interval) {
		alive := w.heard.Swap(false) || w.answers(ctx) || w.heard.Swap(false)
		if ctx.Err() != nil {
			return
		}
		var hung error
		if !alive {
			hung = fmt.Errorf("the Salt master's event bus %s is open, but nothing answers there", w.opts.Settings.Bus.Address)
			w.breakLists()
		}
		w.busProblems.Set(hungCheck, hung)
		w.update(func(s *State) { s.Alive = alive })
	}
}

// answers connects and hangs up, to which a master that runs replies by hanging
// up too. Unlike an event of our own, that reaches no reactor and no returner.
func (w *Watcher) answers(ctx context.Context) bool {
	conn, err := w.dial(ctx)
	if err != nil {
		return false
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	half, ok := conn.(interface{ CloseWrite() error })
	if !ok || errors.Join(conn.SetDeadline(time.Now().Add(interval)), half.CloseWrite()) != nil {
		return false
	}
	_, err = conn.Read(make([]byte, 1))
	return !errors.Is(err, os.ErrDeadlineExceeded)
}
