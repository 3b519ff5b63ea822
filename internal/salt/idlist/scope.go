package idlist

import (
	"fmt"
	"slices"
	"unicode/utf8"

	"github.com/fleetpki/fleetpki/internal/base/glob"
)

// Scope is the globs of the ids that one master serves. Without any, it serves them all.
type Scope []string

// Has reports whether the master serves an id. Letter case matters, as it does to Salt.
func (s Scope) Has(id string) bool { return len(s) == 0 || glob.MatchAny(s, id) }

// A scope is sent with every report of its frontend, so it is bounded.
const maxGlobs, maxGlobSize = 200, 300

// Check fails for a scope that is too large, or is not text.
func (s Scope) Check() error {
	if len(s) > maxGlobs || slices.ContainsFunc(s, func(g string) bool { return g == "" || len(g) > maxGlobSize || !utf8.ValidString(g) }) {
		return fmt.Errorf("--salt-keys takes at most %d globs, each of 1 to %d bytes of UTF-8; write fewer and wider ones", maxGlobs, maxGlobSize)
	}
	return nil
}
