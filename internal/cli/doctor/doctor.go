// Package doctor finds out why a host or a fleet cannot authenticate. It changes nothing.
package doctor

import "strings"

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
