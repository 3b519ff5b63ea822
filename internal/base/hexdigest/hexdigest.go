// Package hexdigest reads fingerprints as people paste them.
package hexdigest

import "strings"

var decoration = strings.NewReplacer("(sha256)", "", "sha256", "", "fingerprint=", "", ":", "")

// Bare returns a fingerprint in lower case, without spaces, colons, or the label
// that Puppet or OpenSSL puts first.
func Bare(fingerprint string) string {
	return decoration.Replace(strings.ToLower(strings.Join(strings.Fields(fingerprint), "")))
}
