package mirror

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/fleetpki/fleetpki/proxy/internal/files"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/proxy/internal/worker"
)

const (
	// The compiler is probed this often when all is well, while a reload is due, and during one.
	idlePoll   = 5 * time.Second
	duePoll    = time.Second
	reloadPoll = 200 * time.Millisecond
	// minProof is how long a reload must have shown before it counts. nginx's old
	// workers go on accepting for a moment after the new ones have started.
	minProof = time.Second
	// patience is how long a server may take to act on a signal or a new crl.pem.
	patience = 10 * time.Second
	// rereadRetest is how often a Puppet Server that did not reread its CRL gets another chance.
	rereadRetest = 30 * time.Second
)

// reloader gets the compiler to run on the files that the mirror has written, and
// says when it does. It has a goroutine of its own, so that no file waits for a compiler.
type reloader struct {
	opts     Options
	probe    prober
	ledger   *ledger
	problems *worker.Board
	wakeups  chan struct{}
	// wakeMirror has the mirror make another pass, and awaitMirror also waits for that.
	wakeMirror  func()
	awaitMirror func(context.Context)
	// reloading keeps the key and certificate as they are, so that no reload finds them mismatched.
	reloading sync.Mutex
	// want is nil while the ssldir is not fit to be loaded, and inForce the last that the compiler ran on.
	want, inForce atomic.Pointer[snapshot]

	// The rest belongs to run.
	witness *witness
	// puppetServer says who ended TLS when a request was last answered.
	puppetServer bool
	// differs is how the compiler, when it last answered, was not running on the files.
	differs error
	// tried are the files of the last reload that came to nothing, which is repeated at retryAt.
	tried   digests
	retryAt time.Time
	backoff worker.Backoff
	// rereadFailed is when Puppet Server last failed to reread crl.pem, or zero.
	rereadFailed time.Time
}

// offer tells of the files that are in place now.
func (r *reloader) offer(want *snapshot) {
	old := r.want.Swap(want)
	if old == nil || want == nil || old.Identity != want.Identity || old.repairs != want.repairs {
		r.opts.OnChange()
	}
	flow.Wake(r.wakeups)
}

// enforces reports whether a revocation depends on the compiler. In front mode it does not.
func (r *reloader) enforces() bool { return !r.probe.Fronted || r.opts.ReloadOnCRL }

// generation returns the last CRLs that are in force. While a reload is due for a
// bundle or a certificate none are, so that no step of a rotation gets ahead of it.
// Nor are any after a repair, until the compiler is seen to have read them again.
func (r *reloader) generation() uint64 {
	want, inForce := r.want.Load(), r.inForce.Load()
	if want == nil || inForce == nil || want.Identity != inForce.Identity || want.repairs != inForce.repairs {
		return 0
	}
	return inForce.generation
}

func (r *reloader) setInForce(loaded *snapshot) {
	if r.inForce.Swap(loaded) != loaded {
		r.opts.OnChange()
	}
}

// explain gives the one reason why the files are not in force, or with nil that there is none.
func (r *reloader) explain(check finding.Check, err error) {
	if !r.enforces() {
		check.Level, check.Hold = finding.Warning, pb.Hold_HOLD_UNSPECIFIED
	}
	r.problems.SetAmong(reloadChecks, check, err)
}

func (r *reloader) run(ctx context.Context) {
	defer r.setWitness(nil)
	files.Loop(ctx, r.wakeups, 0, func(ctx context.Context) (time.Duration, bool) {
		if want := r.want.Load(); want != nil && !r.round(ctx, want) {
			return duePoll, false
		}
		return idlePoll, false
	})
}

