package saltkey

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"
	"go.yaml.in/yaml/v3"

	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/cli/ui"
	keylist "github.com/fleetpki/fleetpki/internal/salt/saltkey"
)

type shape int

const (
	textShape shape = iota
	listShape
	mapShape
)

// result is a result that keeps its order. Only the items of a map have names.
type result struct {
	shape      shape
	name, text string
	items      []result
}

func listingResult(listing keylist.Listing, withValues bool) result {
	return result{shape: mapShape, items: ui.Map(listing, func(group keylist.Group) result {
		shape, item := listShape, func(key keylist.Key) result { return result{text: key.Name} }
		if withValues {
			shape, item = mapShape, func(key keylist.Key) result { return result{name: key.Name, text: key.Value} }
		}
		return result{shape: shape, name: string(group.Dir), items: ui.Map(group.Keys, item)}
	})}
}

// sorted returns the items by name, and those of a list as they are.
func (v result) sorted() []result {
	return slices.SortedStableFunc(slices.Values(v.items), func(a, b result) int { return strings.Compare(a.name, b.name) })
}

type outputter func(*call, result) (string, error)

// outputters are Salt's outputters.
var outputters = map[string]outputter{
	"key":    (*call).keyText,
	"json":   (*call).jsonText,
	"yaml":   (*call).yamlText,
	"nested": plainOutputter(func(v result) string { return v.nested("") }),
	"txt":    plainOutputter(result.txt),
	"quiet":  plainOutputter(func(result) string { return "" }),
}

// plainOutputter adapts an outputter that has no options and cannot fail.
func plainOutputter(render func(result) string) outputter {
	return func(_ *call, v result) (string, error) { return render(v), nil }
}

func (s *call) show(c *cli.Context, value result) error {
	text, err := outputters[s.format](s, value)
	if err != nil {
		return err
	}
	if text = strings.TrimRight(text, " \r\n"); text != "" {
		text += "\n"
	}
	if !s.has("out-file") {
		_, err = io.WriteString(c.App.Writer, text)
		return err
	}
	mode := os.O_TRUNC
	if s.has("out-file-append") {
		mode = os.O_APPEND
	}
	file, err := os.OpenFile(s.given["out-file"], os.O_WRONLY|os.O_CREATE|mode, 0o644) //nolint:gosec // Public keys, for other users' scripts.
	if err != nil {
		return err
	}
	_, err = file.WriteString(text)
	return errors.Join(err, file.Close())
}

var headings = map[keylist.Dir]struct{ word, color string }{
	keylist.Accepted: {"Accepted", "32"},
	keylist.Pending:  {"Unaccepted", "31"},
	keylist.Rejected: {"Rejected", "34"},
	keylist.Denied:   {"Denied", "35"},
	keylist.Local:    {"Local", "35"},
}

func (s *call) colored() bool {
	plain := s.has("no-color") || s.has("out-file") || os.Getenv("NO_COLOR") != "" || runtime.GOOS == "windows"
	return s.has("force-color") || !plain && ui.IsTerminal(os.Stdout)
}

func (s *call) keyText(value result) (string, error) {
	var out strings.Builder
	colored := s.colored()
	write := func(color, line string) {
		if colored {
			line = "\x1b[0;" + color + "m" + line + "\x1b[0;0m"
		}
		out.WriteString(line)
		out.WriteByte('\n')
	}
	for _, group := range value.sorted() {
		heading := headings[keylist.Dir(group.name)]
		write("1;"+heading.color, heading.word+" Keys:")
		if group.shape == listShape {
			ids := ui.Map(group.items, func(item result) string { return item.text })
			slices.Sort(ids)
			for _, id := range ids {
				write(heading.color, safeID(id))
			}
			continue
		}
		for _, key := range group.sorted() {
			write(heading.color, safeID(key.name)+":  "+strings.Join(safeLines(key.text), "\n"))
		}
	}
	return out.String(), nil
}

// safeID keeps an untrusted id from acting on the terminal, or passing for a heading.
func safeID(id string) string {
	if strings.Contains(id, " Keys:") {
		return display.Name(id)
	}
	return display.Text(id)
}

func safeLines(text string) []string {
	return ui.Map(strings.Split(strings.ReplaceAll(text, "\r\n", "\n"), "\n"), display.Text)
}

