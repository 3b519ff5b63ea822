package feed

import (
	"bytes"
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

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
	// ExpiryHorizon is how soon a certificate must end for that to be a fault. Agents renew 30 days ahead.
	ExpiryHorizon = 21 * 24 * time.Hour
)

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

var (
	forgottenCheck = finding.Check{Code: finding.Forgotten, Level: finding.Fault, Hold: finding.Blocks}
	unheardCheck   = finding.Check{Code: finding.HandOver, Level: finding.Unknown}
)

var postdatedFrontendCheck = finding.Check{Code: "frontend-postdated", Level: finding.Fault, Hold: finding.Blocks}

// Statuses describes every frontend that may be serving, connected or not.
func (f *Feed) Statuses(v *state.View) []*pb.FrontendStatus {
	var statuses []*pb.FrontendStatus
	head, keys := v.Head().Revision, v.KeysDigest()
	bundle, crls := f.db.Trust().Bundle.Digest(), f.db.Trust().CRLs.Digest()
	names := slices.Concat(v.Holders(pb.Role_ROLE_FRONTEND), v.ForgottenFrontends())
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		issued, forgotten := v.IssuedTo(pb.Role_ROLE_FRONTEND, name), v.LostCertificates(pb.Role_ROLE_FRONTEND, name)
		lapsed := lapsedCertificate(issued, f.clock.Now())
		live := slices.DeleteFunc(slices.Clone(issued), func(i *pb.Issuance) bool { return !state.IsLive(i, f.clock.Now()) })
		if lapsed == nil && len(forgotten) == 0 && len(live) == 0 {
			continue
		}
		status := f.board.status(name)
		explainRestore(v, status, forgotten)
		status.NotAfter, status.Pool = lapsed.GetNotAfter(), state.LastCalling(issued).GetGrant().GetPool()
		enforced := status.GetReport().GetRevision()
		if report := status.GetReport(); report != nil && report.SaltRevision != nil {
			enforced = min(enforced, report.GetSaltRevision())
		}
		status.Lag = head - min(head, enforced)
		status.SameChain = bytes.Equal(status.GetReport().GetBundleDigest(), bundle)
		status.SameCrls = bytes.Equal(status.GetReport().GetCrlsDigest(), crls)
		status.SameKeys = bytes.Equal(status.GetReport().GetKeysDigest(), keys)
		var start time.Time
		for _, issuance := range live {
			if !issuance.GetListener() && issuance.GetNotAfter().AsTime().After(status.GetNotAfter().AsTime()) {
				start, status.NotAfter = issuance.GetNotBefore().AsTime(), issuance.GetNotAfter()
			}
		}
		if status.GetConnected() {
			status.LastSeen = timestamppb.New(f.clock.Now())
		} else if f.clock.Now().Before(start) && f.clock.Failure() == nil {
			explainAbsence(status, postdatedFrontendCheck.Problem(pb.ProblemKind_PROBLEM_KIND_CREDENTIALS, errkind.WithFix(fixRejoin(name),
				"its certificate was issued while the clock was ahead and is valid only from %s, so it learns of no revocation", start.Format(time.DateOnly))))
		}
		statuses = append(statuses, status)
	}
	return statuses
}

// lapsedCertificate returns the last certificate of a frontend that let it end. Such a
// frontend cannot call, but may still be serving its master stale keys and CRLs. So it
// counts as away until an admin revokes it, it joins again, or it is taken out of its pool.
func lapsedCertificate(issued []*pb.Issuance, now time.Time) *pb.Issuance {
	last := state.LastCalling(issued)
	if last.GetRevocation() != nil || state.IsLive(last, now) {
		return nil
	}
	return last
}

