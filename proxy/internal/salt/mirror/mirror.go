package mirror

import (
	"cmp"
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/fleetpki/fleetpki/proxy/internal/files"

	"github.com/fsnotify/fsnotify"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/salt/idlist"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
	"github.com/fleetpki/fleetpki/proxy/internal/replica"
	"github.com/fleetpki/fleetpki/proxy/internal/worker"
)

const (
	// batchSize bounds the ids in memory, in a transaction and in an offer.
	batchSize = 500
	// A sweep is followed by a rest of this much for each key, which is over a thousand
	// times what the key took. An idle frontend so costs the same beside any number of keys.
	restPerKey = 150 * time.Millisecond
)

// Replica is the state to mirror.
type Replica interface {
	// AwaitFresh waits until the state is fit to act on, and reports false if ctx ended first.
	AwaitFresh(ctx context.Context) bool
	View(ctx context.Context, fn func(*state.View) error) error
	Revision() uint64
}

// Options say what to mirror, and where.
type Options struct {
	worker.Env
	Master  *Master
	Replica Replica
	// Rotated returns when the master was last seen to change its session key.
	Rotated func() time.Time
	// Scope says which minions are this master's. It is given no other key, and offers none.
	Scope idlist.Scope
	// Blocked, if set, says whose accepted key is to be mirrored as a rejected one.
	Blocked func(id string) bool
	// Hurry, if set, is called for as long as a dropfile waits, with the revision that is in force. It must not block.
	Hurry func(enforced uint64)
}

// timing is how patient a mirror is.
type timing struct {
	// rescan and maxRest bound the time between looks for what no event told of.
	rescan, maxRest time.Duration
	// writing is how long a file may be Salt's unfinished work.
	writing time.Duration
	// stuck is how long a rotation may take: well over one of the master's rounds.
	stuck time.Duration
	// event is how long after a dropfile has gone the master may tell of its rotation.
	event time.Duration
	// calm is how long no key file must have vanished, before those that did are taken for all.
	calm time.Duration
	// fade is how long drift is reported.
	fade time.Duration
}

// Mirror keeps one master in step. Decisions are applied on one goroutine and
// offers made on another, so that no revocation waits for the network.
type Mirror struct {
	opts   Options
	timing timing

	// The ids to look at among the decided keys, and among the offered ones.
	decided, offered *queue
	// overdue is apart from the other problems, since it does not concern the files.
	problems, overdue *worker.Board
	ready             atomic.Bool
	filed, enforced   atomic.Uint64
	// resets counts the replica's replacements. Until the main loop has seen the last,
	// filed and enforced may be revisions of another log, and are not reported.
	resets, resetsSeen atomic.Uint64

	clerk *clerk
	// reflected follows applied. offersDue numbers the calls of Settle, and offersDone is the last that a round of offers has followed.
	reflected, offersDone progress
	offersDue             atomic.Uint64

	// rechecksDue numbers the calls of Recheck, and rechecksDone is the last one that is in force.
	rechecksDue, rechecksDone atomic.Uint64
	lastRound                 atomic.Pointer[outcome]

	// The rest is set up by Run.
	ledger *ledger
	cutoff *cutoff
	// applied is the last revision that the key files reflect in full.
	applied uint64
	// sweepAt is when every key is next looked at.
	sweepAt time.Time
}

// New returns a mirror that does nothing until Run.
func New(opts Options) *Mirror {
	m := &Mirror{
		opts:     opts,
		timing:   timing{rescan: 10 * time.Second, maxRest: 24 * time.Hour, writing: 2 * time.Second, stuck: opts.Master.loopInterval + 30*time.Second, event: 3 * time.Second, calm: time.Second, fade: time.Hour},
		decided:  newQueue(),
		offered:  newQueue(),
		problems: opts.NewBoard(pb.ProblemKind_PROBLEM_KIND_SALT_MIRROR),
		overdue:  opts.NewBoard(pb.ProblemKind_PROBLEM_KIND_SALT_MASTER),
	}
	m.clerk = newClerk(m)
	m.rechecksDue.Store(1) // The first round looks at every id.
	return m
}

// Observe notes which minions an update touched.
func (m *Mirror) Observe(update replica.Update) {
	if update.Reset {
		m.decided.restart()
		m.resets.Add(1)
	}
	// Queued together, the ids of one decision share one rotation.
	var ids []string
	for _, change := range update.Changes {
		for _, record := range change.GetRecords() {
			if minion := record.GetMinion(); minion != nil {
				ids = append(ids, minion.GetId())
			}
		}
	}
	if len(ids) > 0 {
		m.decided.keep(ids...)
		m.offered.add(ids...)
	}
	m.decided.reach(update.Revision)
}

