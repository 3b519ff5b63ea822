package authority

import (
	"bytes"
	"context"
	"crypto/sha256"
	"crypto/x509"
	"runtime"
	"slices"

	"golang.org/x/sync/errgroup"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/admission"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
)

// Host returns the request or certificate of a certname. Anyone may ask.
func (a *Authority) Host(ctx context.Context, name string) (*pb.Host, error) {
	host, err := a.db.Host(ctx, name)
	if err == nil && host == nil {
		return nil, errkind.NotFound.Errorf("%.300q has neither a request nor a certificate", name)
	}
	return host, err
}

// Submit takes a Puppet request in PEM from anyone. A name that is taken gives a Conflict.
func (a *Authority) Submit(ctx context.Context, c Caller, name string, csr []byte) error {
	slot, err := a.settings().Limiter.Enter(ctx, c, a.now())
	if err != nil {
		return err
	}
	defer slot.Release()
	request, err := admission.ReadRequest(name, csr)
	if err != nil {
		return a.commit.Refuse(ctx, c, pb.Kind_KIND_PUPPET, name, errkind.Invalid.Wrap(err))
	}
	return a.commit.NoteConflict(ctx, c, pb.Kind_KIND_PUPPET, name, a.gate.Submit(ctx, c, request, slot))
}

