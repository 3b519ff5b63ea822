package doctor

import (
	"fmt"
	"slices"
	"strings"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/display"
)

const (
	// ExpiryHorizon is short of the 30 days at which agents renew of their own accord.
	ExpiryHorizon = 21 * 24 * time.Hour
	maxSkew       = time.Minute
	maxNamed      = 10
	fixClock      = "run `timedatectl set-ntp true` on the machine whose clock is wrong"
)

// Fleet is what the authority says of itself and its frontends.
type Fleet struct {
	Status *pb.StatusResponse
	// Now is this machine's time when Status came.
	Now time.Time
	// Expiring names the hosts whose certificates end within ExpiryHorizon.
	Expiring []string
}

// Settled reports whether no connected frontend is still taking in a change.
func Settled(status *pb.StatusResponse) bool {
	return !slices.ContainsFunc(status.GetFrontends(), func(f *pb.FrontendStatus) bool {
		return f.GetConnected() && (!f.GetSameChain() || !f.GetSameCrls() || !f.GetSameKeys())
	})
}

// Findings checks the authority, and compares each frontend with it.
func (f Fleet) Findings() []Finding {
	findings := f.authorityFindings()
	for _, frontend := range f.Status.GetFrontends() {
		faults := f.frontendFaults(frontend)
		if len(faults) == 0 {
			faults = []Finding{{Check: "frontend", OK: true, Cause: display.Name(frontend.GetName()) + " has the authority's chain, CRLs, keys and time"}}
		}
		findings = append(findings, faults...)
	}
	return findings
}

func (f Fleet) authorityFindings() []Finding {
	findings := []Finding{{Check: "authority", OK: true, Cause: fmt.Sprintf("it answers, at change %d", f.Status.GetRevision())}}
	for _, warning := range f.Status.GetWarnings() {
		// That is the operator's choice, and no fault.
		chosen := warning.GetKind() == pb.WarningKind_WARNING_KIND_AUTOSIGN_ALL
		findings = append(findings, Finding{Check: "authority", OK: chosen, Cause: warning.GetCause(), Fix: warning.GetFix()})
	}
	if skew := f.Now.Sub(f.Status.GetTime().AsTime()); skew.Abs() > maxSkew {
		findings = append(findings, Finding{Check: "clock", Cause: "this machine's clock is " + describeSkew(skew), Fix: fixClock})
	}
	hosts := Finding{Check: "host-expiry", OK: true, Cause: "no host's certificate ends within three weeks"}
	if n := len(f.Expiring); n > 0 {
		hosts.OK, hosts.Cause = false, fmt.Sprintf("certificates end within three weeks: %d, such as %s", n, display.Names(f.Expiring[:min(n, maxNamed)]))
		hosts.Fix = "`fleetpki list --expiring 21d` shows them; `fleetpki clean NAME` those that are gone, and enrol the others again with `fleetpki token create --role agent --name NAME --replace`"
	}
	return append(findings, hosts)
}

func (f Fleet) frontendFaults(frontend *pb.FrontendStatus) []Finding {
	name := display.Name(frontend.GetName())
	var faults []Finding
	for _, problem := range frontend.GetReport().GetProblems() {
		faults = append(faults, problemFinding(name, problem))
	}
	if !frontend.GetConnected() {
		return append(faults, Finding{
			Check: "frontend-connection", Cause: name + " is not connected, so it learns of no revocation",
			Fix: "start `fleetpki frontend` there and read its log; if it is gone for good, run `" + display.Shell("fleetpki", "revoke", "--kind", "frontend", frontend.GetName()) + "`",
		})
	}
	fixReplica := f.replicaFix(frontend)
	for _, part := range []struct {
		same        bool
		check, what string
	}{
		{frontend.GetSameChain(), "frontend-chain", "serves another CA bundle"},
		{frontend.GetSameCrls(), "frontend-crl", "serves other CRLs"},
		{frontend.GetSameKeys(), "frontend-keys", "holds other Salt keys"},
	} {
		if !part.same {
			faults = append(faults, Finding{Check: part.check, Cause: fmt.Sprintf("%s %s than the authority, and is %d changes behind", name, part.what, frontend.GetLag()), Fix: fixReplica})
		}
	}
	if skew := frontend.GetClockSkew().AsDuration(); skew.Abs() > maxSkew {
		faults = append(faults, Finding{Check: "frontend-clock", Cause: "the clock of " + name + " is " + describeSkew(skew), Fix: fixClock})
	}
	if end := frontend.GetNotAfter().AsTime(); end.Sub(f.Status.GetTime().AsTime()) < ExpiryHorizon {
		faults = append(faults, Finding{
			Check: "frontend-expiry", Cause: fmt.Sprintf("the certificate of %s ends on %s, and has not been renewed", name, end.Format(time.DateOnly)),
			Fix: "its log says why; if the CA ends then too, run `fleetpki ca extend`",
		})
	}
	return faults
}

// replicaFix never has a replica destroyed: it may be the only memory of what the authority lost.
func (f Fleet) replicaFix(frontend *pb.FrontendStatus) string {
	report := frontend.GetReport()
	unsettled := slices.ContainsFunc(f.Status.GetWarnings(), func(w *pb.Warning) bool { return w.GetKind() == pb.WarningKind_WARNING_KIND_LOSS })
	knowsMore := slices.ContainsFunc(report.GetProblems(), func(p *pb.Problem) bool { return p.GetKind() == pb.ProblemKind_PROBLEM_KIND_LOST_HISTORY })
	if report.GetRevision() > f.Status.GetRevision() || unsettled || knowsMore {
		return "leave its --dir as it is, since it may hold the only record of revocations that the authority lost; read its log and `fleetpki settle`"
	}
	return "read its log; if it stays so, and the authority was neither restored nor put back from a copy, stop that frontend, move replica.db out of its --dir, and start it again"
}

// problemFinding splits a frontend's error, which reads "cause; fix" if it knows a fix.
func problemFinding(frontend string, problem *pb.Problem) Finding {
	cause, fix, found := strings.Cut(problem.GetText(), "; ")
	if !found {
		fix = "read the log on that machine"
	}
	return Finding{Check: "frontend-problem", Cause: frontend + ": " + cause, Fix: fix}
}

func describeSkew(skew time.Duration) string {
	if skew < 0 {
		return skew.Abs().Round(time.Second).String() + " behind the authority's"
	}
	return skew.Round(time.Second).String() + " ahead of the authority's"
}