// Recheck is for ids of which Blocked may now say otherwise.
func (m *Mirror) Recheck(ids []string) {
	m.decided.keep(ids...)
	m.rechecksDue.Add(1)
	m.decided.signal()
}

// Refiled reports whether the key files of an id have followed every Recheck.
func (m *Mirror) Refiled(id string) bool {
	round := m.lastRound.Load()
	return round != nil && round.rechecks == m.rechecksDue.Load() && !slices.Contains(round.undone, id)
}

// Rechecked reports whether all key files have followed every Recheck, and the master has cut off those that left.
func (m *Mirror) Rechecked() bool { return m.rechecksDone.Load() == m.rechecksDue.Load() }

// Ready reports whether every key has been looked at once.
func (m *Mirror) Ready() bool { return m.ready.Load() }

// Amend says how far the master has enforced the log, and what is wrong with it.
func (m *Mirror) Amend(report *pb.Report) {
	report.SaltRevision, report.SaltFilesRevision = new(uint64), new(uint64)
	if m.resets.Load() == m.resetsSeen.Load() {
		report.SaltRevision, report.SaltFilesRevision = new(m.enforced.Load()), new(m.filed.Load())
	}
	report.Problems = slices.Concat(report.Problems, m.problems.List(), m.overdue.List())
}

// Run mirrors until ctx ends. It fails only at its start.
func (m *Mirror) Run(ctx context.Context) error {
	watcher := files.Watch(m.opts.Logger, m.route)
	defer watcher.Close()
	return m.run(ctx, watcher)
}

func (m *Mirror) run(ctx context.Context, watcher *files.Watcher) (err error) {
	if !m.opts.Replica.AwaitFresh(ctx) {
		return nil
	}
	if m.ledger, err = openLedger(ctx, m.opts.Dir, m.opts.Logger); err != nil {
		return err
	}
	defer m.ledger.close()
	if err := m.takeOver(ctx); err != nil {
		return err
	}
	if m.cutoff, err = newCutoff(ctx, m); err != nil {
		return err
	}

	var helpers sync.WaitGroup
	defer helpers.Wait()
	defer m.clerk.calls.Wait()
	m.decided.addAll()
	m.decided.reach(m.opts.Replica.Revision())
	if err := m.watch(watcher); err != nil {
		m.opts.Logger.Warn("cannot watch Salt's key directories, so changes there are noticed late; on Linux, raise the fs.inotify limits", "cause", err)
	}
	helpers.Go(func() {
		for flow.Sleep(ctx, m.timing.rescan) {
			_ = m.watch(watcher) // Rescans cover a directory that is still missing.
		}
	})
	helpers.Go(func() { newOfferer(m).run(ctx) })
	files.Loop(ctx, m.decided.wake, m.timing.rescan, m.applyDecisions)
	return nil
}

// applyDecisions is one round: it brings the key files of the queued ids in step, and then sees to the cut-off.
func (m *Mirror) applyDecisions(ctx context.Context) (rest time.Duration, failed bool) {
	if resets := m.resets.Load(); resets != m.resetsSeen.Load() {
		m.applied = 0
		m.cutoff.forget()
		m.filed.Store(0)
		m.enforced.Store(0)
		m.resetsSeen.Store(resets)
	}
	result := outcome{rechecks: m.rechecksDue.Load()}
	work := m.decided.take()
	m.withdrawPermits()
	m.reconcile(ctx, work.ids, &result)
	if work.all || !time.Now().Before(m.sweepAt) {
		keys := m.sweep(ctx, &result)
		m.sweepAt = time.Now().Add(min(max(time.Duration(keys)*restPerKey, m.timing.rescan), m.timing.maxRest))
	}
	if ctx.Err() != nil {
		return 0, false
	}

	m.lastRound.Store(new(result))
	inStep := result.failure == nil
	if inStep {
		m.applied = work.revision
		m.problems.Set(keyFilesCheck, nil)
	} else {
		m.problems.Set(keyFilesCheck, fmt.Errorf("the Salt master's keys are not in step: %w", result.failure))
	}
	result.fail(m.enforce(ctx))
	m.reflected.set(m.applied)
	if inStep && !m.cutoff.waiting() {
		m.rechecksDone.Store(result.rechecks)
	}
	gathering := m.clerk.dispatch(ctx)
	m.opts.SetReady(&m.ready)
	switch rest = time.Until(m.sweepAt); {
	case result.failure != nil:
		return rest, true
	case gathering:
		return min(rest, gather), false
	case m.cutoff.waiting():
		return min(rest, m.cutoff.nextLook()), false
	case result.unfinished:
		return min(rest, m.timing.writing/2), false
	default:
		return rest, false
	}
}

