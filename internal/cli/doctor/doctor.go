package doctor

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/link/finding"
)

// Level is the verdict of a check.
type Level string

// The levels. Only the first two let the doctor exit 0.
const (
	LevelOK      Level = "ok"
	LevelWarning Level = "warning"
	LevelFault   Level = "fault"
	// LevelUnknown is for a check that applies but could not run.
	LevelUnknown Level = "unknown"
)

// Finding is the result of one check. [Level.Found] makes one.
type Finding struct {
	// Check is a stable name for scripts.
	Check string `json:"check"`
	// OK is false for a fault and for an unknown.
	OK bool `json:"ok"`
	// Cause says what is wrong, or for a check that passed, what was seen.
	Cause string `json:"cause"`
	// Fix is what cures it, with the commands to run.
	Fix   string `json:"fix"`
	Level Level  `json:"level"`
	// Subject is the frontend or upstream that was checked, if it is not clear from Check.
	Subject string `json:"subject,omitempty"`
}

// Found returns a finding of this level. The fix is given line by line.
func (l Level) Found(check, cause string, fix ...string) Finding {
	return Finding{Check: check, OK: l == LevelOK || l == LevelWarning, Level: l, Cause: cause, Fix: strings.Join(fix, "\n")}
}

func (f Finding) about(subject string) Finding {
	f.Subject = subject
	return f
}

// CaughtUp reports whether no connected frontend is still taking in a change.
func CaughtUp(status *pb.StatusResponse) bool {
	return !slices.ContainsFunc(status.GetFindings(), func(f *pb.HealthFinding) bool {
		return f.GetCode() == finding.NotInForce && f.GetLevel() == finding.Warning
	})
}

// Fleet returns the authority's findings, and says what was seen where there are
// none. now is this machine's time when the status came.
func Fleet(status *pb.StatusResponse, now time.Time) []Finding {
	findings := []Finding{LevelOK.Found("authority", fmt.Sprintf("it answers, at change %d", status.GetRevision()))}
	found := finding.Of(status)
	if skewed := finding.Clock("clock", "this machine", now.Sub(status.GetTime().AsTime())); skewed != nil {
		found = append(slices.Clip(found), skewed)
	}
	if !finding.Listed(status) {
		return append(findings, Verdicts(found...)...)
	}
	if hosts := status.GetHostExpiry(); hosts != nil && hosts.GetEnding()+hosts.GetEnded() == 0 {
		findings = append(findings, LevelOK.Found("host-expiry", "no host's certificate has ended, or is overdue for renewal"))
	}
	for _, frontend := range status.GetFrontends() {
		if !slices.ContainsFunc(found, func(f *pb.HealthFinding) bool { return f.GetSubject() == frontend.GetName() }) {
			findings = append(findings, LevelOK.Found("frontend", "it has the authority's chain, CRLs, keys and time"+masterRuns(frontend.GetReport())).about(frontend.GetName()))
		}
	}
	return append(findings, Verdicts(found...)...)
}

// Frontend returns the findings of a frontend that was asked on its own machine.
func Frontend(own *pb.OwnStatus) []Finding {
	if len(own.GetFindings()) > 0 {
		return Verdicts(own.GetFindings()...)
	}
	cause := fmt.Sprintf("it follows the authority, at change %d%s", own.GetReport().GetRevision(), masterRuns(own.GetReport()))
	return []Finding{LevelOK.Found("frontend", cause).about(own.GetName())}
}

// Unproven returns what a frontend has yet to see of its Salt master. The frontend
// itself keeps quiet about that for a while, since every master takes time to start.
func Unproven(own *pb.OwnStatus) (findings []Finding) {
	master := own.GetReport().GetSaltMaster()
	lacks := func(code, cause string) {
		if master.GetAlive() && !slices.ContainsFunc(own.GetFindings(), func(f *pb.HealthFinding) bool { return f.GetCode() == code }) {
			findings = append(findings, LevelUnknown.Found(code, cause, "wait longer, or read the master's log and restart salt-master").about(own.GetName()))
		}
	}
	if master.GetUnanswered() {
		lacks("salt-master-busy", "the Salt master has yet to answer a request")
	}
	if master.GetWithoutEngine() {
		lacks("salt-extension-down", "the Salt master does not yet run this version of the extension")
	}
	return findings
}

func masterRuns(report *pb.Report) string {
	if master := report.GetSaltMaster(); master.GetAlive() {
		return ", and the Salt master " + display.Name(master.GetId()) + " runs"
	}
	return ""
}

// Verdicts returns findings as the doctor prints them.
func Verdicts(found ...*pb.HealthFinding) (findings []Finding) {
	for _, f := range found {
		level := cmp.Or(Level(display.Word(f.GetLevel())), LevelFault)
		findings = append(findings, level.Found(f.GetCode(), f.GetCause(), f.GetFix()).about(f.GetSubject()))
	}
	return findings
}
