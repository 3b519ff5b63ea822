package acl

import (
	"encoding/json"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
)

// limit is one allowed form of a function's arguments. A nil pattern takes any value.
type limit struct {
	args   []*regexp.Regexp
	kwargs map[string]*regexp.Regexp
}

func (l *loader) limits(function entry) ([]limit, error) {
	var all []limit
	for _, node := range items(function.value) {
		if node.Kind != yaml.MappingNode {
			return nil, errorAt(node, "the limits of %q must look like {args: [...], kwargs: {...}}; for none, drop the colon", function.key.Value)
		}
		one, err := l.limit(node)
		if err != nil {
			return nil, err
		}
		all = append(all, one)
	}
	if len(all) == 0 {
		return nil, errorAt(function.key, "%q has an empty list of limits; add one, or drop the colon to allow any arguments", function.key.Value)
	}
	return all, nil
}

func (l *loader) limit(node *yaml.Node) (limit, error) {
	result := limit{kwargs: map[string]*regexp.Regexp{}}
	for _, e := range entries(node) {
		switch {
		case e.key.Value == "args" && e.value.Kind == yaml.SequenceNode:
			for _, arg := range e.value.Content {
				re, err := l.argumentPattern(arg)
				if err != nil {
					return result, err
				}
				result.args = append(result.args, re)
			}
		case e.key.Value == "kwargs" && e.value.Kind == yaml.MappingNode:
			for _, kwarg := range entries(e.value) {
				re, err := l.argumentPattern(kwarg.value)
				if err != nil {
					return result, err
				}
				result.kwargs[kwarg.key.Value] = re
			}
		default:
			return result, errorAt(e.key, "%q does not fit here; a limit has args, which is a list, and kwargs, which is a mapping", e.key.Value)
		}
	}
	return result, nil
}

func (l *loader) argumentPattern(node *yaml.Node) (*regexp.Regexp, error) {
	if isNull(node) {
		return nil, nil
	}
	if !isText(node) {
		return nil, errorAt(node, "an argument's limit is a pattern or null; put a pattern that starts with [ or { in quotes")
	}
	l.reviewArgument(node)
	return l.pattern(node)
}

// allows takes the listed arguments and no others. Signatures are unknown here, and any
// other might undo the limit, as pkgs= replaces the name in pkg.install.
func (l limit) allows(client lowstate.Client, function lowstate.Function) bool {
	if len(function.Args) != len(l.args) || len(function.Kwargs) != len(l.kwargs) {
		return false
	}
	for i, pattern := range l.args {
		if !fits(pattern, function.Args[i], client) {
			return false
		}
	}
	for name, pattern := range l.kwargs {
		if value, given := function.Kwargs[name]; !given || !fits(pattern, value, client) {
			return false
		}
	}
	return true
}

// fits matches single values only: a pattern says nothing about the members of
// a list or a mapping.
func fits(pattern *regexp.Regexp, value lowstate.Value, client lowstate.Client) bool {
	if pattern == nil {
		return true
	}
	switch value := value.(type) {
	case string:
		if client != lowstate.Wheel {
			return pattern.MatchString(value)
		}
		// The wheel reads "web1,*" as two patterns.
		return !slices.ContainsFunc(strings.Split(value, ","), func(part string) bool { return !pattern.MatchString(part) })
	case json.Number:
		// The text of 1e9 says little about its value.
		return !strings.ContainsAny(value.String(), "eE") && pattern.MatchString(value.String())
	case bool:
		if value {
			return pattern.MatchString("True") || pattern.MatchString("true")
		}
		return pattern.MatchString("False") || pattern.MatchString("false")
	}
	return false
}
