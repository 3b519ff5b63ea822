// Package puppetmirror keeps the ssldir of a compiler that ends TLS itself: its
// CA bundle, CRLs, certificate and key.
package puppetmirror

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/fsnotify/fsnotify"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/notify"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/proxy/internal/problem"
	"github.com/fleetpki/fleetpki/proxy/internal/replica"
	"github.com/fleetpki/fleetpki/proxy/internal/retry"
)

const (
	// rescan finds what no event told of.
	rescan = time.Minute
	// pickUp is twice what Puppet Server takes to read a new crl.pem.
	pickUp = time.Second
)

// Options say what to mirror, and where.
type Options struct {
	SSLDir *SSLDir
	// Name is the compiler's certname, and AltNames gives the others that it should have.
	Name     string
	AltNames func(context.Context) []string
	// Reload is a shell command, or empty. ReloadOnCRL runs it for a new CRL too.
	Reload      string
	ReloadOnCRL bool
	// Dir is the frontend's own directory.
	Dir      string
	Replica  *replica.Replica
	Upstream pb.FrontendServiceClient
	Logger   *slog.Logger
	// OnChange is called whenever Ready or Amend would give another answer.
	OnChange func()
	// Now decides when a renewal is due, and RenewEvery is the least time between two.
	Now        func() time.Time
	RenewEvery time.Duration
}

// Mirror keeps one ssldir in step. One goroutine writes all of its files.
type Mirror struct {
	opts     Options
	dir      *SSLDir
	problems *problem.Board
	wakeups  chan struct{}
	results  chan func()
	workers  sync.WaitGroup

	ready    atomic.Bool
	observed atomic.Pointer[state.Trust]
	// enforced is the last generation of CRLs that the compiler has had time to read.
	enforced atomic.Uint64
	// nameChanged means that a refusal may no longer hold.
	nameChanged atomic.Bool

	// The rest belongs to the main loop.
	watcher               *fsnotify.Watcher
	certifying, reloading job
	loaded                *substance
	// newest holds a list for each issuer id, and installed the text of crl.pem.
	newest    map[string]*x509.RevocationList
	installed []byte
	confirmed uint64
	// granted is a certificate on its way from the authority to the ssldir.
	granted   *x509.Certificate
	grantedAt time.Time
}

// New returns a mirror that does nothing until Run.
func New(opts Options) *Mirror {
	slow := job{backoff: retry.Backoff{Max: time.Minute}}
	return &Mirror{
		opts: opts, dir: opts.SSLDir, problems: problem.NewBoard(pb.ProblemKind_PROBLEM_KIND_PUPPET_MIRROR, opts.Logger, opts.OnChange),
		wakeups: make(chan struct{}, 1), newest: map[string]*x509.RevocationList{},
		// Room for both jobs, so that neither blocks once the loop has ended.
		results: make(chan func(), 2), certifying: slow, reloading: slow,
	}
}

// Observe wakes the mirror for new CRLs, a new chain, and changes to its own name.
func (m *Mirror) Observe(update replica.Update) {
	named := update.Reset || slices.ContainsFunc(update.Changes, func(change *pb.Change) bool {
		return slices.ContainsFunc(change.GetRecords(), func(record *pb.Record) bool { return record.GetHost().GetName() == m.opts.Name })
	})
	if named {
		m.nameChanged.Store(true)
	}
	if trust := m.opts.Replica.Trust(); m.observed.Swap(trust) != trust || named {
		m.wake()
	}
}

func (m *Mirror) wake() { notify.Wake(m.wakeups) }

// Ready reports whether a compiler could serve with the files. It does not wait
// for a reload, since the compiler may be started only afterwards.
func (m *Mirror) Ready() bool { return m.ready.Load() }

func (m *Mirror) setReady(ready bool) {
	if m.ready.Swap(ready) != ready {
		m.opts.OnChange()
	}
}

// Amend holds a generation of CRLs back until it is in force on the compiler.
func (m *Mirror) Amend(report *pb.Report) {
	report.CrlGeneration = min(report.GetCrlGeneration(), m.enforced.Load())
	report.Problems = append(report.Problems, m.problems.List()...)
}

