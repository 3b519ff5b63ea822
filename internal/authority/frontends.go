package authority

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/state"
)

const maxProblems = 20

// Attach counts a frontend as connected until detach is called.
func (a *Authority) Attach(c Caller) (detach func()) {
	count := func(n int) {
		a.frontends.update(c.grant.GetName(), func(row *frontendRow) {
			row.streams, row.source, row.lastSeen = row.streams+n, c.source, timestamppb.New(a.now())
		})
	}
	count(1)
	return func() { count(-1) }
}

// Report takes a frontend's word for how far it has got.
func (a *Authority) Report(c Caller, report *pb.Report) {
	if report == nil {
		return
	}
	report.Version, report.Problems = clip(report.GetVersion(), 100), report.GetProblems()[:min(len(report.GetProblems()), maxProblems)]
	for i, problem := range report.GetProblems() {
		report.Problems[i] = clip(problem, 1000)
	}
	a.frontends.update(c.grant.GetName(), func(row *frontendRow) {
		row.report, row.lastSeen = report, timestamppb.New(a.now())
		if report.GetTime() != nil {
			row.skew = durationpb.New(report.GetTime().AsTime().Sub(a.now()))
		}
	})
}

func (a *Authority) frontendStatuses(v *state.View) []*pb.FrontendStatus {
	var statuses []*pb.FrontendStatus
	head, keys := v.Head().Revision, v.KeysDigest()
	bundle, crls := a.Trust().Bundle.Digest(), a.Trust().CRLs.Digest()
	for _, name := range a.liveMembers(v, pb.Role_ROLE_FRONTEND) {
		status := a.frontends.status(name)
		enforced := status.GetReport().GetRevision()
		if report := status.GetReport(); report != nil && report.SaltRevision != nil {
			enforced = min(enforced, report.GetSaltRevision())
		}
		status.Lag = head - min(head, enforced)
		status.SameChain = bytes.Equal(status.GetReport().GetBundleDigest(), bundle)
		status.SameCrls = bytes.Equal(status.GetReport().GetCrlsDigest(), crls)
		status.SameKeys = bytes.Equal(status.GetReport().GetKeysDigest(), keys)
		for _, issuance := range liveCertificates(v, pb.Role_ROLE_FRONTEND, name, a.now()) {
			if !issuance.GetListener() && issuance.GetNotAfter().AsTime().After(status.GetNotAfter().AsTime()) {
				status.NotAfter = issuance.GetNotAfter()
			}
		}
		if status.GetConnected() {
			status.LastSeen = timestamppb.New(a.now())
		}
		statuses = append(statuses, status)
	}
	return statuses
}

// Await sends the frontends that have yet to enforce a revision, whenever that
// changes, and returns after sending none.
func (a *Authority) Await(ctx context.Context, c Caller, revision uint64, send func(*pb.AwaitResponse) error) error {
	if err := c.require(pb.Role_ROLE_ADMIN); err != nil {
		return err
	}
	if err := a.refreshCRLs(ctx); err != nil {
		return err
	}
	generation := a.Trust().Generation
	for sent := (*pb.AwaitResponse)(nil); ; {
		reported, revoked := a.frontends.changed.Next(), a.db.Revoked()
		statuses, err := state.Read(ctx, a.db, a.frontendStatuses)
		if err != nil {
			return err
		}
		next := &pb.AwaitResponse{}
		for _, status := range statuses {
			next.Frontends++
			if reason := whyBehind(status, revision, generation); reason != "" {
				next.Stragglers = append(next.Stragglers, &pb.Straggler{Name: status.GetName(), Reason: reason})
			}
		}
		if !proto.Equal(next, sent) {
			if err := send(next); err != nil || len(next.GetStragglers()) == 0 {
				return err
			}
			sent = next
		}
		select {
		case <-reported:
		case <-revoked:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// whyBehind is empty for a frontend that has enforced a revision and its CRLs.
func whyBehind(status *pb.FrontendStatus, revision, generation uint64) string {
	var reason string
	switch report := status.GetReport(); {
	case report == nil || report.GetRevision() < revision:
		reason = "it has not received the change"
	case report.GetCrlGeneration() < generation:
		reason = "it has not installed the new CRL"
	case report.SaltRevision != nil && report.GetSaltRevision() < revision:
		reason = "its Salt master has not enforced the change; a master looks for its dropfile once per loop_interval"
	default:
		return ""
	}
	if !status.GetConnected() {
		return fmt.Sprintf("it is not connected; start it, or if it is gone for good run `fleetpki revoke --kind frontend %s`", status.GetName())
	}
	return strings.Join(slices.Concat([]string{reason}, status.GetReport().GetProblems()), "; ")
}
