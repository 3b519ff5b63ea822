// Package saltkey is the salt-key command: the options, prompts and output of
// Salt's own, so that scripts written for that keep working, but on the
// authority's keys instead of one master's files.
//
// The options are read by the rules of Python's optparse, not by package cmdline
// (options.go). The command then lists keys, changes them or makes a pair
// (command.go), and prints the result through one of Salt's outputters
// (output.go). Which keys a glob and the include options select is decided in
// internal/salt/saltkey, which salt-api uses too.
package saltkey
