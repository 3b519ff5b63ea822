package cmdline

import (
	"cmp"
	"strings"
)

// KeyHint returns a clause to follow "unknown key": the nearest known key, or else all of them.
func KeyHint(typed string, known []string) string {
	return cmp.Or(didYouMean(typed, "", known), "; the keys are "+strings.Join(known, ", "))
}
