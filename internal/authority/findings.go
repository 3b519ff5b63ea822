package authority

import (
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/finding"
	"github.com/fleetpki/fleetpki/internal/state"
)

const (
	// usualDelay is how long a change may be on its way before that is a fault.
	usualDelay = 3 * time.Second
)

var warningChecks = map[pb.WarningKind]finding.Check{
	pb.WarningKind_WARNING_KIND_AUTOSIGN_ALL: {Code: "autosign-all", Level: finding.Warning},
	pb.WarningKind_WARNING_KIND_POLICY_FILE:  {Code: "policy-file", Level: finding.Fault},
	pb.WarningKind_WARNING_KIND_CA_EXPIRY:    {Code: "ca-expiry", Level: finding.Fault},
	pb.WarningKind_WARNING_KIND_CRL_EXPIRY:   {Code: "crl-expiry", Level: finding.Fault},
	pb.WarningKind_WARNING_KIND_LOSS:         {Code: "restore-loss", Level: finding.Fault},
}

var (
	unsignedCRLCheck = finding.Check{
		Code: "crl-unsigned", Level: finding.Fault,
		Fix: "the authority's log says why it cannot sign; once it can, run that `fleetpki revoke` again",
	}
	awayCheck   = finding.Check{Code: "frontend-connection", Level: finding.Fault}
	chainCheck  = finding.Check{Code: "frontend-chain", Level: finding.Fault}
	crlCheck    = finding.Check{Code: "frontend-crl", Level: finding.Fault}
	keysCheck   = finding.Check{Code: "frontend-keys", Level: finding.Fault}
	expiryCheck = finding.Check{Code: "frontend-expiry", Level: finding.Fault, Fix: "its log says why; if the CA ends then too, run `fleetpki ca extend`"}
	blindCheck  = finding.Check{Code: "frontend-version", Level: finding.Unknown, Fix: "upgrade fleetpki on that machine"}
)

// findingSources are the parts of this process, other than the authority, that can have findings.
type findingSources struct {
	mu      sync.Mutex
	sources []func() []*pb.HealthFinding
}

// AddFindings puts what source returns into every status, and tells the other
// authorities of it. The function is called often, so it must not block.
func (a *Authority) AddFindings(source func() []*pb.HealthFinding) {
	a.parts.mu.Lock()
	defer a.parts.mu.Unlock()
	a.parts.sources = append(a.parts.sources, source)
}

func (s *findingSources) findings() (findings []*pb.HealthFinding) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, source := range s.sources {
		for _, found := range source() {
			findings = append(findings, proto.CloneOf(found))
		}
	}
	return findings
}

func warningFindings(warnings []*pb.Warning) (findings []*pb.HealthFinding) {
	for _, w := range warnings {
		findings = append(findings, warningChecks[w.GetKind()].Found(commit.OwnSubject, errkind.WithFix(w.GetFix(), "%s", w.GetCause())))
	}
	return findings
}

// fleetFindings judges the CRLs and each frontend of a status.
func (a *Authority) fleetFindings(v *state.View, status *pb.StatusResponse) (findings []*pb.HealthFinding) {
	trust, now := a.Trust(), a.now()
	var listed uint64 // the last change before the newest CRL
	for _, issuer := range trust.Issuers {
		id := ca.IssuerID(issuer)
		listed = max(listed, trust.Lists[id].Revision)
		if last := v.LastRevocation(id); last > trust.Lists[id].Revision && now.Sub(v.TimeOf(last)) > usualDelay {
			findings = append(findings, unsignedCRLCheck.Foundf(commit.OwnSubject, "the CRL of %q lacks the revocation of change %d, so that is in force nowhere", issuer.Subject.CommonName, last))
		}
	}
	for _, frontend := range status.GetFrontends() {
		// The oldest change that it may lack. CRLs are not in the log, so they add nothing to its lag.
		oldest := min(status.GetRevision()-frontend.GetLag()+1, status.GetRevision())
		if frontend.GetReport().GetCrlGeneration() < trust.Generation && listed > 0 {
			oldest = min(oldest, listed)
		}
		findings = append(findings, frontendFindings(status, frontend, trust.Generation, now.Sub(v.TimeOf(oldest)))...)
	}
	return findings
}

