package mirror

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/fleetpki/fleetpki/proxy/internal/files"

	"github.com/fsnotify/fsnotify"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/proxy/internal/replica"
	"github.com/fleetpki/fleetpki/proxy/internal/worker"
)

const (
	// rescan finds what no event told of.
	rescan = time.Minute
	// writerGrace is how long another program that changes a file is left to finish.
	writerGrace = 100 * time.Millisecond
)

// Options say what to mirror, and where.
type Options struct {
	worker.Env
	SSLDir *SSLDir
	// AltNames gives the names that the compiler should have besides its certname, which is the frontend's.
	AltNames func(context.Context) []string
	// Reload is a shell command, or empty. ReloadOnCRL runs it for a new CRL
	// even where the compiler needs no reload for that.
	Reload      string
	ReloadOnCRL bool
	Probe       Probe
	Replica     *replica.Replica
	// Drain keeps agents' requests from the compiler, where the frontend can, until resume is called.
	Drain func(context.Context) (resume func())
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
	reloader *reloader
	workers  sync.WaitGroup

	passed   flow.Signal
	ready    atomic.Bool
	observed atomic.Pointer[state.Trust]
	// written is the generation of the CRLs in crl.pem.
	written atomic.Uint64
	// nameChanged means that a refusal may no longer hold.
	nameChanged atomic.Bool

	// The rest belongs to the main loop.
	watcher    *files.Watcher
	certifying attempt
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
		opts: opts, dir: opts.SSLDir, problems: opts.NewBoard(pb.ProblemKind_PROBLEM_KIND_PUPPET_MIRROR),
		wakeups: make(chan struct{}, 1), newest: map[string]*x509.RevocationList{},
		certifying: attempt{backoff: worker.Backoff{Max: time.Minute}},
	}
	m.reloader = &reloader{
		opts: opts, probe: prober{opts.Probe, opts.Name, new(atomic.Bool)}, ledger: &ledger{path: LedgerPath(opts.Dir), probe: opts.Probe.Address, crls: opts.SSLDir.crls()}, problems: m.problems,
		wakeups: make(chan struct{}, 1), wakeMirror: m.wake, awaitMirror: m.awaitPass, backoff: worker.Backoff{Max: time.Minute},
	}
	return m
}

// Observe wakes the mirror for new CRLs, a new chain, and changes to its own name.
func (m *Mirror) Observe(update replica.Update) {
	named := update.Touches(func(record *pb.Record) bool { return record.GetHost().GetName() == m.opts.Name })
	if named {
		m.nameChanged.Store(true)
	}
	if trust := m.opts.Replica.Trust(); m.observed.Swap(trust) != trust || named {
		m.wake()
	}
}

func (m *Mirror) wake() { flow.Wake(m.wakeups) }

// awaitPass returns once the files have been looked at anew. The first pass to end may have begun too early.
func (m *Mirror) awaitPass(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for range 2 {
		passed := m.passed.Next()
		m.wake()
		worker.Await(ctx, passed)
	}
}

// Ready reports whether the first round has been tried, with any request for a
// first certificate, so that a compiler which starts afterwards finds its files.
// What is wrong with the compiler is a finding, and no reason to turn agents away.
func (m *Mirror) Ready() bool { return m.ready.Load() }

// Amend holds a generation of CRLs back until it is in force on the compiler.
func (m *Mirror) Amend(report *pb.Report) {
	report.KeepsSsldir = true
	report.CrlGeneration = min(report.GetCrlGeneration(), m.written.Load())
	if m.reloader.enforces() {
		report.CrlGeneration = min(report.GetCrlGeneration(), m.reloader.generation())
	}
	report.Problems = append(report.Problems, m.problems.List()...)
}

// CheckStopped fails unless the compiler, which ends TLS itself, is seen to have stopped. It is for after Run.
// A closed port proves that only where the compiler was met, and not during a reload, which closes it too.
func (m *Mirror) CheckStopped(ctx context.Context) error {
	probe := m.reloader.probe
	conn, seen := probe.connect(ctx, nil, nil)
	if conn != nil {
		conn.close()
	}
	switch {
	case !seen.absent:
		return fmt.Errorf("its compiler at %s has not stopped", probe.Address)
	case !probe.met.Load():
		return fmt.Errorf("its compiler may be starting or reloading, or listen elsewhere than at %s", probe.Address)
	default:
		return nil
	}
}

