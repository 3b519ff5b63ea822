package mirror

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
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/proxy/internal/replica"
	"github.com/fleetpki/fleetpki/proxy/internal/worker"
)

// rescan finds what no event told of.
const rescan = time.Minute

// Options say what to mirror, and where.
type Options struct {
	SSLDir *SSLDir
	// Name is the compiler's certname, and AltNames gives the others that it should have.
	Name     string
	AltNames func(context.Context) []string
	// Reload is a shell command, or empty. ReloadOnCRL runs it for a new CRL
	// even where the compiler needs no reload for that.
	Reload      string
	ReloadOnCRL bool
	Probe       Probe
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
	problems *worker.Board
	wakeups  chan struct{}
	results  chan func()
	reloader *reloader
	workers  sync.WaitGroup

	ready    atomic.Bool
	observed atomic.Pointer[state.Trust]
	// written is the generation of the CRLs in crl.pem.
	written atomic.Uint64
	// nameChanged means that a refusal may no longer hold.
	nameChanged atomic.Bool

	// The rest belongs to the main loop.
	watcher    *fsnotify.Watcher
	certifying job
	// enrolling means that the compiler has no usable certificate.
	enrolling bool
	// refusal is why the last request for a certificate failed.
	refusal error
	// newest holds a list for each issuer id, and installed the text of crl.pem.
	newest    map[string]*x509.RevocationList
	installed []byte
	// granted is a certificate on its way from the authority to the ssldir.
	granted   *x509.Certificate
	grantedAt time.Time
}

// New returns a mirror that does nothing until Run.
func New(opts Options) *Mirror {
	m := &Mirror{
		opts: opts, dir: opts.SSLDir, problems: worker.NewBoard(pb.ProblemKind_PROBLEM_KIND_PUPPET_MIRROR, opts.Logger, opts.OnChange),
		wakeups: make(chan struct{}, 1), newest: map[string]*x509.RevocationList{},
		// Room for the job's result, so that it does not block once the loop has ended.
		results: make(chan func(), 1), certifying: job{backoff: worker.Backoff{Max: time.Minute}},
	}
	m.reloader = &reloader{
		opts: opts, probe: prober{opts.Probe, opts.Name}, ledger: &ledger{path: LedgerPath(opts.Dir), probe: opts.Probe.Address}, problems: m.problems,
		wakeups: make(chan struct{}, 1), wakeMirror: m.wake, backoff: worker.Backoff{Max: time.Minute},
	}
	return m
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

func (m *Mirror) wake() { flow.Wake(m.wakeups) }

// Ready reports whether the first round has been tried, with any request for a
// first certificate, so that a compiler which starts afterwards finds its files.
// What is wrong with the compiler is a finding, and no reason to turn agents away.
func (m *Mirror) Ready() bool { return m.ready.Load() }

// Amend holds a generation of CRLs back until it is in force on the compiler.
func (m *Mirror) Amend(report *pb.Report) {
	report.CrlGeneration = min(report.GetCrlGeneration(), m.written.Load())
	if m.reloader.enforces() {
		report.CrlGeneration = min(report.GetCrlGeneration(), m.reloader.generation())
	}
	report.Problems = append(report.Problems, m.problems.List()...)
}

// Run mirrors until ctx ends. It reports failures and tries again, so it returns none.
func (m *Mirror) Run(ctx context.Context) error {
	defer m.workers.Wait()
	m.watcher = m.startWatcher(ctx)
	m.workers.Go(func() { m.reloader.run(ctx) })
	backoff := worker.Backoff{Max: 10 * time.Second}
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
		overtaken := errors.Is(err, errOvertaken)
		switch {
		case overtaken:
			err, delay = nil, writerGrace
		case err != nil:
			err = fmt.Errorf("cannot keep %s in step, and will try again: %w", m.dir.path, err)
			delay = min(delay, backoff.Next())
		default:
			backoff.Reset()
		}
		m.problems.Set(ssldirCheck, err)
		if unfinished := overtaken || m.certifying.running && m.enrolling; !unfinished && !m.ready.Swap(true) {
			m.opts.OnChange()
		}
		select {
		case finish := <-m.results:
			if ctx.Err() == nil {
				finish()
			}
		case <-m.wakeups:
		case <-linkChanged:
		case <-time.After(m.certifying.shorten(delay)):
		case <-ctx.Done():
			return nil
		}
	}
	return nil
}

