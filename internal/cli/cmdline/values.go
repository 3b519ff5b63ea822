package cmdline

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/urfave/cli/v2"
)

const day = 24 * time.Hour

var longUnits = regexp.MustCompile(`^([0-9]+(?:\.[0-9]+)?)([ywd])(.*)$`)

// ParseDuration is time.ParseDuration for positive durations, with the further
// units d, w and y. A year has 365 days, as in Puppet's settings.
func ParseDuration(text string) (time.Duration, error) {
	var total float64
	rest := strings.TrimSpace(text)
	for {
		parts := longUnits.FindStringSubmatch(rest)
		if parts == nil {
			break
		}
		count, err := strconv.ParseFloat(parts[1], 64)
		if err != nil {
			break
		}
		total += count * float64(map[string]time.Duration{"d": day, "w": 7 * day, "y": 365 * day}[parts[2]])
		rest = parts[3]
	}
	if rest != "" {
		short, err := time.ParseDuration(rest)
		if err != nil {
			return 0, errors.New("write a number and a unit, such as 90s, 15m, 12h, 30d or 2y")
		}
		total += float64(short)
	}
	switch {
	case total <= 0:
		return 0, errors.New("it must be more than zero")
	case total >= math.MaxInt64:
		return 0, errors.New("the longest is 292y")
	}
	return time.Duration(total), nil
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
