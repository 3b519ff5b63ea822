package authority

import (
	"context"
	"crypto/x509"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/signer"
	"github.com/fleetpki/fleetpki/internal/state"
)

const maxDependentNames = 10_000

var holderRoles = []pb.Role{pb.Role_ROLE_AUTHORITY, pb.Role_ROLE_FRONTEND, pb.Role_ROLE_ADMIN, pb.Role_ROLE_AGENT}

// rotation is read off the chain, so that no record of it can disagree. The new
// issuer leads the bundle from its publication on, and signs once it is activated.
type rotation struct {
	stage    pb.Stage
	old, new *x509.Certificate
}

func rotationOf(trust *state.Trust) rotation {
	switch issuers := trust.Issuers; {
	case len(issuers) == 1:
		return rotation{stage: pb.Stage_STAGE_STEADY}
	case issuers[0] == trust.Chain.Certificates()[0]:
		return rotation{pb.Stage_STAGE_ACTIVATED, issuers[1], issuers[0]}
	default:
		return rotation{pb.Stage_STAGE_PUBLISHED, issuers[0], issuers[1]}
	}
}

func holdsRootKey(trust *state.Trust) bool {
	return signer.IssuesLeaves(trust, ca.IssuerID(trust.Chain.Root()))
}

// Chain returns the CA certificates.
func (a *Authority) Chain(ctx context.Context, c Caller) (*pb.Chain, error) {
	if err := c.Require(pb.Role_ROLE_ADMIN); err != nil {
		return nil, err
	}
	return state.Read(ctx, a.db, (*state.View).Chain)
}

// DescribeCA tells of the chain, and of what holds a rotation up.
func (a *Authority) DescribeCA(ctx context.Context, c Caller) (*pb.CADescription, error) {
	if err := c.Require(pb.Role_ROLE_ADMIN); err != nil {
		return nil, err
	}
	trust := a.Trust()
	r := rotationOf(trust)
	if r.new != nil && !slices.Contains(a.keyHealth.report().signsFor, ca.IssuerID(r.new)) {
		a.checkKeys(ctx) // It may have been published only a moment ago.
	}
	d := &pb.CADescription{
		Chain: chainRecord(trust.Bundle.PEM, trust.Issuers...), Issuers: issuerStatuses(trust),
		Stage: r.stage, Warnings: expiryWarnings(trust, a.now()),
	}
	d.Chain.Succession = rawCertificates(trust.Succession)
	if !holdsRootKey(trust) {
		d.RootCrl = trust.Lists[ca.IssuerID(trust.Chain.Root())].Raw
	}
	return d, a.db.View(ctx, func(v *state.View) error {
		if r.old != nil {
			d.Stragglers, d.Dependents = a.behindRotation(v, trust), a.dependents(v, c, r)
			d.Authorities = a.authoritiesBehind(v, r)
		}
		return nil
	})
}

// behindRotation returns the frontends that have yet to enforce a rotation's last step. Each
// step makes a generation of CRLs, which a frontend holds back while its compiler is due a reload.
func (a *Authority) behindRotation(v *state.View, trust *state.Trust) []*pb.Straggler {
	// The new issuer's CRL was signed just before the change that published it, or later.
	published := min(trust.Lists[ca.IssuerID(rotationOf(trust).new)].Revision+1, v.Head().Revision)
	var stragglers []*pb.Straggler
	for _, status := range a.frontendStatuses(v) {
		if straggler := (goal{published, trust.Generation, pb.Enforcement_ENFORCEMENT_CERTIFICATES}).straggler(status); straggler != nil {
			stragglers = append(stragglers, straggler)
		}
	}
	return stragglers
}

// dependents returns those that c may see of the holders that the old issuer's end would cut off.
func (a *Authority) dependents(v *state.View, c Caller, r rotation) []*pb.Dependents {
	oldID, newID := ca.IssuerID(r.old), ca.IssuerID(r.new)
	var all []*pb.Dependents
	for _, role := range holderRoles {
		if c.Limited() && role != pb.Role_ROLE_AGENT {
			continue
		}
		d := &pb.Dependents{Role: role}
		for name := range v.HoldersUnder(role, oldID) {
			if !c.Covers(name) || !hangsOn(v.LiveCertificates(role, name, a.now()), oldID, newID) {
				continue
			}
			if d.Count++; d.GetCount() <= maxDependentNames {
				d.Names = append(d.Names, name)
			}
		}
		if d.GetCount() > 0 {
			all = append(all, d)
		}
	}
	return all
}

// hangsOn reports whether a holder calls, or answers, with the old issuer's certificates alone.
func hangsOn(live []*pb.Issuance, oldID, newID string) bool {
	has := func(id string, listener bool) bool {
		return slices.ContainsFunc(live, func(i *pb.Issuance) bool { return i.GetIssuerId() == id && i.GetListener() == listener })
	}
	return has(oldID, false) && !has(newID, false) || has(oldID, true) && !has(newID, true)
}
