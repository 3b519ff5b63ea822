package saltkey

import (
	"crypto"
	_ "crypto/md5"  //nolint:gosec // Shown for comparison with old masters; no decision rests on it.
	_ "crypto/sha1" //nolint:gosec // As above.
	_ "crypto/sha256"
	_ "crypto/sha512"
	"maps"
	"slices"
	"strings"

	"github.com/fleetpki/fleetpki/internal/errkind"
	"github.com/fleetpki/fleetpki/keystore"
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

// Fingerprint returns what "salt-key -f" prints with this hash_type.
func (h Hash) Fingerprint(text string) string { return keystore.FingerprintWith(crypto.Hash(h), text) }
