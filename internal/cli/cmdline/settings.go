package cmdline

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"
	"go.yaml.in/yaml/v3"

	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

const maxConfigSize = 1 << 20

// setting is a flag's value from somewhere other than the command line.
type setting struct {
	origin string
	values []string
}

// Configurable makes each flag of command also a FLEETPKI_* variable, and a key
// in the YAML file of a new --config flag. A flag wins over a variable, and a
// variable over the file.
func Configurable(command *cli.Command) *cli.Command {
	command.Flags = append(command.Flags, &cli.StringFlag{Name: "config", Usage: "read settings from this YAML `FILE`"})
	command.Description += `

Each flag is also a key in the file of --config (log-level: debug) and a variable
(FLEETPKI_LOG_LEVEL=debug). A flag wins over a variable, and a variable over the file.`
	command.Before = configure
	return command
}

func variable(flag string) string {
	return "FLEETPKI_" + strings.ToUpper(strings.ReplaceAll(flag, "-", "_"))
}

func variablesOf(command *cli.Command) map[string]string {
	values := map[string]string{}
	for _, name := range flagNames(command.Flags) {
		values[name] = os.Getenv(variable(name))
	}
	return values
}

func configPath(c *cli.Context) string {
	return cmp.Or(c.String("config"), lineOf(c).variables["config"])
}

// Reread returns the settings of a running [Configurable] command with its file as
// that is now. Flags and variables count as they were at the start, since a server
// removes the secret ones from its process. Flags keep state, so unused is a second
// copy of the command, which is not run.
func Reread(started *cli.Context, unused *cli.Command) (fresh *cli.Context, err error) {
	// A pipe would now be empty, which would read as every default.
	path := configPath(started)
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s cannot be read twice; give --config a file", path)
	}
	unused.Action = func(c *cli.Context) error {
		fresh = c
		return nil
	}
	again := *lineOf(started)
	again.command = unused
	err = again.run(started.Context, io.Discard, io.Discard)
	return fresh, err
}

func configure(c *cli.Context) error {
	flags := slices.DeleteFunc(slices.Clone(c.Command.Flags), func(flag cli.Flag) bool { return flag.Names()[0] == "config" })
	settings := map[string]setting{}
	if path := configPath(c); path != "" {
		data, err := textfile.ReadUTF8(path, maxConfigSize)
		if err != nil {
			return err
		}
		if settings, err = parseConfig(path, data, flagNames(flags)); err != nil {
			return err
		}
	}
	for _, flag := range flags {
		name := flag.Names()[0]
		if value := strings.TrimSpace(lineOf(c).variables[name]); value != "" {
			settings[name] = setting{variable(name), []string{value}}
		}
		if c.IsSet(name) {
			continue
		}
		if err := settings[name].apply(c, flag); err != nil {
			return err
		}
	}
	return nil
}

func (s setting) apply(c *cli.Context, flag cli.Flag) error {
	name := flag.Names()[0]
	if len(s.values) > 1 && !repeats(flag) {
		return Usagef("%s: %s takes one value, not a list", s.origin, name)
	}
	for _, value := range s.values {
		if !takesValue(flag) {
			switch canonical(value) {
			case "true", "yes", "on", "1":
				value = "true"
			case "false", "no", "off", "0":
				value = "false"
			default:
				return Usagef("%s: invalid value %q for %s: use true or false", s.origin, value, name)
			}
		}
		if err := c.Set(name, value); err != nil {
			return Usagef("%s: invalid value %q for %s: %w", s.origin, value, name, err)
		}
	}
	return nil
}