// enforce cuts off the minions whose keys have left, and reports how far that has come.
func (m *Mirror) enforce(ctx context.Context) error {
	cacheErr, err := m.cutoff.clearCaches(ctx), m.cutoff.advance(ctx, m.applied)
	if m.opts.Master.cacheDir == "" {
		m.problems.Set(cutoffCheck, errNoCacheDir)
	} else if ctx.Err() == nil {
		m.problems.Set(cutoffCheck, err)
		m.problems.Set(cacheCheck, cacheErr)
		m.overdue.Set(stuckCheck, m.cutoff.stuck())
	}
	filed, enforced := m.filed.Swap(m.cutoff.filed), m.enforced.Swap(m.cutoff.enforced)
	if filed != m.cutoff.filed || enforced != m.cutoff.enforced {
		m.opts.OnChange()
	}
	return cmp.Or(err, cacheErr)
}

var (
	// decidedStates have the directories that we write, and offeredStates those that Salt does.
	decidedStates = []keystore.State{keystore.Accepted, keystore.Rejected}
	offeredStates = []keystore.State{keystore.Pending, keystore.Denied}
)

// watch adds the master's directories, of which any may be new or replaced.
func (m *Mirror) watch(w *files.Watcher) error {
	keys := m.opts.Master.keys
	_, err := w.Add(keys.Dir(keystore.Accepted), keys.Dir(keystore.Rejected), keys.Dir(keystore.Pending), keys.Dir(keystore.Denied))
	// The master makes this one at its first start.
	if added, _ := w.Add(m.opts.Master.permitDir()); added {
		m.decided.signal()
	}
	return err
}

func (m *Mirror) route(event fsnotify.Event) {
	keys, id := m.opts.Master.keys, filepath.Base(event.Name)
	gone := event.Has(fsnotify.Remove) || event.Has(fsnotify.Rename)
	switch filepath.Dir(event.Name) {
	case keys.Dir(keystore.Accepted):
		if gone {
			m.clerk.noteVanished(id)
		}
		// Salt 3008 changes a file's mode just before it removes the file. To mend that at once would bring the file back.
		if event.Op == fsnotify.Chmod {
			time.AfterFunc(m.timing.writing, func() { m.decided.add(id) })
			return
		}
		m.decided.add(id)
	case keys.Dir(keystore.Rejected):
		m.decided.add(id)
	case keys.Dir(keystore.Pending), keys.Dir(keystore.Denied):
		if event.Has(fsnotify.Create) || event.Has(fsnotify.Write) {
			m.offered.add(id)
		}
	case m.opts.Master.permitDir():
		m.decided.signal()
	default: // A whole directory was moved or removed, or events were lost.
		if gone || event.Name == "" {
			m.clerk.noteVanished("")
		}
		m.decided.addAll()
		if event.Name == "" {
			m.offered.addAll()
		}
	}
}

const fixFiles = "see that the disk has room, and that the frontend's user may write to the pki_dir and the folders in it, and remove any file that is in the way"

// What can be wrong with a master.
var (
	keyFilesCheck = finding.Check{Code: "salt-key-files", Level: finding.Fault, Hold: finding.Blocks, Fix: fixFiles}
	offersCheck   = finding.Check{Code: "salt-offers", Level: finding.Fault, Fix: fixFiles}
	permitsCheck  = finding.Check{Code: "salt-permits", Level: finding.Fault, Fix: "empty that directory"}
	driftCheck    = finding.Check{
		Code: "salt-drift", Level: finding.Fault,
		Fix: "decide with fleetpki; to leave that to the master, see its rules in the policy; this is listed for an hour, or until the frontend restarts",
	}
	cutoffCheck = finding.Check{Code: "salt-cutoff", Level: finding.Fault, Hold: finding.Blocks, Fix: "see that --salt-cache-dir is the master's cachedir, and that the frontend's user may write there"}
	cacheCheck  = finding.Check{Code: "salt-cache", Level: finding.Fault, Fix: "remove what is in the way by hand, and see that the frontend's user may write to the master's cachedir"}
	stuckCheck  = finding.Check{
		Code: "salt-dropfile-stuck", Level: finding.Fault, Hold: finding.Delays,
		Fix: "see that salt-master runs with that cachedir, and that key_cache is off; " +
			"if `salt-run config.get id` prints another id, pass that to --salt-master-id and restart the frontend",
	}
	unusableCheck = finding.Check{
		Code: "salt-key-unusable", Level: finding.Fault,
		Fix: "on that minion, remove minion.pem and minion.pub, set keysize to 2048 or more, restart it, and accept its new key",
	}
)

var errNoCacheDir = errkind.WithFix("pass --salt-cache-dir", "a revoked minion that is connected to the Salt master is not cut off")
