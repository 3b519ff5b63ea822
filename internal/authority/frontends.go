package authority

import (
	"bytes"
	"regexp"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/state"
)

const maxProblems = 20

// untypedCheck stands in where a frontend gave a problem no proper code.
var (
	untypedCheck = finding.Check{Code: "frontend-problem", Level: finding.Fault, Fix: "read the log on that machine"}
	properCode   = regexp.MustCompile(`^[a-z][a-z0-9-]{0,39}$`)
)

// Attach counts a frontend as connected until detach is called.
func (a *Authority) Attach(c Caller) (detach func()) {
	count := func(n int) {
		a.frontends.update(c.Grant.GetName(), func(row *frontendRow) {
			row.streams, row.source, row.lastSeen = row.streams+n, c.Source, timestamppb.New(a.now())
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
	vetReport(c.Grant.GetName(), report)
	a.frontends.update(c.Grant.GetName(), func(row *frontendRow) {
		row.report, row.lastSeen = report, timestamppb.New(a.now())
		if report.GetTime() != nil {
			row.skew = durationpb.New(report.GetTime().AsTime().Sub(a.now()))
		}
	})
}

// vetReport bounds what a frontend says, and makes every finding one about that
// frontend. Codes become labels of metrics, so they are not free text.
func vetReport(frontend string, report *pb.Report) {
	if len(report.GetLosses()) > 0 {
		report.Problems = slices.Insert(report.GetProblems(), 0, handOverCheck.Problem(pb.ProblemKind_PROBLEM_KIND_LOST_HISTORY, errOldHoldover))
		report.Losses, report.MoreLosses = nil, 0
	}
	report.Version, report.Problems = commit.Clip(report.GetVersion(), 100), report.GetProblems()[:min(len(report.GetProblems()), maxProblems)]
	if master := report.GetSaltMaster(); master != nil {
		master.Id, master.Version = commit.Clip(master.GetId(), 300), commit.Clip(master.GetVersion(), 100)
	}
	for _, problem := range report.GetProblems() {
		problem.Text = commit.Clip(problem.GetText(), 2000)
		f := problem.GetFinding()
		if !properCode.MatchString(f.GetCode()) {
			f, problem.Hold = untypedCheck.Foundf(frontend, "%s", problem.GetText()), finding.Delays
		}
		if f.GetLevel() != finding.Warning && f.GetLevel() != finding.Unknown {
			f.Level = finding.Fault
		}
		f.Subject, f.Cause, f.Fix = frontend, commit.Clip(f.GetCause(), 1000), commit.Clip(f.GetFix(), 1000)
		problem.Finding = f
	}
}

var postdatedFrontendCheck = finding.Check{Code: "frontend-postdated", Level: finding.Fault, Hold: finding.Blocks}

func (a *Authority) frontendStatuses(v *state.View) []*pb.FrontendStatus {
	var statuses []*pb.FrontendStatus
	head, keys := v.Head().Revision, v.KeysDigest()
	bundle, crls := a.Trust().Bundle.Digest(), a.Trust().CRLs.Digest()
	names := slices.Concat(v.Holders(pb.Role_ROLE_FRONTEND), v.ForgottenFrontends())
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		lapsed, forgotten := lapsedCertificate(v, name, a.now()), v.LostCertificates(pb.Role_ROLE_FRONTEND, name)
		if lapsed == nil && len(forgotten) == 0 && !a.isMember(v, pb.Role_ROLE_FRONTEND, name) {
			continue
		}
		status := a.frontends.status(name)
		explainRestore(v, status, forgotten)
		status.NotAfter = lapsed.GetNotAfter()
		enforced := status.GetReport().GetRevision()
		if report := status.GetReport(); report != nil && report.SaltRevision != nil {
			enforced = min(enforced, report.GetSaltRevision())
		}
		status.Lag = head - min(head, enforced)
		status.SameChain = bytes.Equal(status.GetReport().GetBundleDigest(), bundle)
		status.SameCrls = bytes.Equal(status.GetReport().GetCrlsDigest(), crls)
		status.SameKeys = bytes.Equal(status.GetReport().GetKeysDigest(), keys)
		var start time.Time
		for _, issuance := range v.LiveCertificates(pb.Role_ROLE_FRONTEND, name, a.now()) {
			if !issuance.GetListener() && issuance.GetNotAfter().AsTime().After(status.GetNotAfter().AsTime()) {
				start, status.NotAfter = issuance.GetNotBefore().AsTime(), issuance.GetNotAfter()
			}
		}
		if status.GetConnected() {
			status.LastSeen = timestamppb.New(a.now())
		} else if a.now().Before(start) && a.clock.Failure() == nil {
			explainAbsence(status, postdatedFrontendCheck.Problem(pb.ProblemKind_PROBLEM_KIND_CREDENTIALS, errkind.WithFix(fixRejoin(name),
				"its certificate was issued while the clock was ahead and is valid only from %s, so it learns of no revocation", start.Format(time.DateOnly))))
		}
		statuses = append(statuses, status)
	}
	return statuses
}