func (v result) nested(indent string) string {
	var out strings.Builder
	if v.shape == textShape {
		for _, line := range safeLines(strings.TrimRight(v.text, "\r\n")) {
			out.WriteString(indent + line + "\n")
		}
	}
	if v.shape == mapShape && indent != "" {
		out.WriteString(indent + "----------\n")
	}
	for _, item := range v.sorted() {
		if v.shape == listShape {
			out.WriteString(indent + "- " + display.Text(item.text) + "\n")
		} else {
			out.WriteString(indent + display.Text(item.name) + ":\n" + item.nested(indent+"    "))
		}
	}
	return out.String()
}

func (v result) txt() string {
	var out strings.Builder
	for _, item := range v.items {
		text := item.text
		if item.shape != textShape {
			text = item.inline(pythonString)
		}
		out.WriteString(item.name + ": " + text + "\n")
	}
	return out.String()
}

// inline writes one line, spaced as Python does both its own values and JSON.
func (v result) inline(quote func(string) string) string {
	if v.shape == textShape {
		return quote(v.text)
	}
	if v.shape == listShape {
		return "[" + strings.Join(ui.Map(v.items, func(item result) string { return item.inline(quote) }), ", ") + "]"
	}
	return "{" + strings.Join(ui.Map(v.items, func(item result) string { return quote(item.name) + ": " + item.inline(quote) }), ", ") + "}"
}

func pythonString(text string) string {
	text = display.Text(strings.ReplaceAll(text, `\`, `\\`))
	if strings.Contains(text, "'") && !strings.Contains(text, `"`) {
		return `"` + text + `"`
	}
	return "'" + strings.ReplaceAll(text, "'", `\'`) + "'"
}

const maxIndent = 64

func (s *call) jsonText(value result) (string, error) {
	var failure error
	line := value.inline(func(text string) string {
		quoted, err := ui.EncodeJSON(text)
		failure = errors.Join(failure, err)
		return string(quoted)
	})
	if s.indent < 0 || failure != nil {
		return line, failure
	}
	var out bytes.Buffer
	err := json.Indent(&out, []byte(line), "", strings.Repeat(" ", s.indent))
	return out.String(), err
}

func (s *call) yamlText(value result) (string, error) {
	var out bytes.Buffer
	encoder, root := yaml.NewEncoder(&out), value.yamlNode()
	encoder.CompactSeqIndent()
	indent := 2
	switch {
	case s.indent < 0:
		root.Style = yaml.FlowStyle
	// Salt indents no list, whatever it is asked.
	case s.has("out-indent") && len(value.items) > 0 && value.items[0].shape == mapShape && s.indent > 1 && s.indent < 10:
		indent = s.indent
	}
	encoder.SetIndent(indent)
	err := errors.Join(encoder.Encode(root), encoder.Close())
	// Hidden characters stand in double quotes, where JSON's escapes are YAML's too.
	text := string(display.JSON(out.Bytes()))
	// The library leaves the quote after a key's final newline in the margin, which strict readers refuse.
	return strings.ReplaceAll(text, "\n'", "\n"+strings.Repeat(" ", 2*indent)+"'"), err
}

func (v result) yamlNode() *yaml.Node {
	if v.shape == textShape {
		return yamlString(v.text)
	}
	node := &yaml.Node{Kind: yaml.SequenceNode}
	if v.shape == mapShape {
		node.Kind = yaml.MappingNode
	}
	for _, item := range v.sorted() {
		if v.shape == mapShape {
			node.Content = append(node.Content, yamlString(item.name))
		}
		node.Content = append(node.Content, item.yamlNode())
	}
	return node
}

// yamlTyped matches what YAML 1.1, which Salt's users read with, would not take for a string.
var yamlTyped = regexp.MustCompile(`^(?:(?i:yes|no|true|false|on|off|null|[-+]?\.inf|\.nan)|~|<<|=` +
	`|[-+]?(?:0b[01_]+|0x[[:xdigit:]_]+|(?:\d[\d_]*(?::[0-5]?\d)*(?:\.[\d_]*)?|\.\d[\d_]*)(?:[eE][-+]\d+)?)` +
	`|\d{4}-\d\d?-\d\d?(?:[Tt ].*)?)$`)

func yamlString(text string) *yaml.Node {
	node, oneLine := &yaml.Node{Kind: yaml.ScalarNode, Value: text}, strings.ReplaceAll(text, "\n", "")
	switch {
	case display.Text(oneLine) != oneLine:
		node.Style = yaml.DoubleQuotedStyle
	case oneLine != text || yamlTyped.MatchString(text):
		node.Style = yaml.SingleQuotedStyle
	}
	return node
}
