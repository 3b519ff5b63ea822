// Package doctor finds out why a host or a fleet cannot authenticate. It changes nothing.
package doctor

import (
	"cmp"
	"encoding/json"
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

// Finding is the result of one check.
type Finding struct {
	// Check is a stable name for scripts.
	Check string `json:"check"`
	// OK is false for a fault and for an unknown.
	OK bool `json:"ok"`
	// Cause says what is wrong, or for a check that passed, what was seen.
	Cause string `json:"cause"`
	// Fix is what cures it, with the commands to run.
	Fix string `json:"fix"`
	// Level may be left empty where OK says it all.
	Level Level `json:"level"`
	// Subject is the frontend or upstream that was checked, if it is not clear from Check.
	Subject string `json:"subject,omitempty"`
}

// Verdict is Level, or else what follows from OK.
func (f Finding) Verdict() Level {
	if f.OK {
		return cmp.Or(f.Level, LevelOK)
	}
	return cmp.Or(f.Level, LevelFault)
}

// MarshalJSON always writes a level.
func (f Finding) MarshalJSON() ([]byte, error) {
	type plain Finding
	f.Level = f.Verdict()
	return json.Marshal(plain(f))
}
