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
	"github.com/fleetpki/fleetpki/proxy/internal/retry"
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
		backoff := retry.Backoff{Max: maxRetryDelay}
		for !b.answers(ctx) {
			if !retry.Sleep(ctx, backoff.Next()) {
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
