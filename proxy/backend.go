package proxy

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/pem"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
	"google.golang.org/grpc"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/api/puppetapi"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/link/client"
	"github.com/fleetpki/fleetpki/internal/link/sighting"
	"github.com/fleetpki/fleetpki/internal/link/statement"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/proxy/internal/replica"
	"github.com/fleetpki/fleetpki/proxy/internal/worker"
)

// lookupTimeout is how long an agent waits for a fresher answer than the replica's.
const lookupTimeout = 2 * time.Second

// errOutage goes to unauthenticated clients, so it names neither addresses nor causes.
var errOutage = errkind.Unavailable.Errorf("this server cannot reach the certificate authority just now; try again shortly")

// puppetBackend is the CA as this frontend's agents see it.
type puppetBackend struct {
	*health
	authority pb.FrontendServiceClient
	// authorityHosts are where admins are sent.
	authorityHosts []string
	sightings      sighting.Log

	// stalled is set from a call that timed out until the authority answers
	// again. The stream takes far longer to notice that packets are being lost.
	stalled atomic.Bool
	stalls  chan struct{}
}

func newPuppetBackend(conn *client.Client, h *health) *puppetBackend {
	return &puppetBackend{health: h, authority: pb.NewFrontendServiceClient(conn), authorityHosts: conn.Hosts(), stalls: make(chan struct{}, 1)}
}

func (b *puppetBackend) Trust() *state.Trust { return b.replica.Trust() }

// Identify is for a request, and so counts as a sighting.
func (b *puppetBackend) Identify(ctx context.Context, conn *tls.ConnectionState) (state.Peer, error) {
	peer, err := b.recheck(ctx, conn)
	b.sightings.NotePeer(peer.Certificate, peer.Issuance)
	return peer, err
}

// recheck is Identify for a connection that may be idle.
func (b *puppetBackend) recheck(ctx context.Context, conn *tls.ConnectionState) (state.Peer, error) {
	if conn == nil || len(conn.PeerCertificates) == 0 {
		return state.Peer{}, nil
	}
	if b.membership.over() != nil {
		return state.Peer{}, errOutage
	}
	if err := b.blocks.Check(conn.PeerCertificates[0].Subject.CommonName); err != nil {
		return state.Peer{}, err
	}
	return b.replica.Identify(ctx, conn)
}

