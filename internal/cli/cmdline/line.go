package cmdline

import (
	"slices"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/internal/base/display"
)

const maxCommandSize = 24

// line is a command line, sorted into its parts.
type line struct {
	path      []string
	command   *cli.Command
	flags     []givenFlag
	arguments []string
	help      bool
}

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
