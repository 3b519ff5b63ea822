package front

import (
	"context"
	"crypto"
	"crypto/tls"
	"crypto/x509"
	"maps"
	"net"
	"net/http"
	"net/url"
	"sync"
	"sync/atomic"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/proxy/internal/replica"
	"github.com/fleetpki/fleetpki/proxy/internal/worker"
)

// Options say where the compiler is, and how to tell who may reach it.
type Options struct {
	worker.Env
	// Upstream comes from ParseUpstream.
	Upstream *url.URL
	// Identity comes from OpenIdentity. It is nil for an upstream with plain HTTP.
	Identity *tls.Certificate
	// CompilerKey, if the frontend keeps the compiler's ssldir, returns the public key there.
	CompilerKey func() crypto.PublicKey
	// Trust is what any other compiler's certificate is checked against.
	Trust func() *state.Trust
	// Identify fails for a connection whose certificate no longer holds.
	Identify func(context.Context, *tls.ConnectionState) (state.Peer, error)
	// Gate is shut by whoever reloads the compiler.
	Gate *Gate
	// Revision is where the replica stands before the first update.
	Revision uint64
}

// Front is safe for concurrent use.
type Front struct {
	opts             Options
	transport        *http.Transport
	buffers          bufferPool
	vouchers         *lru.Cache[*x509.Certificate, voucher]
	problems         *worker.Board
	updates, outages chan struct{}
	// enforced is the last revision whose revoked connections are closed.
	enforced atomic.Uint64
	// downSince is nil while the compiler answers.
	downSince atomic.Pointer[time.Time]

	mu       sync.Mutex
	conns    map[*tls.Conn]*tls.ConnectionState
	seen     uint64
	sweepDue bool
}

// New returns a front that forwards at once, and cuts connections off while Run runs.
func New(opts Options) *Front {
	f := &Front{
		opts: opts, problems: opts.NewBoard(pb.ProblemKind_PROBLEM_KIND_PUPPET_FRONT),
		updates: make(chan struct{}, 1), outages: make(chan struct{}, 1),
		conns: map[*tls.Conn]*tls.ConnectionState{},
	}
	f.enforced.Store(opts.Revision)
	f.transport = f.newTransport()
	f.vouchers, _ = lru.New[*x509.Certificate, voucher](keptVouchers) // It fails only for a size below one.
	if opts.Identity == nil {
		opts.Logger.Warn("the compiler speaks plain HTTP, so any user of this machine can pass for any agent; give --puppet-upstream an https:// URL, and set the compiler up as the manual says for front mode")
	}
	return f
}

// Ready is always true: agents can enrol while the compiler is down.
func (f *Front) Ready() bool { return true }

// Amend holds a revision back until the connections that it revokes are closed.
func (f *Front) Amend(report *pb.Report) {
	report.Revision = min(report.GetRevision(), f.enforced.Load())
	report.Problems = append(report.Problems, f.problems.List()...)
}

// Run works until ctx ends, and never fails.
func (f *Front) Run(ctx context.Context) error {
	defer f.transport.CloseIdleConnections()
	var prober sync.WaitGroup
	defer prober.Wait()
	prober.Go(func() { f.probeOutages(ctx) })
	for worker.Await(ctx, f.updates) {
		f.sweep(ctx)
	}
	return nil
}

// Track is the server's ConnState hook. A connection is listed before its first
// request is identified, so a revocation is seen by that check or by the next sweep.
func (f *Front) Track(conn net.Conn, phase http.ConnState) {
	secured, ok := conn.(*tls.Conn)
	if !ok {
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	switch {
	case phase == http.StateClosed || phase == http.StateHijacked:
		delete(f.conns, secured)
	case phase == http.StateActive && f.conns[secured] == nil:
		if session := secured.ConnectionState(); len(session.PeerCertificates) > 0 {
			f.conns[secured] = &session
		}
	}
}

// Observe notes whether an update may have ended someone's standing.
func (f *Front) Observe(update replica.Update) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if update.Revision < f.seen {
		f.enforced.Store(0) // After a restore, the new log may end before the old one did.
	}
	f.seen = update.Revision
	f.sweepDue = f.sweepDue || update.Touches(withdrawsTrust)
	flow.Wake(f.updates)
}

func withdrawsTrust(record *pb.Record) bool {
	return record.GetChain() != nil || record.GetIssuance().GetRevocation() != nil
}

// sweep enforces the updates so far.
func (f *Front) sweep(ctx context.Context) {
	f.mu.Lock()
	revision, due := f.seen, f.sweepDue
	f.sweepDue = false
	f.mu.Unlock()
	if due {
		f.Cut(ctx)
	}
	if ctx.Err() == nil {
		f.enforced.Store(revision)
		f.opts.OnChange()
	}
}

// Cut ends every connection that Identify no longer passes, busy or idle.
func (f *Front) Cut(ctx context.Context) {
	f.mu.Lock()
	conns := maps.Clone(f.conns)
	f.mu.Unlock()
	for conn, session := range conns {
		_, err := f.opts.Identify(ctx, session)
		if ctx.Err() != nil {
			return
		}
		if err != nil {
			cut(conn.NetConn())
			f.opts.Logger.Info("closed a connection", "client", conn.RemoteAddr().String(), "cause", err)
		}
	}
}

// cut works below TLS, whose farewell could block, and drops what the kernel has yet to send.
func cut(conn net.Conn) {
	if tcp, ok := conn.(interface{ SetLinger(int) error }); ok {
		_ = tcp.SetLinger(0)
	}
	_ = conn.Close()
}
