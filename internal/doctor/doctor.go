// Package doctor finds out why a host or a fleet cannot authenticate. It changes nothing.
package doctor

// Finding is the result of one check.
type Finding struct {
	// Check is a stable name for scripts.
	Check string `json:"check"`
	OK    bool   `json:"ok"`
	// Cause says what is wrong, or for a check that passed, what was seen.
	Cause string `json:"cause"`
	// Fix is what cures it, with the commands to run.
	Fix string `json:"fix"`
}
