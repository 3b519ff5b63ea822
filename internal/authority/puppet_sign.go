package authority

import (
	"bytes"
	"cmp"
	"context"
	"runtime"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/signer"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
)

// signing is the work for one waiting request.
type signing struct {
	request []byte
	draft   signer.Unrecorded
	refusal error
}

// Sign issues certificates for waiting requests.
func (a *Authority) Sign(ctx context.Context, c Caller, r *pb.SignRequest) (*pb.Decision, error) {
	if err := checkSelection(c, r.GetSelection()); err != nil {
		return nil, err
	}
	if r.GetTtl() != nil && r.GetTtl().AsDuration() <= 0 {
		return nil, errkind.Invalid.Errorf("a certificate's lifetime must be positive")
	}
	signings, err := a.prepareSignings(ctx, c, r)
	if err != nil {
		return nil, err
	}
	return a.decide(ctx, c, r.GetSelection(), rules{pb.Kind_KIND_PUPPET: func(tx *state.Tx, target *pb.Target) verdict {
		return signings[target.GetName()].commit(tx, target)
	}})
}

// prepareSignings does the slow part on every core, outside the write lock.
func (a *Authority) prepareSignings(ctx context.Context, c Caller, r *pb.SignRequest) (map[string]*signing, error) {
	signings := map[string]*signing{}
	if err := a.db.View(ctx, func(v *state.View) error {
		for _, target := range r.GetSelection().GetTargets() {
			if host := v.Host(target.GetName()); host.GetRequest() != nil && fitsHost(target, host) {
				signings[target.GetName()] = &signing{request: host.GetRequest().GetDer()}
			}
		}
		return nil
	}); err != nil {
		return nil, err
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(runtime.GOMAXPROCS(0))
	for _, s := range signings {
		group.Go(func() (err error) {
			var request *ca.Request
			if request, s.refusal = a.approve(c, s.request, r.GetAllowAltNames()); s.refusal != nil || r.GetSelection().GetDryRun() {
				return nil //nolint:nilerr // A refusal is this request's outcome, and must not stop the others.
			}
			if err := ctx.Err(); err != nil {
				return err
			}
			if s.draft, err = a.signer.SignHost(request.Subject, a.lifetime(request.AutoRenew, r.GetTtl().AsDuration())); err != nil {
				return err
			}
			s.draft.Issuance.ChosenTtl = r.GetTtl()
			return nil
		})
	}
	return signings, group.Wait()
}

// approve checks that this admin may have a stored request signed.
func (a *Authority) approve(c Caller, der []byte, allowAltNames bool) (*ca.Request, error) {
	request, err := ca.DecodeRequest(der)
	if err != nil {
		return nil, err
	}
	if err := requireSubject(c, request.Subject); err != nil {
		return nil, err
	}
	policy := a.policy()
	policy.AltNames = policy.AltNames || allowAltNames
	if err := a.checkSignable(policy, request.Subject); err != nil {
		return nil, err
	}
	// Such a certificate could grant more than the admin itself has.
	if slices.ContainsFunc(request.Extensions, ca.Extension.IsAuthorization) || slices.Contains(a.settings().PuppetAdmins, request.Name) {
		return request, c.RequireFullAdmin()
	}
	return request, nil
}

// checkSignable holds a host against the CA's name constraints, which no admin can waive, and then against policy.
func (a *Authority) checkSignable(policy ca.Policy, s ca.Subject) error {
	trust := a.Trust()
	return cmp.Or(trust.Chain.CheckNames(trust.Issuers[0], s), policy.Check(s))
}

func requireSubject(c Caller, s ca.Subject) error {
	return c.RequireNames(namesOf(s)...)
}

// lifetime returns how long a host's certificate lasts. chosen is an admin's
// choice for this host, or zero. Being able to renew shortens nothing by itself:
// an agent that is switched off, or whose renewal cannot get through, would lapse.
func (a *Authority) lifetime(renews bool, chosen time.Duration) time.Duration {
	settings := a.settings()
	if limit := settings.RenewalTTL; limit > 0 && renews && !settings.NoRenewal {
		return min(limit, cmp.Or(chosen, limit))
	}
	return cmp.Or(chosen, settings.CertTTL)
}

// commit checks again, inside the write lock, that the request is the one that was signed.
func (s *signing) commit(tx *state.Tx, target *pb.Target) verdict {
	host := tx.Host(target.GetName())
	switch state.HostState(host) {
	case pb.State_STATE_UNSPECIFIED:
		return notFound
	case pb.State_STATE_REVOKED:
		return misses("the certificate of %s is revoked; run `fleetpki clean %[1]s` and let it ask again", host.GetName())
	case pb.State_STATE_SIGNED:
		if !fitsHost(target, host) {
			return wrongFingerprint(target, host)
		}
		return hostDone(false, host)
	}
	switch der := host.GetRequest().GetDer(); {
	case !fitsHost(target, host):
		return wrongFingerprint(target, host)
	case s == nil || !bytes.Equal(s.request, der):
		return misses("the request of %s changed while it was being signed; look at it again with `fleetpki show %[1]s`", host.GetName())
	case s.refusal != nil:
		return refused(s.refusal)
	case s.draft.Cert == nil: // a dry run signs nothing
		return hostDone(true, host)
	}
	digest := host.GetRequestDigest()
	if digest == nil {
		digest = digestOf(s.request)
	}
	s.draft.RecordHost(tx, digest, pb.Action_ACTION_SIGNED, "")
	return hostDone(true, tx.Host(host.GetName()))
}
