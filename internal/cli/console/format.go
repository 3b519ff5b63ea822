package console

import (
	"fmt"
	"html/template"
	"strconv"
	"strings"
	"unicode/utf8"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/fleetpki/fleetpki/internal/base/display"
)

// formats are the templates' functions. Escaping markup is not enough for
// untrusted text: name and text also spell out what would hide or reorder it.
var formats = template.FuncMap{
	"name":    display.Name,
	"text":    display.Text,
	"foreign": display.Foreign,
	"word":    word,
	"alter":   with,
	"prose":   prose,
	"count":   count,
	"number":  number,
	"date":    formatTime("2006-01-02"),
	"minute":  formatTime("2006-01-02 15:04"),
	"time":    formatTime("2006-01-02 15:04:05 UTC"),
}

// word is display.Word as prose, such as "token created".
func word(value fmt.Stringer) string { return strings.ReplaceAll(display.Word(value), "_", " ") }

func number(n uint64) string {
	digits := strconv.FormatUint(n, 10)
	for i := len(digits) - 3; i > 0; i -= 3 {
		digits = digits[:i] + "," + digits[i:]
	}
	return digits
}

func formatTime(layout string) func(*timestamppb.Timestamp) string {
	return func(t *timestamppb.Timestamp) string {
		if t == nil {
			return ""
		}
		return t.AsTime().Format(layout)
	}
}

// prose shows the authority's words, in which backticks mark commands.
func prose(text string) template.HTML {
	parts := strings.Split(display.Text(text), "`")
	for i, part := range parts {
		if parts[i] = template.HTMLEscapeString(part); i%2 == 1 && i < len(parts)-1 {
			parts[i] = "<code>" + parts[i] + "</code>"
		} else if i%2 == 1 {
			parts[i] = "`" + parts[i]
		}
	}
	return template.HTML(strings.Join(parts, "")) //nolint:gosec // Each part is escaped.
}

// count gives a number with its noun.
func count(n uint64, one, several string) string {
	if n == 1 {
		return "1 " + one
	}
	return number(n) + " " + several
}

// sentence makes one of a message.
func sentence(text string) string {
	first, size := utf8.DecodeRuneInString(text)
	return strings.ToUpper(string(first)) + strings.TrimSuffix(text[size:], ".") + "."
}
