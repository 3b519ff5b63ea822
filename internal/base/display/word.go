package display

import (
	"fmt"
	"strings"
)

// Word turns an enum value such as ACTION_TOKEN_CREATED into "token_created".
// The unspecified value is empty, and one from a newer authority is its number.
func Word(value fmt.Stringer) string {
	_, name, known := strings.Cut(value.String(), "_")
	switch {
	case !known:
		return value.String()
	case name == "UNSPECIFIED":
		return ""
	default:
		return strings.ToLower(name)
	}
}