// frontendFindings compares a frontend with the authority. If it lacks anything, it has done so for waited.
func frontendFindings(status *pb.StatusResponse, f *pb.FrontendStatus, generation uint64, waited time.Duration) (findings []*pb.HealthFinding) {
	name, report := f.GetName(), f.GetReport()
	if end := f.GetNotAfter(); !f.GetConnected() && end != nil && end.AsTime().Before(status.GetTime().AsTime()) {
		findings = append(findings, expiryCheck.Found(name, errkind.WithFix(
			"start it on an empty --dir with a new token, or if it is gone for good run `"+display.Shell("fleetpki", "revoke", "--kind", "frontend", name)+"`",
			"its certificate ended on %s, so it learns of no revocation", end.AsTime().Format(time.DateOnly))))
	} else if !f.GetConnected() && !turnedAway(report) {
		findings = append(findings, awayCheck.Found(name, errkind.WithFix(fixAway(name), "it is not connected, so it learns of no revocation")))
	}
	for _, problem := range report.GetProblems() {
		findings = append(findings, problem.GetFinding())
	}
	if !f.GetConnected() {
		return findings
	}
	lack, part := goal{revision: status.GetRevision(), generation: generation}.lack(f)
	if lack != "" {
		pending := finding.Pending.Foundf(name, "a decision is not yet in force there: %s", lack)
		if waited < usualDelay {
			pending.Level = finding.Warning
		}
		findings = append(findings, pending)
	}
	if onItsWay := part == pb.ProblemKind_PROBLEM_KIND_LOST_HISTORY && waited < usualDelay; !onItsWay && !slices.ContainsFunc(report.GetProblems(), isOfDisk) {
		findings = append(findings, differences(status, f)...)
	}
	if blind := blindFinding(f); blind != nil {
		findings = append(findings, blind)
	}
	if skewed := finding.Clock("frontend-clock", name, f.GetClockSkew().AsDuration()); skewed != nil {
		findings = append(findings, skewed)
	}
	if end := f.GetNotAfter().AsTime(); end.Sub(status.GetTime().AsTime()) < expiryHorizon {
		findings = append(findings, expiryCheck.Foundf(name, "its certificate ends on %s, and has not been renewed", end.Format(time.DateOnly)))
	}
	return findings
}

// blindFinding is nil unless a frontend keeps a Salt master's keys without observing that master.
func blindFinding(f *pb.FrontendStatus) *pb.HealthFinding {
	if report := f.GetReport(); report.GetSaltRevision() == 0 || report.GetSaltMaster() != nil {
		return nil
	}
	return blindCheck.Foundf(f.GetName(), "its release does not read the Salt master's event bus, so nobody knows whether that master runs or cuts minions off")
}

func differences(status *pb.StatusResponse, f *pb.FrontendStatus) (findings []*pb.HealthFinding) {
	for _, part := range []struct {
		same  bool
		check finding.Check
		what  string
	}{
		{f.GetSameChain(), chainCheck, "serves another CA bundle"},
		{f.GetSameCrls(), crlCheck, "serves other CRLs"},
		{f.GetSameKeys(), keysCheck, "holds other Salt keys"},
	} {
		if !part.same {
			findings = append(findings, part.check.Found(f.GetName(), errkind.WithFix(replicaFix(status, f.GetReport()), "it %s than the authority", part.what)))
		}
	}
	return findings
}

// replicaFix never has a replica destroyed that may be the only memory of what the authority lost.
func replicaFix(status *pb.StatusResponse, report *pb.Report) string {
	unsettled := slices.ContainsFunc(status.GetWarnings(), func(w *pb.Warning) bool { return w.GetKind() == pb.WarningKind_WARNING_KIND_LOSS })
	knowsMore := slices.ContainsFunc(report.GetProblems(), func(p *pb.Problem) bool { return p.GetKind() == pb.ProblemKind_PROBLEM_KIND_LOST_HISTORY })
	if report.GetRevision() > status.GetRevision() || unsettled || knowsMore {
		return "leave its --dir as it is, since it may hold the only record of revocations that the authority lost; read its log and `fleetpki settle`"
	}
	return "read its log; if it stays so, and the authority was neither restored nor put back from a copy, stop that frontend, move replica.db out of its --dir, and start it again"
}