// explainRestore adds to a frontend's report what the restore has to do with its absence.
func explainRestore(v *state.View, status *pb.FrontendStatus, forgotten []*pb.Loss) {
	var problem *pb.Problem
	name := status.GetName()
	switch {
	case status.GetConnected() && !slices.ContainsFunc(forgotten, func(loss *pb.Loss) bool { return loss.GetCertificate() != nil }):
		return
	case len(forgotten) > 0:
		cause := "its certificate is newer than the backup that the authority was restored from"
		if issuer := forgotten[0].GetIssuance().GetIssuerId(); !slices.Contains(v.Chain().GetIssuerIds(), issuer) {
			cause = "its certificate comes from a CA whose rotation the restore undid"
		}
		problem = forgottenCheck.Problem(pb.ProblemKind_PROBLEM_KIND_LOST_HISTORY, errkind.WithFix(fixRejoin(name),
			"%s, so it learns of no revocation, and those that only it remembers are missing", cause))
		// A report with another certificate is an old one, or that of the machine which it replaced.
		status.Connected, status.Report = false, nil
	case !v.HandedOver(name):
		problem = unheardCheck.Problem(pb.ProblemKind_PROBLEM_KIND_LOST_HISTORY, errkind.WithFix(
			"see that it runs and read its log, which says so if the restore undid its certificate or a rotation; "+orRevoke(name),
			"it has not been heard since the restore, so revocations that only it remembers are missing"))
	default:
		return
	}
	explainAbsence(status, problem)
}

// explainAbsence adds a problem that a frontend cannot report by itself.
func explainAbsence(status *pb.FrontendStatus, problem *pb.Problem) {
	if status.GetReport() == nil {
		status.Report = &pb.Report{}
	}
	problem.Finding.Subject = status.GetName()
	status.Report.Problems = append(status.Report.Problems, problem)
}

func fixRejoin(name string) string {
	return fmt.Sprintf(
		"make it a token with `%s` and any --alt-name or --salt-master that it had, remove only frontend/ from its --dir, and start it with that token; %s",
		display.Shell("fleetpki", "token", "create", "--role", "frontend", "--replace", "--name", name), orRevoke(name))
}

// orRevoke ends the fix for a frontend that is away.
func orRevoke(name string) string {
	return "or if it is gone for good run `" + display.Shell("fleetpki", "revoke", "--kind", "frontend", name) + "`"
}

// Findings judges the CRLs and each frontend of a status.
func (f *Feed) Findings(v *state.View, status *pb.StatusResponse) (findings []*pb.HealthFinding) {
	trust, now := f.db.Trust(), f.clock.Now()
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
		waited := now.Sub(v.TimeOf(oldest))
		// A short CRL is signed again many times a day, and each is then newer than any change.
		if frontend.GetLag() == 0 && trust.Lists[ca.IssuerID(trust.Issuers[0])].TTL > 0 {
			waited = min(waited, now.Sub(trust.CRLs.Since))
		}
		findings = append(findings, frontendFindings(status, frontend, trust.Generation, waited)...)
	}
	return findings
}

// frontendFindings compares a frontend with the authority. If it lacks anything, it has done so for waited.
func frontendFindings(status *pb.StatusResponse, f *pb.FrontendStatus, generation uint64, waited time.Duration) (findings []*pb.HealthFinding) {
	name, report := f.GetName(), f.GetReport()
	if end := f.GetNotAfter(); !f.GetConnected() && end != nil && end.AsTime().Before(status.GetTime().AsTime()) && f.GetPool() == nil {
		findings = append(findings, expiryCheck.Found(name, errkind.WithFix(fixRejoin(name),
			"its certificate ended on %s, so it learns of no revocation", end.AsTime().Format(time.DateOnly))))
	} else if !f.GetConnected() && !turnedAway(report) {
		findings = append(findings, awayCheck.Found(name, errkind.WithFix(fixAway(f), "it is not connected, so it learns of no revocation")))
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
	horizon, layout := ExpiryHorizon, time.DateOnly
	if pool := f.GetPool(); pool != nil {
		horizon, layout = pool.GetCertTtl().AsDuration()/4, time.RFC3339
	}
	if end := f.GetNotAfter().AsTime(); end.Sub(status.GetTime().AsTime()) < horizon {
		findings = append(findings, expiryCheck.Foundf(name, "its certificate ends on %s, and has not been renewed", end.Format(layout)))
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
