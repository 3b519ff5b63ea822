package proxy

import (
	"context"
	"crypto/tls"
	"strings"
	"sync/atomic"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/api/puppetapi"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/client"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/proxy/internal/replica"
	"github.com/fleetpki/fleetpki/proxy/internal/worker"
)

// lookupTimeout is how long an agent waits for a fresher answer than the replica's.
const lookupTimeout = 2 * time.Second

// errOutage is for strangers, so it names neither addresses nor causes.
var errOutage = errkind.Unavailable.Errorf("this server cannot reach the certificate authority just now; try again shortly")

// puppetBackend is the CA as this frontend's agents see it.
type puppetBackend struct {
	*health
	authority pb.FrontendServiceClient
	// authorityHosts are where admins are sent.
	authorityHosts []string

	// stalled is set from a call that timed out until the authority answers
	// again. The stream takes far longer to notice that packets are being lost.
	stalled atomic.Bool
	stalls  chan struct{}
}

func newPuppetBackend(conn *client.Client, h *health) *puppetBackend {
	return &puppetBackend{health: h, authority: pb.NewFrontendServiceClient(conn), authorityHosts: conn.Hosts(), stalls: make(chan struct{}, 1)}
}

func (b *puppetBackend) Trust() *state.Trust { return b.replica.Trust() }

func (b *puppetBackend) Identify(ctx context.Context, conn *tls.ConnectionState) (state.Peer, error) {
	if conn == nil || len(conn.PeerCertificates) == 0 {
		return state.Peer{}, nil
	}
	return b.replica.Identify(ctx, conn)
}

// Host asks the authority first, so that a rebuilt host never gets its old certificate.
func (b *puppetBackend) Host(ctx context.Context, name string) (host *pb.Host, err error) {
	err = b.forward(ctx, lookupTimeout, func(ctx context.Context) error {
		reply, err := b.authority.GetHost(ctx, &pb.GetHostRequest{Name: name})
		host = reply.GetHost()
		return err
	})
	if kind := errkind.Of(err); err == nil || kind == errkind.NotFound || kind == errkind.Invalid {
		return host, err
	}
	err = b.replica.View(ctx, func(v *state.View) error {
		if host = v.Host(name); host == nil {
			return errOutage
		}
		return nil
	})
	return host, err
}

func (b *puppetBackend) Submit(ctx context.Context, source, name string, csr []byte) error {
	return b.forward(ctx, callTimeout, func(ctx context.Context) error {
		_, err := b.authority.Submit(ctx, &pb.SubmitRequest{Name: name, Csr: csr, Source: source})
		return err
	})
}

func (b *puppetBackend) Renew(ctx context.Context, source string, der []byte) (renewed []byte, err error) {
	err = b.forward(ctx, callTimeout, func(ctx context.Context) error {
		reply, err := b.authority.RenewHost(ctx, &pb.RenewHostRequest{Certificate: der, Source: source})
		renewed = reply.GetCertificate()
		return err
	})
	return renewed, err
}

// Admin refuses everyone, since a frontend's word for who called must decide nothing.
func (b *puppetBackend) Admin(context.Context, state.Peer, string) (puppetapi.Admin, error) {
	return nil, errkind.Forbidden.Errorf("this server is the frontend %s and takes no administration; send it to the authority, %s (for `puppetserver ca`, set ca_server to that)",
		b.name, strings.Join(b.authorityHosts, " or "))
}

// forward makes a call for an agent, unless it is known to be hopeless.
func (b *puppetBackend) forward(ctx context.Context, timeout time.Duration, call func(context.Context) error) error {
	if b.replica.Link() == replica.Down || b.stalled.Load() {
		return errOutage
	}
	began := time.Now()
	limited, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	err := call(limited)
	switch errkind.Of(err) {
	case errkind.Unavailable:
		if time.Since(began) >= timeout && b.stalled.CompareAndSwap(false, true) {
			b.stalls <- struct{}{}
		}
		return errOutage
	case errkind.Unauthenticated, errkind.Forbidden:
		// The frontend's standing is at fault, and a 403 would make the agent give up.
		return errOutage
	default:
		return err
	}
}

