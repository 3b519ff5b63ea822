package keystore

import (
	"fmt"
	"strings"
	"unicode/utf8"
)

const (
	maxIDLength = 255
	// keyCacheName is the list of ids that a master may keep among its accepted keys.
	keyCacheName = ".key_cache"
)

// CheckID returns an error matching [ErrInvalidID] unless a master can keep a
// key under id. Like Salt it allows spaces, newlines and glob characters, so a
// valid id is still untrusted text: quote it, and never use it as a pattern.
func CheckID(id string) error {
	var cause string
	switch {
	case id == "":
		cause = "is empty"
	case len(id) > maxIDLength:
		cause = fmt.Sprintf("is %d bytes long, and a file name holds %d", len(id), maxIDLength)
		id = id[:32] + "..."
	case !utf8.ValidString(id):
		cause = "is not valid UTF-8"
	case id == "." || id == "..":
		cause = "names a directory"
	case strings.ContainsAny(id, "/\\\x00"):
		cause = "contains a slash, a backslash or a NUL"
	case id == keyCacheName:
		cause = "is the name of Salt's key cache"
	default:
		return nil
	}
	return fmt.Errorf("%w: %q %s; set another id in the minion's configuration", ErrInvalidID, id, cause)
}