func parseConfig(path string, data []byte, known []string) (map[string]setting, error) {
	settings := map[string]setting{}
	for decoder := yaml.NewDecoder(bytes.NewReader(data)); ; {
		var document yaml.Node
		err := decoder.Decode(&document)
		if errors.Is(err, io.EOF) {
			return settings, nil
		}
		if err != nil {
			return nil, Usagef(`%s: %w; write one "key: value" a line, indent with spaces, and quote a value that starts with [ or *`, path, err)
		}
		top := document.Content[0]
		if top.Kind != yaml.MappingNode && top.Tag != "!!null" {
			return nil, Usagef(`%s holds no settings; write one "key: value" a line`, path)
		}
		for pair := range slices.Chunk(top.Content, 2) {
			origin, name := fmt.Sprintf("%s:%d", path, pair[0].Line), canonical(pair[0].Value)
			if !slices.Contains(known, name) {
				return nil, Usagef("%s: unknown key %q%s", origin, pair[0].Value, display.KeyHint(name, known))
			}
			if earlier, ok := settings[name]; ok {
				return nil, Usagef("%s: %s is also set at %s; keep one", origin, name, earlier.origin)
			}
			values, ok := scalars(pair[1])
			if !ok {
				return nil, Usagef("%s: %s takes plain values, not nested keys or lists", origin, name)
			}
			settings[name] = setting{origin, values}
		}
	}
}

// scalars returns the text of a value or a flat list. An empty value sets nothing.
func scalars(node *yaml.Node) (values []string, ok bool) {
	node = cmp.Or(node.Alias, node)
	items := []*yaml.Node{node}
	if node.Kind == yaml.SequenceNode {
		items = node.Content
	}
	for _, item := range items {
		item = cmp.Or(item.Alias, item)
		if item.Kind != yaml.ScalarNode {
			return nil, false
		}
		if value := strings.TrimSpace(item.Value); value != "" && item.Tag != "!!null" {
			values = append(values, value)
		}
	}
	return values, true
}

// Choose returns the choice that text spells, in any letter case and with
// underscores for hyphens.
func Choose(text string, choices ...string) (string, error) {
	if word := canonical(text); slices.Contains(choices, word) {
		return word, nil
	}
	return "", fmt.Errorf("use one of %s", strings.Join(choices, ", "))
}

func canonical(word string) string {
	return strings.ReplaceAll(strings.ToLower(strings.TrimSpace(word)), "_", "-")
}

// parsed is a flag's value that is checked as the command line is read, so that
// a bad one is wrong usage and no work has begun.
type parsed[T comparable] struct {
	parse func(string) (T, error)
	text  string
	value T
	given bool
}

func (p *parsed[T]) String() string { return p.text }

func (p *parsed[T]) Set(text string) error {
	value, err := p.parse(text)
	if err != nil {
		return err
	}
	if p.given && value != p.value {
		return fmt.Errorf("it takes one value, and has %q already", p.text)
	}
	p.text, p.value, p.given = text, value, true
	return nil
}

// Flag returns a flag whose text goes through parse, for [Value] to read. An
// empty fallback leaves it at the zero value.
func Flag[T comparable](name, fallback, usage string, parse func(string) (T, error)) cli.Flag {
	p := &parsed[T]{parse: parse, text: fallback}
	if fallback != "" {
		var err error
		if p.value, err = parse(fallback); err != nil {
			panic(fmt.Sprintf("the default of --%s: %v", name, err))
		}
	}
	return &cli.GenericFlag{Name: name, Usage: usage, Value: p}
}

// Value returns the value of a [Flag], or zero if the command has no such flag.
func Value[T comparable](c *cli.Context, name string) (value T) {
	if generic := c.Generic(name); generic != nil {
		return generic.(*parsed[T]).value
	}
	return value
}

// ChoiceFlag returns a [Flag] whose value is one of these strings.
func ChoiceFlag(name, fallback, usage string, choices ...string) cli.Flag {
	return Flag(name, fallback, usage+": "+strings.Join(choices, ", "), func(text string) (string, error) {
		return Choose(text, choices...)
	})
}

// List returns the values of a repeatable flag, each also split at commas.
func List(c *cli.Context, name string) []string {
	var values []string
	for value := range strings.SplitSeq(strings.Join(c.StringSlice(name), ","), ",") {
		if value = strings.TrimSpace(value); value != "" {
			values = append(values, value)
		}
	}
	return values
}