// probeStalls finds out when a stall is over, so that no agent has to.
func (b *puppetBackend) probeStalls(ctx context.Context) error {
	for {
		select {
		case <-b.stalls:
		case <-ctx.Done():
			return nil
		}
		backoff := worker.Backoff{Max: maxRetryDelay}
		for !b.answers(ctx) {
			if !worker.Sleep(ctx, backoff.Next()) {
				return nil
			}
		}
		b.stalled.Store(false)
	}
}

func (b *puppetBackend) answers(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	_, err := b.authority.GetHost(ctx, &pb.GetHostRequest{Name: b.name})
	return errkind.Of(err) != errkind.Unavailable
}

func (b *puppetBackend) EnrolMinion(ctx context.Context, r *pb.EnrolMinionRequest) (reply *pb.EnrolMinionResponse, err error) {
	err = b.forward(ctx, callTimeout, func(ctx context.Context) (err error) {
		reply, err = b.authority.EnrolMinion(ctx, r)
		return err
	})
	return reply, err
}

func (b *puppetBackend) MasterSigning(ctx context.Context) (signing *pb.MasterSigning, err error) {
	err = b.replica.View(ctx, func(v *state.View) error {
		signing = v.SigningForMinions(time.Now())
		return nil
	})
	return signing, err
}

func (b *puppetBackend) SoleMaster(ctx context.Context) (master *pb.Master, err error) {
	err = b.replica.View(ctx, func(v *state.View) error {
		master = v.SoleMaster(time.Now())
		return nil
	})
	return master, err
}

// AnswerOCSP asks the authority, since a frontend holds no signing key.
func (b *puppetBackend) AnswerOCSP(ctx context.Context, source string, request []byte) (response []byte, err error) {
	err = b.forward(ctx, callTimeout, func(ctx context.Context) error {
		reply, err := b.authority.AnswerOCSP(ctx, &pb.AnswerOCSPRequest{Request: request, Source: source})
		response = reply.GetResponse()
		return err
	})
	return response, err
}

// Together these stay well under the 256 streams of a connection to the authority.
const (
	maxLookups, maxEnrolments, maxOCSPQuestions = 64, 96, 32
	maxWaitForTurn                              = 20 * time.Second
)

// turnTaker bounds the calls that anyone can make a frontend forward. They share
// its one connection with renewals and its own calls, which a flood must not hold up.
type turnTaker struct {
	puppetapi.Backend
	lookups, enrolments, ocsp chan struct{}
}

func takingTurns(backend puppetapi.Backend) turnTaker {
	return turnTaker{backend, make(chan struct{}, maxLookups), make(chan struct{}, maxEnrolments), make(chan struct{}, maxOCSPQuestions)}
}

func inTurn[T any](ctx context.Context, turns chan struct{}, call func() (T, error)) (none T, _ error) {
	select {
	case turns <- struct{}{}:
		defer func() { <-turns }()
		return call()
	case <-time.After(maxWaitForTurn):
		return none, errkind.Exhausted.Errorf("this server is busy with other requests from hosts that are not enrolled; try again shortly")
	case <-ctx.Done():
		return none, ctx.Err()
	}
}

func (t turnTaker) Host(ctx context.Context, name string) (*pb.Host, error) {
	return inTurn(ctx, t.lookups, func() (*pb.Host, error) { return t.Backend.Host(ctx, name) })
}

func (t turnTaker) Submit(ctx context.Context, source, name string, csr []byte) error {
	_, err := inTurn(ctx, t.enrolments, func() (struct{}, error) { return struct{}{}, t.Backend.Submit(ctx, source, name, csr) })
	return err
}

func (t turnTaker) EnrolMinion(ctx context.Context, r *pb.EnrolMinionRequest) (*pb.EnrolMinionResponse, error) {
	return inTurn(ctx, t.enrolments, func() (*pb.EnrolMinionResponse, error) { return t.Backend.EnrolMinion(ctx, r) })
}

func (t turnTaker) AnswerOCSP(ctx context.Context, source string, request []byte) ([]byte, error) {
	return inTurn(ctx, t.ocsp, func() ([]byte, error) { return t.Backend.AnswerOCSP(ctx, source, request) })
}