// Host asks the authority first, so that a rebuilt host never gets its old certificate.
func (b *puppetBackend) Host(ctx context.Context, name string) (host *pb.Host, err error) {
	reply, err := forward(ctx, b, lookupTimeout, b.authority.GetHost, &pb.GetHostRequest{Name: name})
	if kind := errkind.Of(err); err == nil || kind == errkind.NotFound || kind == errkind.Invalid {
		return reply.GetHost(), err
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
	_, err := forward(ctx, b, callTimeout, b.authority.Submit, &pb.SubmitRequest{Name: name, Csr: csr, Source: source})
	return err
}

func (b *puppetBackend) Renew(ctx context.Context, source string, der []byte) ([]byte, error) {
	reply, err := forward(ctx, b, callTimeout, b.authority.RenewHost, &pb.RenewHostRequest{Certificate: der, Source: source})
	return reply.GetCertificate(), err
}

func (b *puppetBackend) CheckIn(ctx context.Context, r *pb.CheckInRequest) (*pb.CheckInResponse, error) {
	said, err := statement.ReadCheckIn(r)
	if err = cmp.Or(err, b.blocks.Check(said.GetName())); err != nil {
		return nil, err
	}
	return forward(ctx, b, callTimeout, b.authority.CheckIn, r)
}

func (b *puppetBackend) EnrolMinion(ctx context.Context, r *pb.EnrolMinionRequest) (*pb.EnrolMinionResponse, error) {
	return forward(ctx, b, callTimeout, b.authority.EnrolMinion, r)
}

func (b *puppetBackend) Leave(ctx context.Context, r *pb.LeaveRequest) (*pb.LeaveResponse, error) {
	return forward(ctx, b, callTimeout, b.authority.Leave, r)
}

// AnswerOCSP asks the authority, since a frontend holds no signing key.
func (b *puppetBackend) AnswerOCSP(ctx context.Context, source string, request []byte) ([]byte, error) {
	reply, err := forward(ctx, b, callTimeout, b.authority.AnswerOCSP, &pb.AnswerOCSPRequest{Request: request, Source: source})
	return reply.GetResponse(), err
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

// Admin refuses everyone, since a frontend's word for who called must decide nothing.
func (b *puppetBackend) Admin(context.Context, state.Peer, string) (puppetapi.Admin, error) {
	return nil, errkind.Forbidden.Errorf("this server is the frontend %s and takes no administration; send it to the authority, %s (for `puppetserver ca`, set ca_server to that)",
		b.name, strings.Join(b.authorityHosts, " or "))
}

// forward makes a call for an agent, unless it is known to be hopeless.
func forward[Request, Reply any](ctx context.Context, b *puppetBackend, timeout time.Duration,
	call func(context.Context, *Request, ...grpc.CallOption) (*Reply, error), request *Request,
) (*Reply, error) {
	if b.replica.Link() == replica.Down || b.stalled.Load() {
		return nil, errOutage
	}
	began := time.Now()
	limited, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	reply, err := call(limited, request)
	switch errkind.Of(err) {
	case errkind.Unavailable:
		if time.Since(began) >= timeout && b.stalled.CompareAndSwap(false, true) {
			b.stalls <- struct{}{}
		}
		return nil, errOutage
	case errkind.Unauthenticated, errkind.Forbidden:
		// The frontend's standing is at fault, and a 403 would make the agent give up.
		return nil, errOutage
	default:
		return reply, err
	}
}

// probeStalls finds out when a stall is over, so that no agent has to.
func (b *puppetBackend) probeStalls(ctx context.Context) error {
	for worker.Await(ctx, b.stalls) {
		backoff := worker.Backoff{Max: maxRetryDelay}
		for !b.answers(ctx) {
			if !flow.Sleep(ctx, backoff.Next()) {
				return nil
			}
		}
		b.stalled.Store(false)
	}
	return nil
}

func (b *puppetBackend) answers(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	_, err := b.authority.GetHost(ctx, &pb.GetHostRequest{Name: b.name})
	return errkind.Of(err) != errkind.Unavailable
}

// Together these stay under the 256 streams of a connection to the authority.
const (
	maxLookups, maxRequests, maxEnrolments, maxOCSPQuestions = 64, 64, 64, 32
	maxWaitForSlot                                           = 20 * time.Second
)

// limitedBackend bounds the calls that anyone can make a frontend forward. They share
// its one connection with renewals and its own calls, which a flood must not hold up.
type limitedBackend struct {
	puppetapi.Backend
	// requests may have to wait for a policy program. enrolments never do: they have a token, or are Salt's.
	lookups, requests, enrolments, ocsp *semaphore.Weighted
}

func limit(backend puppetapi.Backend) limitedBackend {
	return limitedBackend{backend, semaphore.NewWeighted(maxLookups), semaphore.NewWeighted(maxRequests), semaphore.NewWeighted(maxEnrolments), semaphore.NewWeighted(maxOCSPQuestions)}
}

func inSlot[T any](ctx context.Context, slots *semaphore.Weighted, call func() (T, error)) (none T, _ error) {
	waiting, cancel := context.WithTimeout(ctx, maxWaitForSlot)
	defer cancel()
	if slots.Acquire(waiting, 1) != nil {
		return none, cmp.Or(ctx.Err(), errkind.Exhausted.Errorf("this server is busy with other requests from hosts that are not enrolled; try again shortly"))
	}
	defer slots.Release(1)
	return call()
}

func (l limitedBackend) Host(ctx context.Context, name string) (*pb.Host, error) {
	return inSlot(ctx, l.lookups, func() (*pb.Host, error) { return l.Backend.Host(ctx, name) })
}

func (l limitedBackend) Submit(ctx context.Context, source, name string, csr []byte) error {
	slots := l.requests
	if block, _ := pem.Decode(csr); block != nil && token.Shown(string(block.Bytes)) {
		slots = l.enrolments
	}
	_, err := inSlot(ctx, slots, func() (struct{}, error) { return struct{}{}, l.Backend.Submit(ctx, source, name, csr) })
	return err
}

func (l limitedBackend) EnrolMinion(ctx context.Context, r *pb.EnrolMinionRequest) (*pb.EnrolMinionResponse, error) {
	return inSlot(ctx, l.enrolments, func() (*pb.EnrolMinionResponse, error) { return l.Backend.EnrolMinion(ctx, r) })
}

func (l limitedBackend) CheckIn(ctx context.Context, r *pb.CheckInRequest) (*pb.CheckInResponse, error) {
	return inSlot(ctx, l.enrolments, func() (*pb.CheckInResponse, error) { return l.Backend.CheckIn(ctx, r) })
}

func (l limitedBackend) Leave(ctx context.Context, r *pb.LeaveRequest) (*pb.LeaveResponse, error) {
	return inSlot(ctx, l.enrolments, func() (*pb.LeaveResponse, error) { return l.Backend.Leave(ctx, r) })
}

func (l limitedBackend) AnswerOCSP(ctx context.Context, source string, request []byte) ([]byte, error) {
	return inSlot(ctx, l.ocsp, func() ([]byte, error) { return l.Backend.AnswerOCSP(ctx, source, request) })
}