// sync makes one pass over the files. A fault in the key or certificate never holds crl.pem back.
func (m *Mirror) sync(ctx context.Context) error {
	if err := errors.Join(m.dir.prepare(), m.reloader.ledger.open(m.measure)); err != nil {
		return err
	}
	m.rewatch()
	if err := m.syncFrontend(); err != nil {
		return err
	}
	trust := m.opts.Replica.Trust()
	bundle, err := readBundle(m.dir.bundle(), trust.Chain)
	if err != nil {
		return err
	}
	id, idErr := m.readIdentity(ctx, trust)
	m.enrolling = id.usable.cert == nil
	// Such a compiler admits none of our hosts, and half a takeover would leave it serving nobody.
	leaveAlone := m.enrolling && bundle.stray() && id.held.matches() && trust.Chain.IssuerOf(id.held.cert) == nil
	if idErr == nil {
		m.certifyIfDue(ctx, id, trust)
		m.reportCertificate(leaveAlone || m.enrolling && !id.held.matches())
	}
	if leaveAlone {
		m.reloader.offer(nil)
		return idErr
	}

	starting := m.installed == nil
	if err := m.syncTrust(trust, bundle); err != nil {
		return errors.Join(idErr, err)
	}
	if m.written.Swap(trust.Generation) != trust.Generation {
		m.opts.OnChange()
	}
	return errors.Join(idErr, m.checkCADir(trust.Chain, starting), m.syncPair(ctx, id, trust))
}

// syncFrontend gives a compiler in front mode the one certificate that it is to admit.
func (m *Mirror) syncFrontend() error {
	frontend, path := m.opts.Probe.Frontend, m.dir.join(frontendFile)
	if frontend == nil {
		return nil
	}
	held, err := read(path)
	if err == nil {
		_, err = m.dir.install(m.dir.file(path, ca.EncodeCertificates(frontend.Leaf), publicMode), held)
	}
	return err
}

func (m *Mirror) measure() *files { return m.dir.measure(m.opts.Name) }

// syncPair installs the key and certificate, and hands the files to the reloader if they are fit to be loaded.
func (m *Mirror) syncPair(ctx context.Context, id identity, trust *state.Trust) (err error) {
	// A renewal that is under way shares the reload.
	settled := !m.certifying.running
	switch {
	case id.usable.cert == nil:
		// A server on a revoked certificate still needs the CRLs, for agents that have yet to refuse it.
	case m.reloader.reloading.TryLock():
		defer m.reloader.reloading.Unlock()
		err = m.installPair(id, trust.Chain)
		m.problems.Set(namesCheck, m.checkNames(ctx, id.usable.cert))
	default:
		settled = settled && id.usable.cert.Equal(id.held.cert)
	}
	if found := m.measure(); settled && found.matching {
		found.generation = trust.Generation
		m.reloader.offer(found)
	} else {
		m.reloader.offer(nil)
	}
	return err
}

// writerGrace lets a program that writes in place finish, and paces a contest with one.
const writerGrace = 100 * time.Millisecond

func errUnwatched(cause error) error {
	return fmt.Errorf("cannot watch the ssldir, so changes there are noticed late: %w", cause)
}

// startWatcher returns nil if there will be no events. Rescans then find everything, only later.
func (m *Mirror) startWatcher(ctx context.Context) *fsnotify.Watcher {
	watcher, err := fsnotify.NewWatcher()
	if err != nil {
		m.problems.Set(watchCheck, errUnwatched(err))
		return nil
	}
	m.workers.Go(func() { m.forwardEvents(ctx, watcher) })
	return watcher
}

// rewatch adds the directories that are not watched, as one that was replaced no longer is.
func (m *Mirror) rewatch() {
	if m.watcher == nil {
		return
	}
	var failure error
	for _, dir := range directories {
		if err := m.watcher.Add(m.dir.join(dir.name)); err != nil {
			failure = errUnwatched(err)
		}
	}
	m.problems.Set(watchCheck, failure)
}

func (m *Mirror) forwardEvents(ctx context.Context, watcher *fsnotify.Watcher) {
	ours := []string{m.dir.bundle(), m.dir.crls(), m.dir.certificate(m.opts.Name), m.dir.key(m.opts.Name), m.dir.join("ca")}
	for _, dir := range directories {
		ours = append(ours, m.dir.join(dir.name))
	}
	var due <-chan time.Time
	for {
		var relevant bool
		select {
		case event := <-watcher.Events:
			relevant = slices.Contains(ours, event.Name)
		case err := <-watcher.Errors:
			m.opts.Logger.Debug("file events were lost, so the ssldir is read again", "cause", err)
			relevant = true
		case <-due:
			due = nil
			m.wake()
		case <-ctx.Done():
			_ = watcher.Close()
			return
		}
		if relevant && due == nil {
			due = time.After(writerGrace)
		}
	}
}

