// Package policy reads the policy file, and says which of its entries fit a caller. It
// has no effect: package admission decides with what it finds.
//
// [Parse] takes a file whole or not at all, and names the line of the first fault. The
// result is immutable. [Policy.Match] returns the first rule that fits a host,
// [Policy.Explain] says why each does or does not, and [Policy.MatchAdmin] is for people and CI.
//
// A rule's claims are shaped like the JWT. Each is a glob, in which ${x} captures a part
// for use in names and extensions. What is captured comes from outside, so it always stays
// text. docs/policy.md describes the file.
package policy
