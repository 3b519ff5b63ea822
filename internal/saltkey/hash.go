package saltkey

import (
	"crypto"
	_ "crypto/md5"  //nolint:gosec // Shown for comparison with old masters; no decision rests on it.
	_ "crypto/sha1" //nolint:gosec // As above.
	_ "crypto/sha256"
	_ "crypto/sha512"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/fleetpki/fleetpki/internal/errkind"
)

// Hash is a value of Salt's hash_type.
type Hash crypto.Hash

// DefaultHash is Salt's default.
const DefaultHash = Hash(crypto.SHA256)

var hashes = map[string]crypto.Hash{
	"md5": crypto.MD5, "sha1": crypto.SHA1, "sha224": crypto.SHA224,
	"sha256": crypto.SHA256, "sha384": crypto.SHA384, "sha512": crypto.SHA512,
}

// ParseHash reads a name such as "sha256".
func ParseHash(name string) (Hash, error) {
	hash, known := hashes[strings.ToLower(name)]
	if !known {
		return 0, errkind.Invalid.Errorf("%q is not a hash type; use one of %s", name, strings.Join(slices.Sorted(maps.Keys(hashes)), ", "))
	}
	return Hash(hash), nil
}

// Fingerprint is keystore.Fingerprint for any hash.
func (h Hash) Fingerprint(text string) string {
	lines := slices.DeleteFunc(strings.SplitAfter(strings.ReplaceAll(text, "\r\n", "\n"), "\n"), func(line string) bool {
		return strings.Trim(line, " \t\r\n\v\f") == ""
	})
	digest := crypto.Hash(h).New()
	for i := 1; i < len(lines)-1; i++ {
		digest.Write([]byte(lines[i]))
	}
	return strings.ReplaceAll(fmt.Sprintf("% x", digest.Sum(nil)), " ", ":")
}
