package authority

import (
	"context"
	"slices"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/version"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/state"
)

// Status describes the authority, its CAs and its frontends.
func (a *Authority) Status(ctx context.Context, c Caller) (*pb.StatusResponse, error) {
	if err := c.Require(pb.Role_ROLE_ADMIN); err != nil {
		return nil, err
	}
	a.awaitRedials(ctx)
	a.disk.Probe(ctx)
	trust := a.Trust()
	reply := &pb.StatusResponse{
		Version: version.String(), Time: timestamppb.New(a.now()),
		RootFingerprint: trust.RootFingerprint(), Issuers: issuerStatuses(trust), Warnings: a.settings().Warnings(),
	}
	reply.Warnings = append(reply.Warnings, expiryWarnings(trust, a.now())...)
	counted, findings := a.hostFindings(ctx, c)
	reply.HostExpiry = counted
	err := a.db.View(ctx, func(v *state.View) error {
		reply.Revision, reply.Frontends = v.Head().Revision, a.frontendStatuses(v)
		reply.Warnings = append(reply.Warnings, a.lossWarnings(v, c)...)
		if c.Limited() {
			hideDrift(reply.GetFrontends())
		} else {
			reply.Counts = counts(v)
		}
		reply.Findings = slices.Concat(warningFindings(reply.GetWarnings()), a.caFindings(trust), frontendNameFindings(v, trust, a.now()),
			a.parts.findings(), a.peerFindings(v), a.fleetFindings(v, reply), findings)
		return nil
	})
	finding.Sort(reply.GetFindings())
	return reply, err
}

// hideDrift words anew the problems that name a minion, which may be outside a limited admin's patterns.
func hideDrift(frontends []*pb.FrontendStatus) {
	for _, frontend := range frontends {
		for _, problem := range frontend.GetReport().GetProblems() {
			if found := problem.GetFinding(); problem.GetKind() == pb.ProblemKind_PROBLEM_KIND_DRIFT {
				found.Cause, found.Fix = "a file there was set aside or put back", "ask an admin without limits, who sees which"
				problem.Text = finding.Text(found)
			}
		}
	}
}

func counts(v *state.View) []*pb.Count {
	var all []*pb.Count
	for _, kind := range hostKinds(pb.Kind_KIND_UNSPECIFIED) {
		for _, s := range statesOfKind[kind] {
			all = append(all, &pb.Count{Kind: kind, State: s, Names: v.Count(s)})
		}
	}
	return all
}

func issuerStatuses(trust *state.Trust) []*pb.IssuerStatus {
	var statuses []*pb.IssuerStatus
	for _, cert := range trust.Chain.Certificates() {
		id := ca.IssuerID(cert)
		list := trust.Lists[id]
		status := &pb.IssuerStatus{
			Id: id, Subject: cert.Subject.CommonName, KeyType: string(ca.KeyTypeOf(cert.PublicKey)),
			Root: id == ca.IssuerID(trust.Chain.Root()), Active: cert == trust.Issuers[0],
			NotAfter: timestamppb.New(cert.NotAfter), CrlNextUpdate: timestamppb.New(list.NextUpdate),
			Revoked: uint32(list.Revoked), //nolint:gosec // The length of a list that fits in memory.
		}
		if list.Number != nil {
			status.CrlNumber = list.Number.String()
		}
		statuses = append(statuses, status)
	}
	return statuses
}
