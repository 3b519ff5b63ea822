package finding

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

// The levels of findings.
const (
	Fault   = pb.Level_LEVEL_FAULT
	Warning = pb.Level_LEVEL_WARNING
	Unknown = pb.Level_LEVEL_UNKNOWN
)

// What a frontend's finding means for a decision that is not yet in force there.
const (
	// Delays has `revoke` name the finding as the cause, and wait on.
	Delays = pb.Hold_HOLD_DELAYS
	// Blocks has it name the finding and give up within seconds.
	Blocks = pb.Hold_HOLD_BLOCKS
)

// The codes that more than one package acts on.
const (
	// NotInForce is a decision that a frontend has yet to enforce. It is a warning
	// for the first seconds, in which that is usual, and then a fault.
	NotInForce = "not-in-force"
	// OtherHistory is a frontend that has followed changes which the authority lacks.
	OtherHistory = "frontend-history"
	// HandOver is a frontend that has yet to tell a restored authority what it remembers.
	HandOver = "restore-handover"
	// Forgotten is a frontend whose certificate a restore lost, so that it cannot tell.
	Forgotten = "restore-frontend"
)

// Pending is the check behind NotInForce, which the authority and a frontend both make.
var Pending = Check{Code: NotInForce, Level: Fault, Fix: "cure this frontend's other findings; if it has none, wait"}

// Check is one thing that can be wrong.
type Check struct {
	// Code is for scripts and alerts, so it never changes.
	Code  string
	Level pb.Level
	// Fix is for an error that has none from [errkind.WithFix].
	Fix  string
	Hold pb.Hold
}

// Found returns the finding that err amounts to.
func (c Check) Found(subject string, err error) *pb.HealthFinding {
	cause, fix := errkind.CauseAndFix(err)
	// One file name that is not UTF-8 would make the whole message unsendable.
	valid := func(text string) string { return strings.ToValidUTF8(text, "\uFFFD") }
	return &pb.HealthFinding{Code: c.Code, Subject: valid(subject), Level: c.Level, Cause: valid(cause), Fix: valid(cmp.Or(fix, c.Fix))}
}

// Foundf returns a finding with the check's own fix.
func (c Check) Foundf(subject, format string, args ...any) *pb.HealthFinding {
	return c.Found(subject, fmt.Errorf(format, args...))
}

// Problem returns what a frontend reports of err, which one of its parts has met.
func (c Check) Problem(part pb.ProblemKind, err error) *pb.Problem {
	found := c.Found("", err)
	return &pb.Problem{Kind: part, Text: Text(found), Finding: found, Hold: c.Hold}
}

// Text is a finding's cause and fix on one line.
func Text(f *pb.HealthFinding) string {
	return strings.TrimSuffix(f.GetCause()+"; "+f.GetFix(), "; ")
}

// Sort puts faults first and warnings last, and otherwise keeps the order.
func Sort(findings []*pb.HealthFinding) {
	order := []pb.Level{Fault, Unknown, Warning}
	slices.SortStableFunc(findings, func(a, b *pb.HealthFinding) int {
		return slices.Index(order, a.GetLevel()) - slices.Index(order, b.GetLevel())
	})
}

var unlistedCheck = Check{Code: "authority-version", Level: Unknown, Fix: "upgrade fleetpki there, and restart it"}

// Listed is false for an authority of an earlier release, whose empty list of findings says nothing.
func Listed(status *pb.StatusResponse) bool {
	return status.GetHostExpiry() != nil || len(status.GetFindings()) > 0
}

// Of returns the findings of a status. For an authority that lists none it returns
// one that says so, with what that authority does report, lest the fleet pass for healthy.
func Of(status *pb.StatusResponse) []*pb.HealthFinding {
	if Listed(status) {
		return status.GetFindings()
	}
	var reported []string
	for _, warning := range status.GetWarnings() {
		reported = append(reported, Text(&pb.HealthFinding{Cause: warning.GetCause(), Fix: warning.GetFix()}))
	}
	for _, frontend := range status.GetFrontends() {
		for _, problem := range frontend.GetReport().GetProblems() {
			reported = append(reported, frontend.GetName()+": "+problem.GetText())
		}
	}
	cause := "its release keeps no list of findings"
	if len(reported) > 0 {
		cause += "; it reports: " + strings.Join(reported, "; ")
	}
	return []*pb.HealthFinding{unlistedCheck.Foundf("authority", "%s", cause)}
}

// maxSkew is how far two clocks may differ.
const maxSkew = time.Minute

// Clock returns a fault if a clock is too far ahead of the authority's, or behind it, and otherwise nil.
func Clock(code, subject string, ahead time.Duration) *pb.HealthFinding {
	if ahead.Abs() <= maxSkew {
		return nil
	}
	side := "ahead of"
	if ahead < 0 {
		side = "behind"
	}
	check := Check{Code: code, Level: Fault, Fix: "run `timedatectl set-ntp true` on the machine whose clock is wrong"}
	return check.Foundf(subject, "its clock is %s %s the authority's", ahead.Abs().Round(time.Second), side)
}