// Run mirrors until ctx ends. It reports failures and tries again, so it returns none.
func (m *Mirror) Run(ctx context.Context) error {
	defer m.workers.Wait()
	// The watch ends with ctx, however long a reload then takes to be given up.
	defer m.reloader.ledger.close()
	ours := append(m.dir.directories(), m.dir.bundle(), m.dir.crls(), m.dir.certificate(m.opts.Name), m.dir.key(m.opts.Name), m.dir.join("ca"))
	wakeSoon := files.Debounce(writerGrace, m.wake)
	m.watcher = files.Watch(m.opts.Logger, func(event fsnotify.Event) {
		if event.Name == "" || slices.Contains(ours, event.Name) {
			wakeSoon()
		}
	})
	defer m.watcher.Close()
	m.watch()
	m.workers.Go(func() { m.reloader.run(ctx) })
	files.Loop(ctx, m.wakeups, 10*time.Second, m.round, m.opts.Replica.LinkChanged)
	return nil
}

// watch reports a failure, after which rescans still find everything, only later. With no directories it checks only that there are events.
func (m *Mirror) watch(dirs ...string) {
	_, err := m.watcher.Add(dirs...)
	if err != nil {
		err = fmt.Errorf("cannot watch the ssldir, so changes there are noticed late: %w", err)
	}
	m.problems.Set(watchCheck, err)
}

func (m *Mirror) round(ctx context.Context) (rest time.Duration, failed bool) {
	defer m.passed.Broadcast()
	if !m.opts.Replica.AwaitFresh(ctx) {
		return 0, false
	}
	m.collectCertificate()
	m.certifying.deferred = false
	if m.nameChanged.Swap(false) {
		m.certifying.retryAt = time.Time{}
	}
	rest, err := min(rescan, m.opts.RenewEvery), m.sync(ctx)
	if ctx.Err() != nil {
		return 0, false
	}
	overtaken := errors.Is(err, errOvertaken)
	if overtaken {
		rest, err = writerGrace, nil
	} else if err != nil {
		err = fmt.Errorf("cannot keep %s in step, and will try again: %w", m.dir.path, err)
	}
	m.problems.Set(ssldirCheck, err)
	if unfinished := overtaken || m.enrolling && (m.certifying.running() || m.certifying.deferred); !unfinished {
		m.opts.SetReady(&m.ready)
	}
	return m.certifying.shorten(rest), err != nil
}

// sync makes one pass over the files. A fault in the key or certificate never holds crl.pem back.
func (m *Mirror) sync(ctx context.Context) error {
	if err := errors.Join(m.dir.prepare(), m.reloader.ledger.open(m.measure)); err != nil {
		return err
	}
	m.watch(m.dir.directories()...)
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
	// A compiler that runs on another CA accepts none of our hosts. Until it has our certificate,
	// its files stay, since our bundle beside its old certificate would leave it serving nobody.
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

// syncFrontend gives a compiler in front mode the one certificate that it is to accept.
func (m *Mirror) syncFrontend() error {
	frontend, path := m.opts.Probe.Frontend, m.dir.join(files.FrontendCertificate)
	if frontend == nil {
		return nil
	}
	held, err := read(path)
	if err == nil {
		_, err = m.dir.install(m.dir.file(path, ca.EncodeCertificates(frontend.Leaf), publicMode), held)
	}
	return err
}

func (m *Mirror) measure() *snapshot {
	return m.dir.measure(m.opts.Name, m.reloader.ledger.repairs.Load())
}

// syncPair installs the key and certificate, and hands the files to the reloader if they are fit to be loaded.
func (m *Mirror) syncPair(ctx context.Context, id identity, trust *state.Trust) (err error) {
	// A renewal that is under way shares the reload.
	complete := !m.certifying.running()
	switch {
	case id.usable.cert == nil:
		// A server on a revoked certificate still needs the CRLs, for agents that have yet to refuse it.
	case m.reloader.reloading.TryLock():
		defer m.reloader.reloading.Unlock()
		err = m.installPair(id, trust.Chain)
		m.problems.Set(namesCheck, m.checkNames(ctx, id.usable.cert))
	default:
		complete = complete && id.usable.cert.Equal(id.held.cert)
	}
	if found := m.measure(); complete && found.matching {
		found.generation = trust.Generation
		m.reloader.offer(found)
	} else {
		m.reloader.offer(nil)
	}
	return err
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
	overwrittenCheck = finding.Check{
		Code: "puppet-crl-overwritten", Level: finding.Unknown, Hold: finding.Delays,
		Fix: "disable the compiler's own CA service in services.d/ca.cfg, let nothing else manage that file, and restart the compiler",
	}

	reloadChecks = []finding.Check{dueCheck, pendingCheck, failedCheck, ignoredCheck, unseenCheck, sessionsCheck, otherFilesCheck, overwrittenCheck}
)