// round looks at the compiler, does what is due, and reports whether nothing is left to do.
func (r *reloader) round(ctx context.Context, want *snapshot) bool {
	if !durable.Exists(r.ledger.path) {
		r.wakeMirror()
	}
	seen := r.observe(ctx, want)
	if ctx.Err() != nil {
		return true
	}
	rereads := r.mayReread(want)
	if rereads && seen.serves() {
		r.awaitReread(ctx, want)
	}
	if r.loaded(want) {
		r.setWitness(nil)
		r.tried = digests{}
		r.backoff.Reset()
		r.explain(dueCheck, nil)
		return r.confirm(want, seen)
	}
	// A server that listens and does not answer may only be overloaded. It is
	// reloaded once at most, and not at all for a CRL that it would reread.
	hung := seen.err != nil && !seen.absent
	if rereads && (hung || seen.starting) {
		return false
	}
	if r.opts.Reload != "" && (r.tried != want.files || !hung && time.Now().After(r.retryAt)) {
		r.reload(ctx)
		flow.Wake(r.wakeups)
		return false
	}
	if r.witness == nil || r.witness.want.digests != want.digests || r.witness.spent() {
		r.setWitness(newWitness(ctx, r.probe, want))
	}
	if r.opts.Reload == "" {
		r.explain(dueCheck, r.whyDue(want))
	}
	return false
}

// confirm counts loaded files as in force, unless nothing listens where the operator said that
// the compiler does. It may then be running elsewhere, on other files.
func (r *reloader) confirm(want *snapshot, seen observation) bool {
	if seen.absent && r.probe.Named {
		return false
	}
	r.setInForce(want)
	return true
}

func (r *reloader) setWitness(w *witness) {
	if r.witness != nil {
		r.witness.stop()
	}
	r.witness = w
}

// loaded reports whether neither the ledger nor the compiler's handshake calls for a reload.
func (r *reloader) loaded(want *snapshot) bool {
	loaded := r.ledger.get()
	return r.differs == nil && loaded.Identity == want.Identity && (loaded.CRLs == want.CRLs || !r.enforces())
}

func (r *reloader) whyDue(want *snapshot) error {
	cause, otherwise := "its CRL changed, was repaired, or may have been swapped while the frontend was stopped", "delete "+r.ledger.path+", which is taken as your word that it has reloaded"
	if r.differs != nil {
		cause, otherwise = fmt.Sprintf("the server at %s %v", r.probe.Address, r.differs), otherFilesCheck.Fix
	} else if r.ledger.get().Identity != want.Identity {
		cause = "its CA bundle, certificate or key changed"
	}
	fix := "reload it, and pass --puppet-reload to have that done for you; if this stays after a reload, " + otherwise
	return errkind.WithFix(fix, "a reload of the compiler is due, since %s", cause)
}

// observe probes the compiler, and records a reload that happened without this frontend's doing, or late.
func (r *reloader) observe(ctx context.Context, want *snapshot) (seen observation) {
	if w := r.witness; w == nil {
		seen = r.probe.look(ctx, want, nil)
	} else if seen = w.look(ctx); w.proven() && r.await(ctx, w, 0) {
		loaded := w.want.digests
		// Puppet Server's sessions also end when it rereads the CRL, and nothing else.
		if (r.puppetServer || w.last.puppetServer) && !w.restarted && !w.commanded {
			loaded = r.ledger.get()
			if !r.opts.ReloadOnCRL {
				loaded.CRLs = w.want.CRLs
			}
		}
		seen = w.last
		r.record(loaded)
		r.setWitness(nil)
	}
	if ctx.Err() != nil {
		return seen
	}
	if seen.status != 0 {
		r.puppetServer = seen.puppetServer
	}
	if !r.puppetServer {
		r.clearRereadFailure()
	}
	if seen.err == nil || seen.absent {
		r.differs = seen.differs(want)
	}
	if r.differs != nil {
		r.setInForce(nil)
	} else if loaded := r.ledger.get(); len(seen.trusts) > 0 && loaded.Identity != want.Identity && loaded.Handshake != want.Handshake {
		// The handshake shows what it could not have shown on the old files.
		r.record(digests{Identity: want.Identity, Handshake: want.Handshake, CRLs: loaded.CRLs})
	}
	r.reportOutage(seen)
	return seen
}

