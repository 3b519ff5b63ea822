// Package saltmirror keeps a stock salt-master in step with the authority. It
// offers the keys that minions leave in the pki_dir, writes the decided ones
// there, and has the master cut off a minion whose key was withdrawn.
package saltmirror

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/proxy/internal/problem"
	"github.com/fleetpki/fleetpki/proxy/internal/replica"
	"github.com/fleetpki/fleetpki/proxy/internal/retry"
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
	// Settle waits until the state is fit to act on, and reports false if ctx ended first.
	Settle(ctx context.Context) bool
	View(ctx context.Context, fn func(*state.View) error) error
	Revision() uint64
}

// Options say what to mirror, and where.
type Options struct {
	Master *Master
	// Dir is the frontend's directory, and Frontend its name.
	Dir, Frontend string
	Replica       Replica
	Upstream      pb.FrontendServiceClient
	// Rotated returns when the master was last seen to change its session key.
	Rotated func() time.Time
	Logger  *slog.Logger
	// OnChange is called when Ready or Amend may give another answer.
	OnChange func()
}

// timing is how patient a mirror is.
type timing struct {
	// rescan and maxRest bound the time between looks for what no event told of.
	rescan, maxRest time.Duration
	// settle is how long a file may be Salt's unfinished work.
	settle time.Duration
	// stuck is how long a rotation may take: well over one of the master's rounds.
	stuck time.Duration
	// event is how long after a dropfile has gone the master may tell of its rotation.
	event time.Duration
	// fade is how long drift is reported.
	fade time.Duration
}

// Mirror keeps one master in step. Decisions are applied on one goroutine and
// offers made on another, so that no revocation waits for the network.
type Mirror struct {
	opts   Options
	timing timing
	// events is false to rely on rescans alone.
	events bool
	// syncKeys puts the changes to key files on disk.
	syncKeys func() error

	// The ids to look at among the decided keys, and among the offered ones.
	decided, offered *queue
	// overdue is apart from the other problems, since it does not concern the files.
	problems, overdue *problem.Board
	ready             atomic.Bool
	filed, enforced   atomic.Uint64
	// While these differ, those two may count in a history that has been left.
	resets, resetsSeen atomic.Uint64

	// The rest is set up by Run.
	ledger *ledger
	cutoff *cutoff
	// applied is the last revision that the key files reflect in full.
	applied uint64
}

// New returns a mirror that does nothing until Run.
func New(opts Options) *Mirror {
	return &Mirror{
		opts:     opts,
		timing:   timing{rescan: 10 * time.Second, maxRest: 24 * time.Hour, settle: 2 * time.Second, stuck: opts.Master.loopInterval + 30*time.Second, event: 3 * time.Second, fade: time.Hour},
		events:   true,
		syncKeys: opts.Master.keys.Sync,
		decided:  newQueue(),
		offered:  newQueue(),
		problems: problem.NewBoard(pb.ProblemKind_PROBLEM_KIND_SALT_MIRROR, opts.Logger, opts.OnChange),
		overdue:  problem.NewBoard(pb.ProblemKind_PROBLEM_KIND_SALT_MASTER, opts.Logger, opts.OnChange),
	}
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
func (m *Mirror) Run(ctx context.Context) (err error) {
	if !m.opts.Replica.Settle(ctx) {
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
	m.decided.addAll()
	m.decided.reach(m.opts.Replica.Revision())
	if w := m.newWatcher(); w != nil {
		helpers.Go(func() { m.forwardEvents(ctx, w) })
	}
	helpers.Go(func() { newOfferer(m).run(ctx) })
	m.applyDecisions(ctx)
	return nil
}

func (m *Mirror) applyDecisions(ctx context.Context) {
	backoff := retry.Backoff{Max: m.timing.rescan}
	var sweep <-chan time.Time
	for {
		if resets := m.resets.Load(); resets != m.resetsSeen.Load() {
			m.applied = 0
			m.cutoff.forget()
			m.filed.Store(0)
			m.enforced.Store(0)
			m.resetsSeen.Store(resets)
		}
		work := m.decided.take()
		m.withdrawPermits()
		var result outcome
		m.reconcile(ctx, work.ids, &result)
		if work.all {
			keys := m.sweep(ctx, &result)
			sweep = time.After(min(max(time.Duration(keys)*restPerKey, m.timing.rescan), m.timing.maxRest))
		}
		if ctx.Err() != nil {
			return
		}
		delay := m.conclude(ctx, work.revision, &result, &backoff)

		var again <-chan time.Time
		if delay > 0 {
			again = time.After(delay)
		}
		select {
		case <-m.decided.wake:
		case <-again:
		case <-sweep:
			m.decided.addAll()
		case <-ctx.Done():
			return
		}
	}
}

// conclude publishes the result of a round, and returns how soon another is
// needed even if nothing happens, or zero.
func (m *Mirror) conclude(ctx context.Context, revision uint64, result *outcome, backoff *retry.Backoff) (delay time.Duration) {
	if result.failure == nil {
		m.applied = revision
		m.problems.Set(keyFilesCheck, nil)
	} else {
		m.problems.Set(keyFilesCheck, fmt.Errorf("the Salt master's keys are not in step: %w", result.failure))
	}
	err := m.enforce(ctx)
	if !m.ready.Swap(true) {
		m.opts.OnChange()
	}

	switch {
	case cmp.Or(result.failure, err) != nil:
		return backoff.Next()
	case m.cutoff.waiting():
		delay = dropfilePoll
	case result.unsettled:
		delay = m.timing.settle / 2
	}
	backoff.Reset()
	return delay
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
