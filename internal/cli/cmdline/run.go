package cmdline

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/internal/base/display"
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
		line.variables = variablesOf(line.command)
		err = line.run(ctx, stdout, stderr)
	}
	if usage, ok := errors.AsType[*UsageError](err); ok {
		usage.Command = line.name()
	}
	return err
}

func (l *line) run(ctx context.Context, stdout, stderr io.Writer) error {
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
		Name:      l.path[0],
		Commands:  []*cli.Command{l.command},
		Writer:    stdout,
		ErrWriter: stderr,
		HideHelp:  true,
		// A glob may hold a comma. List splits the flags that may not.
		DisableSliceFlagSeparator: true,
		// The default handler exits the process.
		ExitErrHandler: func(*cli.Context, error) {},
	}
	args := []string{app.Name, l.command.Name}
	for _, flag := range l.flags {
		args = append(args, "--"+flag.name+"="+flag.value)
	}
	if !l.command.SkipFlagParsing {
		args = append(args, "--")
	}
	return app.RunContext(context.WithValue(ctx, lineKey{}, l), append(args, l.arguments...))
}

// node is a command with its full name, such as "fleetpki token create".
type node struct {
	name string
	*cli.Command
}

func (n node) children() []node {
	var children []node
	for _, child := range n.VisibleCommands() {
		children = append(children, node{n.name + " " + child.Name, child})
	}
	return children
}

// runnable lists the visible commands from n down that do more than group others.
func (n node) runnable() []node {
	var found []node
	if n.Action != nil {
		found = append(found, n)
	}
	for _, child := range n.children() {
		found = append(found, child.runnable()...)
	}
	return found
}

func (n node) synopsis() string {
	switch own := strings.TrimSpace("[flags] " + n.ArgsUsage); {
	case n.Action == nil:
		return n.name + " COMMAND [flags]"
	case len(n.Subcommands) > 0:
		return n.name + " [COMMAND] " + own
	default:
		return n.name + " " + own
	}
}

func (n node) flags() []cli.DocGenerationFlag {
	var flags []cli.DocGenerationFlag
	for _, flag := range n.VisibleFlags() {
		if documented, ok := flag.(cli.DocGenerationFlag); ok {
			flags = append(flags, documented)
		}
	}
	return flags
}

// sharedFlags are those that every command below n takes.
func (n node) sharedFlags() []cli.DocGenerationFlag {
	commands := n.runnable()
	return slices.DeleteFunc(commands[0].flags(), func(flag cli.DocGenerationFlag) bool {
		return slices.ContainsFunc(commands, func(other node) bool { return !slices.Contains(flagNames(other.Flags), flag.Names()[0]) })
	})
}

// configurable reports whether the command went through [Configurable].
func (n node) configurable() bool {
	return n.Before != nil && slices.Contains(flagNames(n.Flags), "config")
}

const maxCommandSize = 24

// line is a command line, sorted into its parts.
type line struct {
	path      []string
	command   *cli.Command
	flags     []givenFlag
	arguments []string
	help      bool
	// variables are the flags' FLEETPKI_* variables as the command found them, by flag.
	variables map[string]string
}

type lineKey struct{}

// lineOf returns the line that [Run] made c from.
func lineOf(c *cli.Context) *line { return c.Context.Value(lineKey{}).(*line) }

type givenFlag struct{ name, value string }

func (l *line) name() string { return strings.Join(l.path, " ") }

func (l *line) parse(args []string) error {
	flagsEnded := false
	for len(args) > 0 {
		var err error
		switch arg := args[0]; {
		case l.command.SkipFlagParsing || flagsEnded || arg == "-" || !strings.HasPrefix(arg, "-"):
			args, err = args[1:], l.addWord(arg)
		case arg == "--":
			args, flagsEnded = args[1:], true
		case arg == "-h" || arg == "-help" || arg == "--help":
			args, l.help = args[1:], true
		case arg == "--version" && l.command.Command("version") != nil:
			args, err = args[1:], l.addWord("version")
		default:
			args, err = l.addFlag(arg, args[1:])
		}
		if err != nil {
			return err
		}
	}
	// A flag before the command's name was only known to be some command's.
	for _, flag := range l.flags {
		if findFlag(l.command, flag.name) == nil {
			return l.unknownFlag(flag.name)
		}
	}
	return nil
}

func (l *line) addWord(word string) error {
	switch next := l.command.Command(word); {
	case len(l.command.Subcommands) == 0 || l.command.ArgsUsage != "" && (next == nil || len(l.arguments) > 0):
		l.arguments = append(l.arguments, word)
	case next != nil:
		l.path, l.command = append(l.path, next.Name), next
	case word == "help":
		l.help = true
	default:
		var known []string
		for _, command := range l.command.Subcommands {
			known = append(known, command.Name)
		}
		if len(word) > maxCommandSize || strings.ContainsAny(word, ":=") {
			// Not repeated, because it may be a misplaced token or a URL with a password.
			return Usagef("name a command before the argument: %s", strings.Join(known, ", "))
		}
		return Usagef("unknown command %q%s", word, display.DidYouMean(word, "", known))
	}
	return nil
}

// addFlag returns what is left of rest once the flag has its value.
func (l *line) addFlag(arg string, rest []string) ([]string, error) {
	name, value, hasValue := strings.Cut(strings.TrimPrefix(arg[1:], "-"), "=")
	flag := findFlag(l.command, name)
	switch {
	case flag == nil:
		return nil, l.unknownFlag(name)
	case hasValue:
	case !takesValue(flag):
		value = "true"
	case len(rest) > 0 && !strings.HasPrefix(rest[0], "--"):
		value, rest = rest[0], rest[1:]
	}
	// An unset shell variable must not select a default, or turn off a check.
	if strings.TrimSpace(value) == "" {
		return nil, Usagef("--%s needs a value", name)
	}
	l.flags = append(l.flags, givenFlag{flag.Names()[0], value})
	return rest, nil
}

func (l *line) unknownFlag(name string) error {
	hint := display.DidYouMean(name, "--", flagNames(flagsBelow(l.command)))
	if hint == "" && l.command.ArgsUsage != "" {
		hint = `; put "--" before a name that starts with a hyphen`
	}
	dashes := "--"
	if len(name) == 1 {
		dashes = "-"
	}
	return Usagef("unknown flag %s%s%s", dashes, name, hint)
}

func findFlag(command *cli.Command, name string) cli.Flag {
	for _, flag := range flagsBelow(command) {
		if slices.Contains(flag.Names(), name) {
			return flag
		}
	}
	return nil
}

func flagsBelow(command *cli.Command) []cli.Flag {
	flags := slices.Clone(command.Flags)
	for _, child := range command.Subcommands {
		flags = append(flags, flagsBelow(child)...)
	}
	return flags
}

func flagNames(flags []cli.Flag) []string {
	names := make([]string, len(flags))
	for i, flag := range flags {
		names[i] = flag.Names()[0]
	}
	return names
}

func takesValue(flag cli.Flag) bool {
	_, isSwitch := flag.(*cli.BoolFlag)
	return !isSwitch
}

func repeats(flag cli.Flag) bool {
	list, ok := flag.(cli.DocGenerationSliceFlag)
	return ok && list.IsSliceFlag()
}
