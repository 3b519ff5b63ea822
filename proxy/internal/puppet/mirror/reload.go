package mirror

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/base/subprocess"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/state"
)

const (
	// reloadTimeout allows for `systemctl reload`, which waits until Puppet Server
	// is up again. A compiler that its reload took down keeps the lease as long.
	reloadTimeout = 5 * time.Minute
	// idleLease is how long a command that takes nothing down keeps other compilers waiting.
	idleLease = time.Minute
	// never is the delay before a reload is repeated that did happen, and did not help.
	never = 1 << 62
)

// reloadFailure is why a reload did not put the files in force.
type reloadFailure struct {
	check finding.Check
	// cause is nil where the finding of a compiler that does not answer says it all.
	cause error
	// final means that another reload would not help.
	final bool
}

// reload runs the command under a lease, for the newest files there are by then.
func (r *reloader) reload(ctx context.Context) {
	lease := r.awaitLease(ctx)
	defer lease.end()
	defer r.wakeMirror()
	r.reloading.Lock()
	defer r.reloading.Unlock()
	want := r.want.Load()
	if want == nil || ctx.Err() != nil {
		return
	}
	r.problems.Set(pendingCheck, nil)
	if want.files != r.tried {
		r.explain(pendingCheck, nil) // What stopped the last reload need not stop this one.
	}
	w := newWitness(ctx, r.probe, want)
	r.setWitness(w)
	if !r.probe.Fronted {
		w.holdConnection(ctx)
	}

	failure := r.attend(ctx, w, lease)
	r.probe.met.Store(ctx.Err() == nil && w.last.err == nil)
	// A Puppet Server whose CA service is on overwrites crl.pem as it starts, and would do so after every reload.
	r.awaitMirror(ctx)
	overwritten := r.ledger.repairs.Load() != want.repairs
	if overwritten {
		r.setWitness(newWitness(ctx, r.probe, cmp.Or(r.want.Load(), want)))
	}
	switch {
	case ctx.Err() != nil:
	case failure == nil && overwritten && r.enforces():
		r.record(want.digests)
		r.differs, r.tried, r.retryAt = nil, want.files, time.Now().Add(never)
		r.explain(overwrittenCheck, fmt.Errorf("%s was overwritten during the reload, so the compiler may hold another CRL", r.opts.SSLDir.crls()))
	case failure == nil:
		r.record(want.digests)
		r.setWitness(nil)
		r.differs = nil
		r.explain(pendingCheck, nil)
		r.confirm(want, w.last)
		r.opts.Logger.Info("reloaded the compiler")
	default:
		r.explain(failure.check, failure.cause)
		r.tried, r.retryAt = want.files, time.Now().Add(time.Second+r.backoff.Next())
		if failure.final {
			r.retryAt = time.Now().Add(never)
		}
	}
}

// attend runs the command and probes the compiler until the reload has shown, or is given up.
// That the command has returned proves little: most only send a signal.
func (r *reloader) attend(ctx context.Context, w *witness, lease lease) *reloadFailure {
	result := make(chan error, 1)
	go func() { result <- runCommand(ctx, r.opts.Reload, reloadTimeout) }()
	var (
		began, calmSince = time.Now(), time.Now()
		running, down    = true, false
		failure          *reloadFailure
		run              streak
	)
	for {
		select {
		case err := <-result:
			running, w.commanded = false, err == nil
			if err != nil {
				failure = &reloadFailure{check: failedCheck, cause: fmt.Errorf("the --puppet-reload command failed, and will be tried again: %w", err)}
			}
		case <-time.After(reloadPoll):
		}
		seen := w.look(ctx)
		if ctx.Err() != nil {
			if running || down {
				lease.abandon() // The compiler may be down for a while yet.
			}
			if running {
				<-result
			}
			return nil
		}
		down = w.before.serves() && !seen.serves()
		if running || down {
			calmSince = time.Now()
		}
		shown, elapsed := r.shown(w), time.Since(began)
		if !down && elapsed > idleLease || !running && shown && r.staysUp(w) {
			lease.end()
		}
		switch {
		case running, down && elapsed < reloadTimeout:
			run = streak{}
			r.explainWait(failure, down, elapsed)
		case failure != nil:
			return failure
		case run.add(shown):
			return nil
		case down, w.before.err != nil && !w.restarted:
			return &reloadFailure{check: pendingCheck}
		case !shown && time.Since(calmSince) > patience:
			return r.diagnose(w)
		}
	}
}

// staysUp reports whether the server is a web server, whose lease can be passed on
// without waiting for minProof. Puppet Server may be about to go down.
func (r *reloader) staysUp(w *witness) bool {
	return w.before.serves() && !r.puppetServer && !r.probe.Fronted
}

// explainWait tells of a reload that is under way, unless it is a quick one that takes nothing down.
func (r *reloader) explainWait(failure *reloadFailure, down bool, elapsed time.Duration) {
	switch {
	case failure != nil:
		r.explain(failure.check, failure.cause)
	case down:
		r.explain(pendingCheck, errkind.WithFix("wait, and read its log if it stays down", "the compiler is reloading, and does not answer yet"))
	case elapsed > patience:
		r.explain(pendingCheck, errkind.WithFix("wait, or correct the command if it hangs", "the --puppet-reload command is still running"))
	}
}

