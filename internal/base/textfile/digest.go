package textfile

import "strings"

var decoration = strings.NewReplacer("(sha256)", "", "sha256", "", "fingerprint=", "", ":", "")

// BareDigest returns a fingerprint in lower case, without spaces, colons, or the label
// that Puppet or OpenSSL puts first.
func BareDigest(fingerprint string) string {
	return decoration.Replace(strings.ToLower(strings.Join(strings.Fields(fingerprint), "")))
}
