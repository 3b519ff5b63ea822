package cli

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/urfave/cli/v2"
	"golang.org/x/term"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
)

// printf writes a result. A failed write is reported when the command ends.
func printf(c *cli.Context, format string, args ...any) {
	fmt.Fprintf(c.App.Writer, format, args...)
}

// notef writes one line of progress or advice, which is no part of the result.
func notef(c *cli.Context, format string, args ...any) {
	fmt.Fprintln(c.App.ErrWriter, display.Text(fmt.Sprintf(format, args...)))
}

// printJSON writes value on one line. Scripts rely on the keys of whatever is
// passed here: add to them, but never rename or remove one.
func printJSON[T any](c *cli.Context, value T) error {
	line, err := encodeJSON(value)
	if err != nil {
		return err
	}
	_, err = fmt.Fprintf(c.App.Writer, "%s\n", line)
	return err
}

func encodeJSON[T any](value T) ([]byte, error) {
	var out bytes.Buffer
	encoder := json.NewEncoder(&out)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(value); err != nil {
		return nil, err
	}
	return display.JSON(bytes.TrimSpace(out.Bytes())), nil
}

// convert never returns nil, which JSON would print as null.
func convert[From, To any](items []From, to func(From) To) []To {
	converted := make([]To, len(items))
	for i, item := range items {
		converted[i] = to(item)
	}
	return converted
}

func orEmpty(items []string) []string { return append([]string{}, items...) }

// enumOf is the inverse of display.Word, given the enum's generated map of values.
func enumOf[E ~int32](values map[string]int32, prefix, name string) E {
	return E(values[prefix+strings.ToUpper(name)])
}

// timeText is RFC 3339 in UTC, or empty for an absent time.
func timeText(t *timestamppb.Timestamp) string {
	if t == nil {
		return ""
	}
	return t.AsTime().Format(time.RFC3339)
}

func plural(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

// clauses joins those parts of a remark that are not empty.
func clauses(parts ...string) string {
	var kept []string
	for _, part := range parts {
		if part != "" {
			kept = append(kept, part)
		}
	}
	return strings.Join(kept, "; ")
}

// labelled returns the label and the names, or nothing if no name is set.
func labelled(label string, names ...string) string {
	if strings.Join(names, "") == "" {
		return ""
	}
	return label + " " + display.Names(names)
}

func nameCell(name string) string {
	if name == "" {
		return "-"
	}
	return display.Name(name)
}

const (
	barWidth       = 30
	redrawInterval = 100 * time.Millisecond
)

// progressBar shows one stage of a long task at a time, on a single line.
type progressBar struct {
	to    io.Writer // nil keeps it quiet
	stage string
	drawn time.Time
	width int // of what is on the line
}

// newProgressBar is quiet unless to is a terminal: redrawn lines would flood a log.
func newProgressBar(to io.Writer) *progressBar {
	if file, ok := to.(*os.File); ok && term.IsTerminal(int(file.Fd())) {
		return &progressBar{to: to}
	}
	return &progressBar{}
}

// update is cheap enough to call for every item. A total of zero is unknown.
func (p *progressBar) update(stage string, done, total int) {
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

// clear leaves the line empty for what is printed next.
func (p *progressBar) clear() {
	if p.width > 0 {
		fmt.Fprintf(p.to, "\r%*s\r", p.width, "")
		p.width = 0
	}
}

// confirm returns nil if the operator agrees to the command's acting on entries.
func confirm(c *cli.Context, entries []*pb.Entry) error {
	table, names := display.Table{Indent: "  "}, map[string]bool{}
	for _, entry := range entries {
		table.Row(display.Name(entry.GetName()), display.Word(entry.GetKind()), display.Word(entry.GetState()))
		names[entry.GetName()] = true
	}
	action := c.Command.Name + " " + plural(len(names), "name")
	if !term.IsTerminal(int(os.Stdin.Fd())) {
		return cmdline.Usagef("a glob would %s, so nothing was changed; review them with --dry-run, then add --yes", action)
	}
	fmt.Fprintf(c.App.ErrWriter, "%sThis will %s, and cannot be undone. Go on? [y/N] ", &table, action)
	answer, _ := bufio.NewReader(os.Stdin).ReadString('\n')
	if answer = strings.ToLower(strings.TrimSpace(answer)); answer != "y" && answer != "yes" {
		return errors.New("not confirmed, so nothing was changed")
	}
	return nil
}
