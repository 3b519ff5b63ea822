package extension

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/integrations/salt"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/salt/idlist"
	"github.com/fleetpki/fleetpki/internal/salt/saltconfig"
	"github.com/fleetpki/fleetpki/internal/salt/saltsetup"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/proxy/internal/replica"
	"github.com/fleetpki/fleetpki/proxy/internal/salt/bus"
	"github.com/fleetpki/fleetpki/proxy/internal/worker"
)

const (
	checkEvery = 2 * time.Second
	// startUp is how long a master that runs may be without its engine.
	startUp = 20 * time.Second
	// retryFailed keeps an engine that fails from filling the master's log.
	retryFailed = 10 * time.Second

	fixEngine = "read the master's log, and restart salt-master"
)

var (
	staleCheck  = finding.Check{Code: "salt-extension-stale", Level: finding.Warning}
	brokenCheck = finding.Check{Code: "salt-extension-broken", Level: finding.Fault, Fix: fixEngine}
	downCheck   = finding.Check{Code: "salt-extension-down", Level: finding.Fault, Fix: "restart salt-master; if that does not help, read its log"}
	socketCheck = finding.Check{
		Code: "salt-extension-socket", Level: finding.Fault,
		Fix: "see that the frontend's user may write to the master's cachedir, and that its path has under 90 characters",
	}
)

// Options say which master's extension to serve.
type Options struct {
	worker.Env
	// Settings are those that the frontend started with.
	Settings *saltconfig.Master
	// Scope says which minions are this master's.
	Scope idlist.Scope
	// Owner is the master's user, or nil for this process's.
	Owner   *durable.Owner
	Master  func() bus.State
	Replica Replica
	Mirror  Mirror
	// Changed returns a channel that is closed when the mirror may have moved on.
	Changed func() <-chan struct{}
}

// Mirror keeps the master's key files.
type Mirror interface {
	// Filed returns the revision that they reflect.
	Filed() uint64
	// Settle returns once the replica has the keys that wait among them.
	Settle(ctx context.Context) error
	// Request returns once they show what the authority has made of some requests.
	Request(ctx context.Context, requests []*pb.KeyRequest) ([]*pb.KeyResult, error)
}

// Replica is the state of the keys.
type Replica interface {
	View(ctx context.Context, fn func(*state.View) error) error
}

// Extension serves the extension of one master, if that has one. It is safe for concurrent use.
type Extension struct {
	opts     Options
	problems *worker.Board
	echoes   *echoes
	backlog  *backlog
	tried    atomic.Bool
	// inUse means that the extension is installed, or its engine has been seen.
	inUse atomic.Bool
	// byPerson is the revision of the last decision on a key that a person made.
	byPerson atomic.Uint64
	// unattended paces the rotations for all other decisions.
	unattended *rate.Limiter
	hurry, due chan struct{}
	changed    flow.Signal

	mu     sync.Mutex
	status status
}

// The orders whose last failure is a finding.
const (
	rotating = iota
	announcing
)

type status struct {
	// socket is why there is none.
	socket error
	// engines are in the order of their coming. One of a master that has gone may linger.
	engines  []*engine
	failures [2]error
}

func (s status) engine() *engine {
	if len(s.engines) == 0 {
		return nil
	}
	return s.engines[len(s.engines)-1]
}

// New returns an Extension that does nothing until Run.
func New(opts Options) *Extension {
	e := &Extension{
		opts: opts, echoes: newEchoes(), backlog: openBacklog(opts.Env), problems: opts.NewBoard(pb.ProblemKind_PROBLEM_KIND_SALT_MASTER),
		unattended: rate.NewLimiter(rate.Every(opts.Settings.LoopInterval), 1), hurry: make(chan struct{}, 1), due: make(chan struct{}, 1),
	}
	e.inUse.Store(!e.installed().IsZero())
	return e
}

func (e *Extension) current() status {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.status
}

func (e *Extension) update(change func(*status)) {
	e.mu.Lock()
	change(&e.status)
	e.mu.Unlock()
	e.changed.Broadcast()
	e.opts.OnChange() // An engine that comes or goes is in the report even where that is no problem.
}

// noteFailure records how an order went. An engine that has gone is another finding.
func (e *Extension) noteFailure(ctx context.Context, kind int, what string, err error) {
	if ctx.Err() != nil || errors.Is(err, errEngineGone) {
		return
	}
	if err != nil {
		err = fmt.Errorf("the engine in the Salt master could not %s: %w", what, err)
	}
	if err != nil || e.current().failures[kind] != nil {
		e.update(func(s *status) { s.failures[kind] = err })
	}
}

