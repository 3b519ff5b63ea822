// Package cmdline makes urfave/cli safe for commands that sign and revoke.
// Left alone, that library ignores flags after the first argument, so that
// `sign web1 --dry-run` would sign, and takes a host named h for a request for
// help. This package also fills flags from the environment and a YAML file.
package cmdline

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/urfave/cli/v2"
)

// UsageError is a mistake in how a command was called, as opposed to a failure
// of the work that it was asked to do.
type UsageError struct {
	// Command is the one whose help explains it, such as "fleetpki token create".
	Command string
	error
}

// Usagef is fmt.Errorf for a [UsageError].
func Usagef(format string, args ...any) error {
	return &UsageError{error: fmt.Errorf(format, args...)}
}

// Run runs the subcommand of root that args name, or prints its help. Flags may
// stand anywhere before "--". A command takes arguments only if it has ArgsUsage.
// One with SkipFlagParsing gets its flags as arguments, to read by its own rules.
func Run(ctx context.Context, root *cli.Command, args []string, stdout, stderr io.Writer) error {
	line := &line{path: []string{root.Name}, command: root}
	err := line.parse(args)
	if err == nil {
		err = line.run(ctx, root, stdout, stderr)
	}
	if usage, ok := errors.AsType[*UsageError](err); ok {
		usage.Command = line.name()
	}
	return err
}

func (l *line) run(ctx context.Context, root *cli.Command, stdout, stderr io.Writer) error {
	switch {
	case l.help:
		_, err := io.WriteString(stdout, help(l.name(), l.command))
		return err
	case l.command.Action == nil:
		fmt.Fprintln(stderr, help(l.name(), l.command))
		return Usagef("name a command")
	case l.command.ArgsUsage == "" && len(l.arguments) > 0:
		// The argument is not repeated, because it may be a misplaced token.
		return Usagef("%s takes flags only, but was given an argument", l.command.Name)
	}
	l.command.HideHelp = true
	l.command.OnUsageError = func(_ *cli.Context, err error, _ bool) error {
		return Usagef("%s", strings.NewReplacer(" for flag -", " for --", " for -", " for --").Replace(err.Error()))
	}
	app := &cli.App{
		Name:      root.Name,
		Commands:  []*cli.Command{l.command},
		Writer:    stdout,
		ErrWriter: stderr,
		HideHelp:  true,
		// A glob may hold a comma. List splits the flags that may not.
		DisableSliceFlagSeparator: true,
		// The default handler exits the process.
		ExitErrHandler: func(*cli.Context, error) {},
	}
	args := []string{root.Name, l.command.Name}
	for _, flag := range l.flags {
		args = append(args, "--"+flag.name+"="+flag.value)
	}
	if !l.command.SkipFlagParsing {
		args = append(args, "--")
	}
	return app.RunContext(ctx, append(args, l.arguments...))
}
