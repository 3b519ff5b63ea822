package feed

import (
	"context"
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/state"
)

// Await sends the frontends that have yet to enforce a revision, whenever that
// changes, and returns after sending none.
func (f *Feed) Await(ctx context.Context, c commit.Caller, r *pb.AwaitRequest, send func(*pb.AwaitResponse) error) error {
	if err := c.RequireReader(); err != nil {
		return err
	}
	f.AwaitRedials(ctx)
	wanted := goal{revision: r.GetRevision(), by: r.GetEnforcement()}
	// salt-key promises only that the files have had the change, and waits even if no key matches.
	wanted.now = wanted.by != pb.Enforcement_ENFORCEMENT_SALT_FILES
	if wanted.needsCRLs() {
		if err := f.signer.RefreshCRLs(ctx); err != nil {
			return err
		}
		wanted.generation = f.db.Trust().Generation
	}
	for sent := (*pb.AwaitResponse)(nil); ; {
		reported, revoked, began := f.board.changed.Next(), f.db.Revoked(), time.Now()
		next, err := state.Read(ctx, f.db, func(v *state.View) *pb.AwaitResponse {
			progress := f.progress(v, wanted)
			if len(progress.GetStragglers()) == 0 {
				progress.Blocks = f.Blocks(v, c)
			}
			return progress
		})
		if err != nil {
			return err
		}
		if !proto.Equal(next, sent) {
			if err := send(next); err != nil || len(next.GetStragglers()) == 0 {
				return err
			}
			sent = next
		}
		if err := f.awaitNews(ctx, wanted, next.GetStragglers(), reported, revoked, min(lookPause*time.Since(began), time.Second)); err != nil {
			return err
		}
	}
}

// lookPause is how many times as long as a look at all frontends took Await lets news gather before the next.
const lookPause = 10