func (r *reloader) record(loaded digests) {
	if err := r.ledger.record(loaded); err != nil {
		r.opts.Logger.Warn("cannot note that the compiler has loaded its files, so a restart of this frontend will reload it", "cause", err)
	}
}

func (r *reloader) reportOutage(seen observation) {
	if r.probe.Fronted {
		return // The front tells of its own upstream.
	}
	var own, down error
	switch {
	case errors.Is(seen.err, errOwnListener):
		own = fmt.Errorf("the compiler cannot be probed at %s, since %w", r.probe.Address, seen.err)
	case seen.err != nil:
		down = fmt.Errorf("no compiler answers a TLS handshake at %s: %w", r.probe.Address, steady(seen.err))
	case seen.status == 0:
		down = fmt.Errorf("the server at %s ends TLS, but answers no request", r.probe.Address)
	case seen.status >= http.StatusInternalServerError && seen.status != http.StatusNotImplemented:
		down = fmt.Errorf("the server at %s answers %s with status %d, so its compiler does not run", r.probe.Address, probePath, seen.status)
	}
	r.problems.Set(ownProbeCheck, own)
	check := downCheck
	if seen.absent && r.probe.Named {
		check.Hold = finding.Blocks
	}
	r.problems.Set(check, down)
}

// steady drops the addresses from a network error, whose own port is another each time.
func steady(err error) error {
	if op, ok := errors.AsType[*net.OpError](err); ok {
		return op.Err
	}
	return err
}

// mayReread reports whether Puppet Server's own watcher could spare it a reload.
func (r *reloader) mayReread(want *snapshot) bool {
	loaded := r.ledger.get()
	if !r.puppetServer || r.probe.Fronted || r.opts.ReloadOnCRL || r.differs != nil || loaded.Identity != want.Identity {
		return false
	}
	if r.rereadFailed.IsZero() {
		return loaded.CRLs != want.CRLs
	}
	return time.Since(r.rereadFailed) > rereadRetest
}

func (r *reloader) clearRereadFailure() {
	r.rereadFailed = time.Time{}
	r.problems.Set(rereadCheck, nil)
}

// awaitReread touches crl.pem, since the server may have reread it before there was a witness.
func (r *reloader) awaitReread(ctx context.Context, want *snapshot) {
	w := newWitness(ctx, r.probe, want)
	if !w.resumes {
		return
	}
	if err := r.opts.SSLDir.touchCRLs(); err != nil {
		r.opts.Logger.Warn("cannot touch crl.pem, so the compiler may get a needless reload", "cause", err)
	}
	switch {
	case r.await(ctx, w, patience):
		r.record(want.digests)
		if !w.restarted {
			r.clearRereadFailure()
		}
	case ctx.Err() == nil && w.last.err == nil:
		r.rereadFailed = time.Now()
		r.problems.Set(rereadCheck, fmt.Errorf("Puppet Server at %s does not reread %s when it changes, so it needs a reload for each CRL, or checks no CRL at all", r.probe.Address, r.opts.SSLDir.crls())) //nolint:staticcheck // A proper name.
	}
}

// await reports whether a witness saw the files loaded within limit, and went on seeing that for minProof.
func (r *reloader) await(ctx context.Context, w *witness, limit time.Duration) bool {
	var run streak
	for began := time.Now(); flow.Sleep(ctx, reloadPoll); {
		w.look(ctx)
		if run.add(w.proven()) {
			return true
		}
		if run.looks == 0 && time.Since(began) > limit {
			break
		}
	}
	return false
}

// streak counts the looks in a row that showed what was hoped for.
type streak struct {
	looks int
	since time.Time
}

// add reports whether the streak is long enough.
func (s *streak) add(good bool) bool {
	if !good {
		*s = streak{}
		return false
	}
	if s.looks++; s.looks == 1 {
		s.since = time.Now()
	}
	return s.looks >= 3 && time.Since(s.since) >= minProof
}
