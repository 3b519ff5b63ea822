// Package cmdline makes urfave/cli safe for commands that sign and revoke.
// Left alone, that library ignores flags after the first argument, so that
// `sign web1 --dry-run` would sign, and takes a host named h for a request for help.
//
// So [Run] sorts the words into a command, flags and arguments by itself, and hands
// the library only that command, with the flags first (run.go). [Flag] checks a value
// as it is read. [Configurable] fills the flags that were not given from the
// environment and a YAML file, which [Reread] reads again for a reload (settings.go).
// Help, man pages, the reference and shell completion all come from the one tree of
// commands (help.go).
package cmdline
