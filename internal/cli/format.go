package cli

import (
	"slices"
	"strings"
	"time"

	"github.com/fleetpki/fleetpki/internal/cli/ui"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/fleetpki/fleetpki/internal/base/display"
)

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

// clauses joins those parts of a remark that are not empty.
func clauses(parts ...string) string { return strings.Join(nonEmpty(parts...), "; ") }

// nonEmpty never returns nil, which JSON would print as null.
func nonEmpty(parts ...string) []string {
	return slices.DeleteFunc(ui.OrEmpty(parts), func(part string) bool { return part == "" })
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

func yesNo(yes bool) string {
	if yes {
		return "yes"
	}
	return "no"
}

func yesNoUnknown(yes *bool) string {
	if yes == nil {
		return "unknown"
	}
	return yesNo(*yes)
}