// awaitNews returns once the stragglers have all reported the goal, or a pause after anything else has changed.
// A look at every frontend for each report would cost the square of their number.
func (f *Feed) awaitNews(ctx context.Context, wanted goal, stragglers []*pb.Straggler, reported, revoked <-chan struct{}, pause time.Duration) error {
	var paused <-chan time.Time
	for len(stragglers) > 0 {
		select {
		case <-reported:
		case <-revoked:
		case <-paused:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
		if reported, revoked = f.board.changed.Next(), nil; paused == nil {
			paused = time.After(pause)
		}
		for len(stragglers) > 0 && wanted.straggler(f.board.status(stragglers[0].GetName())) == nil {
			stragglers = stragglers[1:]
		}
	}
	return nil
}

// Stragglers returns the frontends that have yet to enforce the certificates of a revision and a generation of CRLs.
func (f *Feed) Stragglers(v *state.View, revision, generation uint64) []*pb.Straggler {
	return f.progress(v, goal{revision: revision, generation: generation, by: pb.Enforcement_ENFORCEMENT_CERTIFICATES}).GetStragglers()
}

func (f *Feed) progress(v *state.View, wanted goal) *pb.AwaitResponse {
	reply := &pb.AwaitResponse{}
	for _, status := range slices.DeleteFunc(f.Statuses(v), wanted.spares) {
		reply.Frontends++
		if straggler := wanted.straggler(status); straggler != nil {
			reply.Stragglers = append(reply.Stragglers, straggler)
		} else {
			reply.InForce = append(reply.InForce, status.GetName())
		}
	}
	return reply
}

// AwaitRedials waits, at the first start after a restore, until frontends that the backup lacks have had time to call.
func (f *Feed) AwaitRedials(ctx context.Context) {
	select {
	case <-time.After(time.Until(f.redialed)):
	case <-ctx.Done():
	}
}

// goal is how far a frontend, and the masters beside it, must have come.
type goal struct {
	// generation is that of the CRLs, or zero if they do not matter.
	revision, generation uint64
	by                   pb.Enforcement
	// now means that the last report of a frontend that is away does not do, since nobody has watched its master's files since.
	now bool
}

func (g goal) needsCRLs() bool {
	return g.by != pb.Enforcement_ENFORCEMENT_SALT_KEYS && g.by != pb.Enforcement_ENFORCEMENT_SALT_FILES
}

func (g goal) needsSessionKey() bool {
	return g.by != pb.Enforcement_ENFORCEMENT_CERTIFICATES && g.by != pb.Enforcement_ENFORCEMENT_SALT_FILES
}

// spares reports whether only Salt masters count, and a frontend has said that it has none.
func (g goal) spares(status *pb.FrontendStatus) bool {
	report := status.GetReport()
	return g.by == pb.Enforcement_ENFORCEMENT_SALT_FILES && report.GetRevision() > 0 && report.SaltRevision == nil
}

// lack says what a frontend is missing, and which of its parts that is up to. It is empty if nothing is.
func (g goal) lack(status *pb.FrontendStatus) (what string, part pb.ProblemKind) {
	switch report := status.GetReport(); {
	case report == nil || report.GetRevision() < g.revision:
		return "it has not received the change", pb.ProblemKind_PROBLEM_KIND_LOST_HISTORY
	case report.GetCrlGeneration() < g.generation && !status.GetSameCrls():
		return "it does not serve the new CRL yet", pb.ProblemKind_PROBLEM_KIND_LOST_HISTORY
	case report.GetCrlGeneration() < g.generation:
		return "the new CRL is not yet in force on its compiler", pb.ProblemKind_PROBLEM_KIND_PUPPET_MIRROR
	case g.now && !status.GetConnected():
		return "it is not connected", pb.ProblemKind_PROBLEM_KIND_LOST_HISTORY
	case report.SaltRevision == nil || report.GetSaltRevision() >= g.revision || g.by == pb.Enforcement_ENFORCEMENT_CERTIFICATES:
		return "", 0
	case report.GetSaltFilesRevision() < g.revision:
		return "the change has not reached its Salt master", pb.ProblemKind_PROBLEM_KIND_SALT_MIRROR
	case g.by != pb.Enforcement_ENFORCEMENT_SALT_FILES:
		return "its Salt master has not changed its session key", pb.ProblemKind_PROBLEM_KIND_SALT_MASTER
	default:
		return "", 0
	}
}

// straggler is nil for a frontend that has reached the goal. Its reason holds
// those of the frontend's problems that explain the delay, with their fixes.
func (g goal) straggler(status *pb.FrontendStatus) *pb.Straggler {
	what, part := g.lack(status)
	if what == "" {
		// An earlier release reports only that the master removed its dropfile, which does not prove a new session key.
		if blind := blindFinding(status); blind != nil && g.needsSessionKey() {
			return &pb.Straggler{Name: status.GetName(), Reason: finding.Text(blind), Blocked: true}
		}
		return nil
	}
	s := &pb.Straggler{Name: status.GetName(), Reason: what}
	for _, problem := range status.GetReport().GetProblems() {
		if (problem.GetKind() == part || isOfDisk(problem)) && problem.GetHold() != pb.Hold_HOLD_UNSPECIFIED {
			s.Reason += "; " + problem.GetText()
			s.Blocked = s.GetBlocked() || problem.GetHold() == finding.Blocks
		}
	}
	if s.GetReason() == what && part == pb.ProblemKind_PROBLEM_KIND_SALT_MASTER {
		s.Reason += ", so a minion that is connected still gets jobs; a master looks for its dropfile once per loop_interval"
	}
	if !status.GetConnected() && !turnedAway(status.GetReport()) {
		s.Reason, s.Blocked = fmt.Sprintf("it is not connected; %s", fixAway(status)), true
	}
	return s
}

// isOfDisk reports whether a problem keeps a frontend from taking in anything at all.
func isOfDisk(p *pb.Problem) bool { return p.GetKind() == pb.ProblemKind_PROBLEM_KIND_DISK }

// turnedAway reports whether a frontend is not connected because of its history or a restore. Starting it would not help.
func turnedAway(report *pb.Report) bool {
	return slices.ContainsFunc(report.GetProblems(), func(p *pb.Problem) bool {
		return slices.Contains([]string{finding.OtherHistory, finding.Forgotten, postdatedFrontendCheck.Code}, p.GetFinding().GetCode())
	})
}

func fixAway(status *pb.FrontendStatus) string {
	frontend := status.GetName()
	if status.GetPool() != nil {
		return fmt.Sprintf("it leaves its pool when its certificate ends, at %s; before that, start `fleetpki frontend` there, or if it is gone with its master and compiler run `%s`",
			status.GetNotAfter().AsTime().Format(time.RFC3339), display.Shell("fleetpki", "clean", "--kind", "frontend", frontend))
	}
	return "start `fleetpki frontend` there and read its log, " + orRevoke(frontend)
}