// confirm counts a generation as enforced after pickUp. Each has its own timer,
// so that a run of revocations does not hold back the first.
func (m *Mirror) confirm(generation uint64) {
	if generation <= m.confirmed {
		return
	}
	m.confirmed = generation
	time.AfterFunc(pickUp, func() {
		for old := m.enforced.Load(); old < generation && !m.enforced.CompareAndSwap(old, generation); {
			old = m.enforced.Load()
		}
		m.opts.OnChange()
	})
}

// Run mirrors until ctx ends. It reports failures and tries again, so it returns none.
func (m *Mirror) Run(ctx context.Context) error {
	defer m.workers.Wait()
	m.watcher = m.startWatcher(ctx)
	backoff := retry.Backoff{Max: 10 * time.Second}
	for m.opts.Replica.Settle(ctx) {
		linkChanged := m.opts.Replica.LinkChanged()
		if m.nameChanged.Swap(false) {
			m.certifying.retryAt = time.Time{}
		}
		delay := min(rescan, m.opts.RenewEvery)
		err := m.sync(ctx)
		if ctx.Err() != nil {
			break
		}
		switch {
		case errors.Is(err, errOvertaken):
			err, delay = nil, writerGrace
		case err != nil:
			err = fmt.Errorf("cannot keep %s in step, and will try again: %w", m.dir.path, err)
			delay = min(delay, backoff.Next())
		default:
			backoff.Reset()
		}
		m.problems.Set(ssldirCheck, err)
		select {
		case finish := <-m.results:
			if ctx.Err() == nil {
				finish()
			}
		case <-m.wakeups:
		case <-linkChanged:
		case <-time.After(m.certifying.shorten(m.reloading.shorten(delay))):
		case <-ctx.Done():
			return nil
		}
	}
	return nil
}

// sync makes one pass over the files. A fault in the key or certificate never holds a CRL back.
func (m *Mirror) sync(ctx context.Context) error {
	if err := errors.Join(m.dir.prepare(), m.openLedger()); err != nil {
		return err
	}
	m.rewatch()
	trust := m.opts.Replica.Trust()
	bundle, err := readBundle(m.dir.bundle(), trust.Chain)
	if err != nil {
		return err
	}
	id, idErr := m.readIdentity(ctx, trust)
	serves := idErr == nil && id.usable.cert != nil
	if idErr == nil {
		m.certifyIfDue(ctx, id, trust)
		m.problems.Set(enrolmentCheck, m.checkOutage(id))
	}
	if !serves {
		m.setReady(false)
		if bundle.stray() && id.held.matches() && trust.Chain.IssuerOf(id.held.cert) == nil {
			// It admits none of our hosts, and half a takeover would leave it serving nobody.
			return idErr
		}
	}

	starting := m.installed == nil
	if err := m.syncTrust(trust, bundle); err != nil {
		return errors.Join(idErr, err)
	}
	if !m.opts.ReloadOnCRL {
		m.confirm(trust.Generation)
	}
	m.problems.Set(caDirCheck, m.checkCADir(trust.Chain, starting))
	return errors.Join(idErr, m.syncPair(ctx, id, trust))
}

// syncPair changes key and certificate only between reloads, so that none finds them mismatched.
func (m *Mirror) syncPair(ctx context.Context, id identity, trust *state.Trust) error {
	if m.reloading.running {
		return nil
	}
	if id.usable.cert == nil {
		// A server on a revoked certificate still needs the CRLs, for agents that have yet to refuse it.
		if m.opts.ReloadOnCRL && id.held.matches() {
			m.reloadIfDue(ctx, trust.Generation)
		}
		return nil
	}
	if err := m.installPair(id, trust.Chain); err != nil {
		return err
	}
	m.problems.Set(namesCheck, m.checkNames(ctx, id.usable.cert))
	// A renewal that is under way shares the reload.
	if !m.certifying.running {
		m.reloadIfDue(ctx, trust.Generation)
	}
	m.setReady(true)
	return nil
}