// Observe notes the decisions to announce, and those for which a person waits.
func (e *Extension) Observe(update replica.Update) {
	if update.Reset {
		e.byPerson.Store(update.Revision)
		e.backlog.restart(update.Revision)
	}
	var decisions []decision
	revision := update.Revision - uint64(len(update.Changes))
	for _, change := range update.Changes {
		revision++
		decided := e.decisionsIn(change, revision)
		if len(decided) > 0 && replica.ByPerson(change) {
			e.byPerson.Store(revision)
		}
		decisions = append(decisions, decided...)
	}
	if len(decisions) > 0 && e.inUse.Load() {
		e.backlog.add(decisions)
		flow.Wake(e.due)
	}
}

// Ready reports whether the socket has been tried, whatever came of that.
func (e *Extension) Ready() bool { return e.tried.Load() }

// Amend says what is wrong with an extension that is installed.
func (e *Extension) Amend(report *pb.Report) {
	report.Problems = append(report.Problems, e.problems.List()...)
	if g := e.current().engine(); report.SaltMaster != nil && (g == nil || g.greeting.Digest != salt.Digest()) {
		report.SaltMaster.WithoutEngine = !e.installed().IsZero()
	}
}

// Run serves until ctx ends.
func (e *Extension) Run(ctx context.Context) error {
	var helpers sync.WaitGroup
	defer helpers.Wait()
	helpers.Go(func() { e.keepListening(ctx) })
	helpers.Go(func() { e.rotateWhenHurried(ctx) })
	helpers.Go(func() { e.announceDecisions(ctx) })
	for missingSince := time.Now(); ctx.Err() == nil; {
		changed := e.changed.Next()
		if e.current().engine() != nil || !e.opts.Master().Alive {
			missingSince = time.Now()
		}
		e.check(time.Since(missingSince))
		select {
		case <-changed:
		case <-time.After(checkEvery):
		case <-ctx.Done():
		}
	}
	return nil
}

// check takes how long the master has been running without an engine.
func (e *Extension) check(missing time.Duration) {
	var stale, broken, down, socket error
	now, master := e.current(), e.opts.Master()
	g := now.engine()
	if g != nil {
		if g.greeting.Digest != salt.Digest() {
			stale = errkind.WithFix(e.fixSetup(), "the Salt master runs another version of the extension than this frontend has")
		}
		if broken = cmp.Or(now.failures[:]...); g.greeting.Error != "" {
			broken = errkind.WithFix("remove any other module of that name; otherwise "+e.fixSetup(), "a part of the Salt extension is not in use: %s", g.greeting.Error)
		}
	}
	if installed := e.installed(); !installed.IsZero() {
		e.inUse.Store(true)
		stale = cmp.Or(e.compareFiles(), stale)
		switch socket = now.socket; {
		case g != nil || socket != nil || !master.Alive:
		case missing > startUp, !master.Started.IsZero() && installed.After(master.Started) && missing > checkEvery:
			down = errors.New("the extension is installed, but its engine is not running in the Salt master, so a cut-off takes up to a loop_interval and no salt/key is fired")
		}
	}
	e.problems.Set(staleCheck, stale)
	e.problems.Set(brokenCheck, broken)
	e.problems.Set(downCheck, down)
	e.problems.Set(socketCheck, socket)
}

// installed is when the extension's file in master.d was written, or zero if there is none.
func (e *Extension) installed() time.Time {
	if file := e.opts.Settings.File; file != "" {
		if info := saltsetup.Installed(file); info != nil {
			return info.ModTime()
		}
	}
	return time.Time{}
}

func (e *Extension) compareFiles() error {
	files, err := saltsetup.Files(e.opts.Settings.File)
	if err != nil {
		cause, fix := errkind.CauseAndFix(err)
		return errkind.WithFix(cmp.Or(fix, e.fixSetup()), "the Salt extension does not fit the master's config: %s", cause)
	}
	for _, file := range files {
		if !bytes.Equal(file.Old, file.Data) {
			return errkind.WithFix(e.fixSetup(), "the Salt extension is out of date or damaged: %s is not as this frontend would write it", file.Path)
		}
	}
	return nil
}

func (e *Extension) fixSetup() string {
	return fmt.Sprintf("run `%s` on the master, and restart salt-master",
		display.Shell("fleetpki", "setup", "salt", "--salt-config", cmp.Or(e.opts.Settings.File, "/etc/salt/master")))
}
