package saltconfig

import (
	"regexp"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

// Salt reads YAML 1.1, except that a leading zero does not make a number octal.
var (
	trueWords  = strings.Fields("true True TRUE yes Yes YES on On ON")
	falseWords = strings.Fields("false False FALSE no No NO off Off OFF")
	nullWords  = []string{"", "~", "null", "Null", "NULL"}
	integer    = regexp.MustCompile(`^[-+]?(0[0-7_]*|[1-9][0-9_]*)$`)
)

// option is one setting, and where it was made. The zero option is unset.
type option struct {
	file, name string
	node       *yaml.Node
}

func resolve(node *yaml.Node) *yaml.Node {
	if node.Kind == yaml.AliasNode {
		return node.Alias
	}
	return node
}

// typed reports whether the value is a scalar that quotes or a tag do not make a string.
func (o option) typed() bool {
	return o.node != nil && o.node.Kind == yaml.ScalarNode && (o.node.Style == 0 || o.node.ShortTag() != "!!str")
}

func (o option) isOneOf(words []string) bool {
	return o.typed() && slices.Contains(words, o.node.Value)
}

// isTrue is Python's "is True".
func (o option) isTrue() bool {
	return o.isOneOf(trueWords) || o.typed() && o.node.ShortTag() == "!!bool" && slices.Contains(trueWords, strings.ToLower(o.node.Value))
}

// truthy is Python's "if": the string "False" counts as on.
func (o option) truthy() bool {
	if o.node == nil || o.isOneOf(falseWords) || o.isOneOf(nullWords) {
		return false
	}
	if n, ok := o.integer(); ok {
		return n != 0
	}
	return o.node.Value != "" || len(o.node.Content) > 0
}

func (o option) integer() (int, bool) {
	if !o.typed() || !integer.MatchString(o.node.Value) {
		return 0, false
	}
	n, err := strconv.Atoi(strings.ReplaceAll(o.node.Value, "_", ""))
	return n, err == nil
}

// text is Python's str of a scalar, or fallback if the option is unset.
func (o option) text(fallback string) string {
	switch n, isInteger := o.integer(); {
	case o.node == nil:
		return fallback
	case isInteger:
		return strconv.Itoa(n)
	case o.isTrue():
		return "True"
	case o.isOneOf(falseWords):
		return "False"
	case o.isOneOf(nullWords):
		return "None"
	default:
		return o.node.Value
	}
}

// list takes one string or several.
func (o option) list() (texts []string) {
	if !o.truthy() {
		return nil
	}
	if o.node.Kind == yaml.ScalarNode {
		return []string{o.node.Value}
	}
	for _, item := range o.node.Content {
		texts = append(texts, resolve(item).Value)
	}
	return texts
}

// finding names the file and option, what follows from it, and what to do.
func (o option) finding(reason, fix string) error {
	return errkind.WithFix(fix, "%s:%d: %s: %s", o.file, o.node.Line, o.name, reason)
}
