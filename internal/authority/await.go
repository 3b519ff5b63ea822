package authority

import (
	"context"
	"fmt"

	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/state"
)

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
// It adds those of the frontend's problems that can explain the delay.
func whyBehind(status *pb.FrontendStatus, revision, generation uint64) string {
	var reason string
	var obstacle pb.ProblemKind
	switch report := status.GetReport(); {
	case report == nil || report.GetRevision() < revision:
		reason, obstacle = "it has not received the change", pb.ProblemKind_PROBLEM_KIND_LOST_HISTORY
	case report.GetCrlGeneration() < generation && !status.GetSameCrls():
		reason, obstacle = "it does not serve the new CRL yet", pb.ProblemKind_PROBLEM_KIND_LOST_HISTORY
	case report.GetCrlGeneration() < generation:
		reason, obstacle = "the new CRL is not yet in force on its compiler", pb.ProblemKind_PROBLEM_KIND_PUPPET_MIRROR
	case report.SaltRevision != nil && report.GetSaltRevision() < revision:
		reason, obstacle = "its Salt master has not enforced the change; a master looks for its dropfile once per loop_interval", pb.ProblemKind_PROBLEM_KIND_SALT_MIRROR
	default:
		return ""
	}
	if !status.GetConnected() {
		return fmt.Sprintf("it is not connected; start it, or if it is gone for good run `fleetpki revoke --kind frontend %s`", status.GetName())
	}
	for _, problem := range status.GetReport().GetProblems() {
		if problem.GetKind() == obstacle {
			reason += "; " + problem.GetText()
		}
	}
	return reason
}
