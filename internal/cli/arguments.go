package cli

import (
	"os"
	"regexp"
	"strings"
	"unsafe"
)

// holdsSecret matches a PKCS#11 URI with its PIN, and a database's URL with its password.
var holdsSecret = regexp.MustCompile(`(?i)pin-value=|password=|://[^/]*:.*@`)

// hideSecretArguments blanks such arguments where other users can read them, as `ps` does.
// On Unix the strings of os.Args are that very memory, so os.Args gets copies.
func hideSecretArguments() {
	for i, argument := range os.Args {
		if holdsSecret.MatchString(argument) {
			os.Args[i] = strings.Clone(argument)
			copy(unsafe.Slice(unsafe.StringData(argument), len(argument)), strings.Repeat("*", len(argument))) //nolint:gosec // There is no other way to it.
		}
	}
}
