// Package finding makes the records that say what is wrong with a fleet. Each process finds
// its own, frontends report theirs to the authority, and the authority's one list is what
// status, doctor, the metrics and the console show.
//
// # Adding a finding
//
// Declare a [Check] beside the code that can see the fault, with Code and Level in this
// order:
//
//	var diskCheck = finding.Check{Code: "authority-disk", Level: finding.Fault, Fix: "free some space"}
//
// A Fault is wrong, Unknown could not be checked, and a Warning was chosen or will pass. An
// error from errkind.WithFix brings a fix that replaces the check's. Then report it:
//
//   - In the authority, write a func() []*pb.HealthFinding that returns [Check.Found] or
//     [Check.Foundf] while the fault lasts, and register it with Authority.AddFindings. It
//     runs for each status, so it must not block. Other authorities list its findings too.
//   - In a frontend, call Set(check, err) on the component's worker.Board after each
//     attempt; a nil error clears it. The component's Amend puts the board into the
//     frontend's report. If the fault keeps revocations from taking effect, give the check
//     a Hold: [Delays] or [Blocks].
//
// Last, add the code to docs/findings.md. A test here fails until it is there.
package finding
