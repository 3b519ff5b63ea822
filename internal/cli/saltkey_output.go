package cli

import (
	"errors"
	"io"
	"os"
	"runtime"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"
	"golang.org/x/term"

	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/salt/saltkey"
)

type saltShape int

const (
	saltText saltShape = iota
	saltList
	saltMap
)

// saltValue is a result that keeps its order. Only the items of a map have names.
type saltValue struct {
	shape      saltShape
	name, text string
	items      []saltValue
}

func saltListingValue(listing saltkey.Listing, withValues bool) saltValue {
	return saltValue{shape: saltMap, items: convert(listing, func(group saltkey.Group) saltValue {
		shape, item := saltList, func(key saltkey.Key) saltValue { return saltValue{text: key.Name} }
		if withValues {
			shape, item = saltMap, func(key saltkey.Key) saltValue { return saltValue{name: key.Name, text: key.Value} }
		}
		return saltValue{shape: shape, name: string(group.Dir), items: convert(group.Keys, item)}
	})}
}

// sorted returns the items by name, and those of a list as they are.
func (v saltValue) sorted() []saltValue {
	return slices.SortedStableFunc(slices.Values(v.items), func(a, b saltValue) int { return strings.Compare(a.name, b.name) })
}

type saltFormat func(*saltKeyCall, saltValue) (string, error)

// saltFormats are Salt's outputters.
var saltFormats = map[string]saltFormat{
	"key":    (*saltKeyCall).keyText,
	"json":   (*saltKeyCall).jsonText,
	"yaml":   (*saltKeyCall).yamlText,
	"nested": plainFormat(func(v saltValue) string { return v.nested("") }),
	"txt":    plainFormat(saltValue.txt),
	"quiet":  plainFormat(func(saltValue) string { return "" }),
}

// plainFormat adapts an outputter that has no options and cannot fail.
func plainFormat(render func(saltValue) string) saltFormat {
	return func(_ *saltKeyCall, v saltValue) (string, error) { return render(v), nil }
}

func (s *saltKeyCall) show(c *cli.Context, value saltValue) error {
	text, err := saltFormats[s.format](s, value)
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

var saltHeadings = map[saltkey.Dir]struct{ word, color string }{
	saltkey.Accepted: {"Accepted", "32"},
	saltkey.Pending:  {"Unaccepted", "31"},
	saltkey.Rejected: {"Rejected", "34"},
	saltkey.Denied:   {"Denied", "35"},
	saltkey.Local:    {"Local", "35"},
}

func (s *saltKeyCall) colored() bool {
	plain := s.has("no-color") || s.has("out-file") || os.Getenv("NO_COLOR") != "" || runtime.GOOS == "windows"
	return s.has("force-color") || !plain && term.IsTerminal(int(os.Stdout.Fd()))
}

func (s *saltKeyCall) keyText(value saltValue) (string, error) {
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
		heading := saltHeadings[saltkey.Dir(group.name)]
		write("1;"+heading.color, heading.word+" Keys:")
		if group.shape == saltList {
			ids := convert(group.items, func(item saltValue) string { return item.text })
			slices.Sort(ids)
			for _, id := range ids {
				write(heading.color, saltID(id))
			}
			continue
		}
		for _, key := range group.sorted() {
			write(heading.color, saltID(key.name)+":  "+strings.Join(safeLines(key.text), "\n"))
		}
	}
	return out.String(), nil
}

// saltID keeps a stranger's id from acting on the terminal, or passing for a heading.
func saltID(id string) string {
	if strings.Contains(id, " Keys:") {
		return display.Name(id)
	}
	return display.Text(id)
}

func safeLines(text string) []string {
	return convert(strings.Split(strings.ReplaceAll(text, "\r\n", "\n"), "\n"), display.Text)
}

func (v saltValue) nested(indent string) string {
	var out strings.Builder
	if v.shape == saltText {
		for _, line := range safeLines(strings.TrimRight(v.text, "\r\n")) {
			out.WriteString(indent + line + "\n")
		}
	}
	if v.shape == saltMap && indent != "" {
		out.WriteString(indent + "----------\n")
	}
	for _, item := range v.sorted() {
		if v.shape == saltList {
			out.WriteString(indent + "- " + display.Text(item.text) + "\n")
		} else {
			out.WriteString(indent + display.Text(item.name) + ":\n" + item.nested(indent+"    "))
		}
	}
	return out.String()
}

func (v saltValue) txt() string {
	var out strings.Builder
	for _, item := range v.items {
		text := item.text
		if item.shape != saltText {
			text = item.inline(pythonString)
		}
		out.WriteString(item.name + ": " + text + "\n")
	}
	return out.String()
}

// inline writes one line, spaced as Python does both its own values and JSON.
func (v saltValue) inline(quote func(string) string) string {
	if v.shape == saltText {
		return quote(v.text)
	}
	if v.shape == saltList {
		return "[" + strings.Join(convert(v.items, func(item saltValue) string { return item.inline(quote) }), ", ") + "]"
	}
	return "{" + strings.Join(convert(v.items, func(item saltValue) string { return quote(item.name) + ": " + item.inline(quote) }), ", ") + "}"
}

func pythonString(text string) string {
	text = display.Text(strings.ReplaceAll(text, `\`, `\\`))
	if strings.Contains(text, "'") && !strings.Contains(text, `"`) {
		return `"` + text + `"`
	}
	return "'" + strings.ReplaceAll(text, "'", `\'`) + "'"
}
