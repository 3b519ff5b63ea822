// Package ui is how every command prints and asks.
//
// A command has one result, which goes to standard output: as one line of JSON
// with --json, and otherwise as text. A command gives it both ways, to [JSON] and
// to [Printf], and only the one that was asked for writes anything. [Resultf] and
// [List] do both at once. Text is laid out by [Facts] and [Section].
// All else, such as a warning, progress or a prompt, goes to standard error,
// so that a script can read the result alone.
//
// Names and reasons may be untrusted input. JSON, notes and tables escape what
// could act on a terminal. [Printf] and [Resultf] do not, so give them such text
// through package display.
package ui
