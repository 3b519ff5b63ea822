package authority

import (
	"context"
	"fmt"
	"math"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/version"
)

// The warnings come early, because agents must fetch a successor before the end.
const caWarning, crlWarning = 2 * year, year

// Status describes the authority, its CAs and its frontends.
func (a *Authority) Status(ctx context.Context, c Caller) (*pb.StatusResponse, error) {
	if err := c.require(pb.Role_ROLE_ADMIN); err != nil {
		return nil, err
	}
	trust := a.Trust()
	reply := &pb.StatusResponse{
		Version: version.String(), Time: timestamppb.New(a.now()),
		RootFingerprint: rootFingerprint(trust), Issuers: issuerStatuses(trust), Warnings: a.policyProblems(),
	}
	reply.Warnings = append(reply.Warnings, expiryWarnings(trust, a.now())...)
	err := a.db.View(ctx, func(v *state.View) error {
		reply.Revision, reply.Frontends = v.Head().Revision, a.frontendStatuses(v)
		reply.Warnings = append(reply.Warnings, a.lossWarnings(v, c, reply.GetFrontends())...)
		if !c.limited() {
			reply.Counts = counts(v)
		}
		return nil
	})
	return reply, err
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
			Revoked: uint32(min(max(list.Revoked, 0), math.MaxInt32)),
		}
		if list.Number != nil {
			status.CrlNumber = list.Number.String()
		}
		statuses = append(statuses, status)
	}
	return statuses
}

func expiryWarnings(trust *state.Trust, now time.Time) []string {
	var warnings []string
	for _, cert := range trust.Chain.Certificates() {
		id, name := ca.IssuerID(cert), cert.Subject.CommonName
		if cert.NotAfter.Sub(now) < caWarning {
			warnings = append(warnings, fmt.Sprintf("the CA %q ends on %s, and every certificate under it with it; run `fleetpki ca extend`", name, cert.NotAfter.Format(time.DateOnly)))
		}
		fix := "get a newer one from that CA, and run `fleetpki ca crl FILE`"
		if issuesLeaves(trust, id) {
			fix = "the authority's log says why it cannot sign a new one"
		} else if cert == trust.Chain.Root() {
			fix = "run `fleetpki ca extend` with the root's key, or `fleetpki ca crl FILE` with a newer one"
		}
		if end := trust.Lists[id].NextUpdate; !end.IsZero() && end.Sub(now) < crlWarning {
			warnings = append(warnings, fmt.Sprintf("the CRL of %q ends on %s, and agents that hold it stop then; %s", name, end.Format(time.DateOnly), fix))
		}
	}
	return warnings
}
