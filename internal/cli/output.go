package cli

import (
	"bytes"
	"encoding/json"
	"fmt"
	"strings"
	"time"

	"github.com/urfave/cli/v2"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/fleetpki/fleetpki/internal/base/display"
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