// What can be wrong with the files. A check without a fix gets one from its error.
var (
	ssldirCheck = finding.Check{
		Code: "puppet-ssldir", Level: finding.Fault, Hold: finding.Blocks,
		Fix: "see that the path is a directory which the frontend's user can write to, on a disk with room",
	}
	// certificateCheck is lowered to a warning while the present certificate still serves.
	certificateCheck = finding.Check{Code: "puppet-certificate", Level: finding.Fault}
	namesCheck       = finding.Check{Code: "puppet-names", Level: finding.Fault}
	ownCACheck       = finding.Check{Code: "puppet-own-ca", Level: finding.Fault}
	caCopyCheck      = finding.Check{Code: "puppet-ca-copy", Level: finding.Warning}
	watchCheck       = finding.Check{
		Code: "puppet-unwatched", Level: finding.Warning,
		Fix: "raise the sysctls fs.inotify.max_user_instances and fs.inotify.max_user_watches, then restart the frontend",
	}
	driftCheck = finding.Check{
		Code: "puppet-drift", Level: finding.Warning,
		Fix: "most likely the compiler's own CA service is still on: disable it in services.d/ca.cfg, and let nothing else manage that file; " +
			"this then clears after an hour, or when the frontend restarts",
	}
)

// What a probe can find, whether or not a reload is due.
var (
	downCheck = finding.Check{
		Code: "puppet-compiler-down", Level: finding.Fault, Hold: finding.Delays,
		Fix: "start the compiler, or give --puppet-probe the address at which it ends TLS",
	}
	ownProbeCheck = finding.Check{
		Code: "puppet-probe", Level: finding.Unknown, Hold: finding.Delays,
		Fix: "give --puppet-probe the address at which the compiler ends TLS, or leave that port to the compiler with --listen :8142",
	}
	rereadCheck = finding.Check{
		Code: "puppet-crl-not-reread", Level: finding.Unknown, Hold: finding.Delays,
		Fix: "put filesystem-watch-service in services.d/ca.cfg, set ssl-crl-path in webserver.conf if that sets ssl-cert, and restart Puppet Server; " +
			"if another program ends TLS for it, pass --puppet-reload-on-crl",
	}
)

// Why the compiler does not run on its files yet. At most one of these stands at a time.
var (
	dueCheck     = finding.Check{Code: "puppet-reload-due", Level: finding.Fault, Hold: finding.Blocks}
	pendingCheck = finding.Check{
		Code: "puppet-reload-pending", Level: finding.Warning, Hold: finding.Delays,
		Fix: "wait, since compilers reload one at a time",
	}
	failedCheck = finding.Check{
		Code: "puppet-reload-failed", Level: finding.Fault, Hold: finding.Blocks,
		Fix: "start the compiler, or correct the command",
	}
	ignoredCheck = finding.Check{
		Code: "puppet-reload-ignored", Level: finding.Fault, Hold: finding.Blocks,
		Fix: "mend what that server's log or its own check (`nginx -t`, `apachectl -t`) finds, or make --puppet-reload reload that server",
	}
	unseenCheck = finding.Check{
		Code: "puppet-reload-unseen", Level: finding.Unknown, Hold: finding.Blocks,
		Fix: "turn its session tickets on (`ssl_session_tickets on`, `SSLSessionTickets on`)",
	}
	sessionsCheck = finding.Check{
		Code: "puppet-sessions-survive", Level: finding.Fault, Hold: finding.Blocks,
		Fix: "give it no shared session cache (`ssl_session_cache off`) and no ticket key file, then reload it",
	}
	otherFilesCheck = finding.Check{
		Code: "puppet-other-files", Level: finding.Fault, Hold: finding.Blocks,
		Fix: "have that server read the files of --puppet-ssldir and reload it, or point --puppet-probe at the one that does",
	}

	reloadChecks = []finding.Check{dueCheck, pendingCheck, failedCheck, ignoredCheck, unseenCheck, sessionsCheck, otherFilesCheck}
)