// Sign issues certificates for waiting requests.
func (a *Authority) Sign(ctx context.Context, c Caller, r *pb.SignRequest) (*pb.Decision, error) {
	selection := r.GetSelection()
	if err := checkSelection(c, selection); err != nil {
		return nil, err
	}
	facts := admission.Admin{Caller: c, AllowAltNames: r.GetAllowAltNames()}
	if ttl := r.GetTtl(); ttl != nil {
		if facts.Until = a.now().Add(ttl.AsDuration()); ttl.AsDuration() <= 0 {
			return nil, errkind.Invalid.Errorf("a certificate's lifetime must be positive")
		}
	}
	signings, err := state.Read(ctx, a.db, func(v *state.View) map[string]*signing { return waitingRequests(v, selection) })
	if err != nil {
		return nil, err
	}
	// The slow part runs on every core, outside the write lock.
	group, working := errgroup.WithContext(ctx)
	group.SetLimit(runtime.GOMAXPROCS(0))
	for _, s := range signings {
		s.dryRun = selection.GetDryRun()
		group.Go(func() error { return s.prepare(working, a.gate, facts) })
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	return a.admit(ctx, c, selection, rules{pb.Kind_KIND_PUPPET: func(tx *state.Tx, target *pb.Target) verdict {
		return signings[target.GetName()].commit(tx, target)
	}})
}

// signing is an admin's signature of one waiting request.
type signing struct {
	*admission.Signing
	host          *pb.Host
	named, dryRun bool
}

func waitingRequests(v *state.View, s *pb.Selection) map[string]*signing {
	signings := map[string]*signing{}
	for _, target := range s.GetTargets() {
		if host := v.Host(target.GetName()); host.GetRequest() != nil && fitsHost(target, host) {
			signings[target.GetName()] = &signing{host: host, named: !target.GetMatched()}
		}
	}
	return signings
}

func (s *signing) prepare(ctx context.Context, gate *admission.Gate, facts admission.Admin) error {
	der, digest := s.host.GetRequest().GetDer(), s.host.GetRequestDigest()
	request, err := ca.DecodeRequest(der)
	if err != nil {
		s.Signing = &admission.Signing{Decision: admission.Decision{Reason: err}}
		return nil //nolint:nilerr // That is this request's outcome, and must not stop the others.
	}
	if digest == nil {
		digest = digestOf(der)
	}
	facts.Named = s.named
	if s.Signing, err = gate.Prepare(ctx, admission.Requester(request, digest), facts); err != nil || s.dryRun {
		return err
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	return s.Sign()
}

// commit checks, inside the write lock, that the request is still the one that was signed.
func (s *signing) commit(tx *state.Tx, target *pb.Target) verdict {
	host := tx.Host(target.GetName())
	switch now := state.HostState(host); {
	case host == nil:
		return notFound
	case now == pb.State_STATE_REVOKED:
		return misses("the certificate of %s is revoked; run `fleetpki clean %[1]s` and let it ask again", host.GetName())
	case !fitsHost(target, host):
		return wrongFingerprint(target, host)
	case now == pb.State_STATE_SIGNED:
		return hostDone(false, host)
	case s == nil || !bytes.Equal(s.host.GetRequest().GetDer(), host.GetRequest().GetDer()):
		return misses("the request of %s changed while it was being signed; look at it again with `fleetpki show %[1]s`", host.GetName())
	}
	decision := s.Decision
	if !s.dryRun {
		decision = s.Commit(tx)
	}
	if decision.Reason != nil {
		return refused(decision.Reason)
	}
	return hostDone(true, tx.Host(host.GetName()))
}

// CertifyCompiler returns a host certificate under a frontend's own name, for the compiler beside it.
func (a *Authority) CertifyCompiler(ctx context.Context, c Caller, csr []byte) (*x509.Certificate, error) {
	if err := c.Require(pb.Role_ROLE_FRONTEND); err != nil {
		return nil, err
	}
	request, err := ca.ParseKeyRequest(csr)
	if err != nil {
		return nil, errkind.Invalid.Wrap(err)
	}
	name := c.Grant.GetName()
	decision, err := a.gate.Certify(ctx, c, admission.Host(ca.Subject{Name: name, PublicKey: request.PublicKey}), admission.Compiler{Frontend: c.Grant})
	return decision.Certificate, a.commit.NoteConflict(ctx, c, pb.Kind_KIND_PUPPET, name, err)
}

// PuppetAdmin returns the admin that a peer is on the Puppet CA API. Besides our
// own admins, that takes hosts with pp_cli_auth or a listed certname, as Puppet does.
func (a *Authority) PuppetAdmin(ctx context.Context, peer state.Peer, source string) (Caller, error) {
	c := commit.CallerOf(peer, source)
	if c.Role() == pb.Role_ROLE_ADMIN {
		return c, nil
	}
	if peer.Certificate == nil {
		return c, errkind.Forbidden.Errorf("this needs an admin's client certificate")
	}
	name := peer.Certificate.Subject.CommonName
	if !ca.SubjectOf(peer.Certificate).HasCLIAuth() && !slices.Contains(a.settings().PuppetAdmins, name) {
		return c, errkind.Forbidden.Errorf("%q is not an admin; use an admin's certificate, or list this certname with `fleetpki serve --puppet-admin`", name)
	}
	// Off the record, a certificate could not be revoked by name.
	if c.Role() != pb.Role_ROLE_AGENT {
		return c, errkind.Forbidden.Errorf("the certificate of %q is not on record as a host's, so it cannot act as an admin; enrol it again", name)
	}
	c.Grant = &pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: name}
	return c, a.db.View(ctx, func(v *state.View) error {
		// A revoked frontend counts too: whoever took it over still has the key.
		if v.HasIssued(pb.Role_ROLE_FRONTEND, name) {
			return errkind.Forbidden.Errorf("a frontend has joined as %s and can read that host's key, so the host cannot act as an admin; use a certificate from `fleetpki login`", name)
		}
		return nil
	})
}

// HostAs is Host for an admin, who may be limited to some names.
func (a *Authority) HostAs(ctx context.Context, c Caller, name string) (*pb.Host, error) {
	if err := c.RequireNames(name); err != nil {
		return nil, err
	}
	return a.Host(ctx, name)
}

// Hosts sends the hosts in some states, or all, a page at a time.
func (a *Authority) Hosts(ctx context.Context, c Caller, states []pb.State, send func([]*pb.Host) error) error {
	if err := c.Require(pb.Role_ROLE_ADMIN); err != nil {
		return err
	}
	// The next page is read while one is sent, so that a database's time does not add to that.
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	pages := make(chan []*pb.Host)
	var failure error
	go func() {
		defer close(pages)
		defer errkind.Recover(&failure)
		failure = eachPage(ctx, a.db, state.Range{States: states, Limit: listPage}, (*state.View).Hosts, (*pb.Host).GetName, c.Covers, func(page []*pb.Host) error {
			select {
			case pages <- page:
				return nil
			case <-ctx.Done():
				return ctx.Err()
			}
		})
	}()
	for page := range pages {
		if err := send(page); err != nil {
			return err
		}
	}
	return failure
}

func digestOf(der []byte) []byte {
	digest := sha256.Sum256(der)
	return digest[:]
}
