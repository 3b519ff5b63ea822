package proxy

import (
	"context"
	"crypto"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/fleetpki/fleetpki/proxy/internal/files"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/link/client"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/link/servercert"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/proxy/internal/replica"
	"github.com/fleetpki/fleetpki/proxy/internal/worker"
)

var renewalCheck = finding.Check{
	Code: "frontend-renewal", Level: finding.Fault,
	Fix: "see that its --dir can be written and that the authority can sign; if its certificate has ended, join again with a new token",
}

// credentials is the component that renews the frontend's own certificates: the
// one that it calls the authority with, and those that it shows to agents.
type credentials struct {
	worker.Env
	clock
	conn    *client.Client
	server  *servercert.Certificates
	replica *replica.Replica
	recheck chan struct{}
	// held is conn's certificate, for those who cannot wait for a renewal that hangs.
	held atomic.Pointer[x509.Certificate]

	mu      sync.Mutex
	checked bool
	failure error
}

func newCredentials(env worker.Env, clock clock, conn *client.Client, r *replica.Replica) *credentials {
	conn.UseCRLs(func() [][]byte {
		if trust := r.Trust(); trust != nil {
			return trust.OwnCRLs()
		}
		return nil
	})
	c := &credentials{
		Env: env, clock: clock, conn: conn, replica: r, recheck: make(chan struct{}, 1),
		server: servercert.Open(datadir.Dir(env.Dir).Listener(), func() servercert.Trust { return r.Trust().ForListener() }),
	}
	c.held.Store(conn.Certificate())
	return c
}

func (c *credentials) Observe(update replica.Update) {
	if update.Touches(concernsFrontends) {
		flow.Wake(c.recheck)
	}
}

// concernsFrontends leaves out new certificates, so that no renewal sets off another.
func concernsFrontends(record *pb.Record) bool {
	issuance := record.GetIssuance()
	return record.GetChain() != nil || issuance.GetRevocation() != nil && issuance.GetGrant().GetRole() == pb.Role_ROLE_FRONTEND
}

func (c *credentials) Ready() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.checked && c.server.Ready()
}

func (c *credentials) Amend(report *pb.Report) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.failure != nil {
		report.Problems = append(report.Problems, renewalCheck.Problem(pb.ProblemKind_PROBLEM_KIND_CREDENTIALS, fmt.Errorf("cannot renew its certificates: %w", c.failure)))
	}
}

func (c *credentials) Run(ctx context.Context) error {
	files.Loop(ctx, c.recheck, time.Minute, func(ctx context.Context) (time.Duration, bool) {
		if !c.replica.AwaitFresh(ctx) {
			return 0, false
		}
		err := c.renew(ctx)
		c.record(err)
		return min(c.renewEvery, lifetime(c.conn.Certificate())/10), err != nil
	}, c.replica.LinkChanged)
	return nil
}

func (c *credentials) record(err error) {
	defer c.OnChange()
	c.mu.Lock()
	defer c.mu.Unlock()
	if errkind.Of(err) == errkind.Unavailable {
		err = nil // The replica has told of the outage.
	}
	if err != nil && c.failure == nil {
		c.Logger.Error("cannot renew this frontend's certificates; trying again", "cause", err)
	}
	c.checked, c.failure = true, err
}

func (c *credentials) renew(ctx context.Context) error {
	now := c.now()
	// An expired certificate looks like an outage, so that is looked for even in one.
	if !c.replica.Link().Up() && !now.After(c.conn.Certificate().NotAfter) {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	grant := c.issuance(ctx, c.conn.Certificate()).GetGrant()
	source := servercert.Source{
		Certify: c.certify,
		Outdated: func(cert *x509.Certificate) bool {
			return c.issuance(ctx, cert).GetRevocation() != nil || grant != nil && !hasNames(cert, c.replica.Trust().ServerNames(grant))
		},
	}
	err := c.renewClient(ctx, now)
	if now.After(c.conn.Certificate().NotAfter) {
		return err // If the authority still answers, this clock is ahead, and would find each new certificate due as well.
	}
	return errors.Join(err, c.server.Refresh(ctx, source, now))
}

func (c *credentials) renewClient(ctx context.Context, now time.Time) error {
	trust := c.replica.Trust()
	if err := c.conn.UseChain(trust.Bundle.PEM, ca.IssuerID(trust.Issuers[0])); err != nil {
		return fmt.Errorf("store the CA bundle: %w", err)
	}
	renewed, err := c.conn.RenewIfDue(ctx, now)
	if renewed {
		c.held.Store(c.conn.Certificate())
		c.Logger.Info("renewed this frontend's certificate", "not_after", c.conn.Certificate().NotAfter)
	}
	return err
}

// issuance returns nil if the replica cannot tell, as for a certificate that is a moment old.
func (c *credentials) issuance(ctx context.Context, cert *x509.Certificate) (issuance *pb.Issuance) {
	trust := c.replica.Trust()
	_ = c.replica.View(ctx, func(v *state.View) error {
		issuance = trust.IssuanceOf(v, cert)
		return nil
	})
	return issuance
}

func (c *credentials) certify(ctx context.Context, key crypto.Signer) (*x509.Certificate, error) {
	csr, err := keyfile.Request(key)
	if err != nil {
		return nil, err
	}
	reply, err := c.Authority.CertifyListener(ctx, &pb.CertifyListenerRequest{Csr: csr})
	if err != nil {
		return nil, err
	}
	return x509.ParseCertificate(reply.GetCertificate())
}

// lifetime is how long a certificate was issued for.
func lifetime(cert *x509.Certificate) time.Duration {
	return max(cert.NotAfter.Sub(ca.SignedAt(cert.NotBefore)), time.Second)
}

// hasNames reports whether cert is for exactly these names.
func hasNames(cert *x509.Certificate, names ca.AltNames) bool {
	sorted := func(names ca.AltNames) []string { return slices.Sorted(slices.Values(names.Plain())) }
	return slices.Equal(sorted(ca.SubjectOf(cert).AltNames), sorted(names))
}
