package ui

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/fleetpki/fleetpki/internal/base/display"
)

// JSON writes the result on one line, if the command was given --json. Scripts
// rely on the keys of value: add to them, but never rename or remove one.
func JSON[T any](c *cli.Context, value T) error {
	if !WantsJSON(c) {
		return nil
	}
	line, err := EncodeJSON(value)
	if err == nil {
		_, err = fmt.Fprintf(c.App.Writer, "%s\n", line)
	}
	return err
}

// Printf writes text of the result, unless the command was given --json. A failed
// write is reported when the command ends.
func Printf(c *cli.Context, format string, args ...any) {
	if !WantsJSON(c) {
		fmt.Fprintf(c.App.Writer, format, args...)
	}
}

// Resultf is [Printf] and [JSON] in one call.
func Resultf[T any](c *cli.Context, value T, format string, args ...any) error {
	Printf(c, format, args...)
	return JSON(c, value)
}

// List prints items as JSON, or as a table. The note ifNone stands in for a table without rows.
func List[T any](c *cli.Context, items []T, ifNone string, columns []string, row func(T) []string) error {
	if len(items) == 0 && !WantsJSON(c) {
		Notef(c, "%s", ifNone)
		return nil
	}
	return Resultf(c, OrEmpty(items), "%s", table("", items, columns, row))
}

// WantsJSON reports whether the command was given --json.
func WantsJSON(c *cli.Context) bool { return c.Bool("json") }

// EncodeJSON returns value as one line, without its newline.
func EncodeJSON[T any](value T) ([]byte, error) {
	var out bytes.Buffer
	encoder := json.NewEncoder(&out)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(value); err != nil {
		return nil, err
	}
	return display.JSON(bytes.TrimSpace(out.Bytes())), nil
}

// Notef writes one line of progress or advice, which is no part of the result.
func Notef(c *cli.Context, format string, args ...any) {
	fmt.Fprintln(c.App.ErrWriter, display.Text(fmt.Sprintf(format, args...)))
}

// Facts are labels with their values. One without a value is not printed.
type Facts [][2]string

// Add appends a fact.
func (f *Facts) Add(label, value string) { *f = append(*f, [2]string{label, value}) }

func (f Facts) String() string {
	rows := display.Table{Indent: "  "}
	for _, fact := range f {
		if fact[1] != "" {
			rows.Row(fact[:]...)
		}
	}
	return rows.String()
}

// Section prints a table under a title, unless there are no items. Without columns it has no heading.
func Section[T any](c *cli.Context, title string, items []T, columns []string, row func(T) []string) {
	if len(items) > 0 {
		Printf(c, "\n%s\n%s", title, table("  ", items, columns, row))
	}
}

// Lines is a [Section] of one column.
func Lines(c *cli.Context, title string, lines []string) {
	Section(c, title, lines, nil, func(line string) []string { return []string{line} })
}

// Diff prints a diff, whose lines may hold anything.
func Diff(c *cli.Context, text string) {
	for line := range strings.Lines(text) {
		Printf(c, "%s\n", display.Text(strings.TrimSuffix(line, "\n")))
	}
}

func table[T any](indent string, items []T, columns []string, row func(T) []string) string {
	rows := display.Table{Indent: indent}
	if columns != nil {
		rows.Row(columns...)
	}
	for _, item := range items {
		rows.Row(row(item)...)
	}
	return rows.String()
}

// Map converts each item. It never returns nil, which JSON would print as null.
func Map[From, To any](items []From, to func(From) To) []To {
	converted := make([]To, len(items))
	for i, item := range items {
		converted[i] = to(item)
	}
	return converted
}

// OrEmpty returns a copy of items that is not nil.
func OrEmpty[T any](items []T) []T { return append([]T{}, items...) }

// Plural counts a noun whose plural ends in s.
func Plural(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

const (
	barWidth       = 30
	redrawInterval = 100 * time.Millisecond
)

// ProgressBar shows one stage of a long task at a time, on a single line.
type ProgressBar struct {
	to    io.Writer // nil keeps it quiet
	stage string
	drawn time.Time
	width int // of what is on the line
}

// NewProgressBar is quiet unless standard error is a terminal: redrawn lines would flood a log.
func NewProgressBar(c *cli.Context) *ProgressBar {
	if file, ok := c.App.ErrWriter.(*os.File); ok && IsTerminal(file) {
		return &ProgressBar{to: file}
	}
	return &ProgressBar{}
}

// Update is cheap enough to call for every item. A total of zero is unknown.
func (p *ProgressBar) Update(stage string, done, total int) {
	if p.to == nil || stage == p.stage && done != total && time.Since(p.drawn) < redrawInterval {
		return
	}
	line := fmt.Sprintf("%-12s %d", stage, done)
	if total > 0 {
		filled := strings.Repeat("=", barWidth*min(done, total)/total)
		line = fmt.Sprintf("%-12s [%-*s] %d/%d", stage, barWidth, filled, done, total)
	}
	// Spaces rub out the old line on terminals that know no escape sequences too.
	fmt.Fprintf(p.to, "\r%-*s", p.width, line)
	p.stage, p.drawn, p.width = stage, time.Now(), len(line)
}

// Clear leaves the line empty for what is printed next.
func (p *ProgressBar) Clear() {
	if p.width > 0 {
		fmt.Fprintf(p.to, "\r%*s\r", p.width, "")
		p.width = 0
	}
}