// shown reports whether the last look is what a finished reload leaves.
func (r *reloader) shown(w *witness) bool {
	switch seen := w.last; {
	case w.before.absent && seen.absent:
		// Nothing there lets anyone in, and whatever starts there reads the files.
		// A compiler that listens elsewhere has only the command's word.
		return true
	case r.probe.Fronted:
		return seen.serves()
	default:
		// The bundle may have changed again since the command began.
		newest := r.want.Load()
		return seen.serves() && (w.proven() || w.reloaded() && newest != nil && seen.differs(newest) == nil)
	}
}

// diagnose says why a command that succeeded did not have its effect.
func (r *reloader) diagnose(w *witness) *reloadFailure {
	at := "the server at " + r.probe.Address
	switch differs := w.last.differs(w.want); {
	case !w.last.serves():
		return &reloadFailure{check: pendingCheck}
	case differs != nil && (w.reloaded() || w.otherSign()):
		return &reloadFailure{otherFilesCheck, fmt.Errorf("even after a reload, %s %w", at, differs), true}
	case differs == nil && w.otherSign():
		return &reloadFailure{sessionsCheck, fmt.Errorf("%s resumes TLS sessions from before its reload, so a revoked agent can get in again", at), true}
	case differs == nil && w.blind():
		return &reloadFailure{unseenCheck, fmt.Errorf("%s keeps neither TLS sessions nor connections, so nothing shows whether it has reloaded", at), false}
	default:
		return &reloadFailure{ignoredCheck, fmt.Errorf("the --puppet-reload command succeeded, but %s has not reloaded; it will be tried again", at), false}
	}
}

// runCommand puts a failed command's first words in its error, on one line.
func runCommand(ctx context.Context, command string, limit time.Duration) error {
	output, err := subprocess.RunLine(ctx, limit, command)
	if err != nil && output != "" {
		return fmt.Errorf("%w: %.300s", err, strings.Join(strings.Fields(output), " "))
	}
	return err
}

const (
	queuePoll    = 100 * time.Millisecond
	queueTimeout = 5 * time.Second
	// leaseRenewal is well within the half minute after which the authority drops a place.
	leaseRenewal = 4 * time.Second
	// slot is the time that each compiler gets when the authority gives no leases.
	slot = 20 * time.Second
)

// lease is this compiler's permission to go down, which no other has meanwhile.
type lease struct {
	// end passes the lease on, and abandon lets it lapse. Only the first call of either counts.
	end, abandon func()
}

func (r *reloader) queue(ctx context.Context, leave bool) ([]string, error) {
	ctx, cancel := context.WithTimeout(ctx, queueTimeout)
	defer cancel()
	reply, err := r.opts.Authority.QueueReload(ctx, &pb.QueueReloadRequest{Leave: leave})
	return reply.GetAhead(), err
}

// awaitLease returns once this compiler may reload, or ctx has ended. An authority
// that is away, or too old to know of leases, holds a reload back only for this compiler's slot.
func (r *reloader) awaitLease(ctx context.Context) lease {
	var deadline time.Time
	for ctx.Err() == nil {
		ahead, err := r.queue(ctx, false)
		pause := queuePoll
		if err == nil {
			if len(ahead) == 0 {
				break
			}
			deadline = time.Time{}
			r.explain(pendingCheck, fmt.Errorf("the compiler waits for its turn to reload, after %.200s", strings.Join(ahead, ", ")))
		} else {
			if deadline.IsZero() {
				deadline = time.Now().Add(r.slotDelay(ctx, err))
			}
			if !time.Now().Before(deadline) {
				break
			}
			pause = time.Second
			r.explain(pendingCheck, fmt.Errorf("the compiler waits for its turn to reload, which is at %s since the authority gives out none: %w", deadline.UTC().Format("15:04:05 UTC"), err))
		}
		flow.Sleep(ctx, pause)
	}
	return r.keepLease(ctx)
}

// slotDelay orders the compilers by name, which each can do from its replica alone.
func (r *reloader) slotDelay(ctx context.Context, cause error) time.Duration {
	var others []string
	_ = r.opts.Replica.View(ctx, func(v *state.View) error { // Without a replica, it goes first.
		others = slices.DeleteFunc(v.Holders(pb.Role_ROLE_FRONTEND), func(name string) bool {
			live := slices.ContainsFunc(v.IssuedTo(pb.Role_ROLE_FRONTEND, name), func(i *pb.Issuance) bool { return state.IsLive(i, r.opts.Now()) })
			return name == r.opts.Name || !live || v.Host(name).GetCertificate() == nil
		})
		return nil
	})
	rank, _ := slices.BinarySearch(others, r.opts.Name)
	if len(others) > 0 && errkind.Of(cause) == errkind.Unavailable {
		rank++ // Another may have got its lease just before the outage.
	}
	return time.Duration(rank) * slot
}

// keepLease renews the lease in the background, and has the compiler drained for as long as it lasts.
func (r *reloader) keepLease(ctx context.Context) lease {
	keeping, cancel := context.WithCancel(ctx)
	var keeper sync.WaitGroup
	keeper.Go(func() {
		for flow.Sleep(keeping, leaseRenewal) {
			// A reload that has begun cannot be taken back, whatever the answer. The call
			// is not cut short by the lease's end, or it could arrive after the one that gives the lease up.
			_, _ = r.queue(ctx, false)
		}
	})
	resume := r.opts.Drain(ctx)
	var once sync.Once
	finish := func(leave bool) {
		once.Do(func() {
			resume()
			cancel()
			keeper.Wait()
			if leave {
				_, _ = r.queue(context.WithoutCancel(ctx), true) // Otherwise it lapses.
			}
		})
	}
	return lease{end: func() { finish(true) }, abandon: func() { finish(false) }}
}
