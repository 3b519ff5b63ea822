// Package puppetfront stands in front of a Puppet compiler: it ends the agents' TLS,
// vouches for them in headers, and cuts off those that are revoked. The compiler
// believes those headers, so the two speak mutual TLS and it admits nobody else.
package puppetfront

import (
	"context"
	"crypto"
	"crypto/tls"
	"log/slog"
	"net/http"
	"net/url"
	"sync"
	"sync/atomic"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/proxy/internal/problem"
)

// Options say where the compiler is, and how to tell who may reach it.
type Options struct {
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
	// Revision is where the replica stands before the first update.
	Revision uint64
	Logger   *slog.Logger
	// OnChange is called whenever Amend would give another answer.
	OnChange func()
}

// Front is safe for concurrent use.
type Front struct {
	opts             Options
	transport        *http.Transport
	problems         *problem.Board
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
		opts: opts, problems: problem.NewBoard(pb.ProblemKind_PROBLEM_KIND_PUPPET_FRONT, opts.Logger, opts.OnChange),
		updates: make(chan struct{}, 1), outages: make(chan struct{}, 1),
		conns: map[*tls.Conn]*tls.ConnectionState{},
	}
	f.enforced.Store(opts.Revision)
	f.transport = f.newTransport()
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
	for {
		select {
		case <-f.updates:
			f.sweep(ctx)
		case <-ctx.Done():
			return nil
		}
	}
}
