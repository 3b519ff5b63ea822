package console

import (
	"fmt"
	"html/template"
	"strconv"
	"strings"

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
	"number":  number,
	"date":    formatTime("2006-01-02"),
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
