package saltkey

import (
	"crypto"
	_ "crypto/md5" //nolint:gosec // Shown for comparison with old masters; no decision rests on it.
	"crypto/rand"
	"crypto/rsa"
	_ "crypto/sha1" //nolint:gosec // As above.
	_ "crypto/sha256"
	_ "crypto/sha3"
	_ "crypto/sha512"
	"crypto/x509"
	"encoding/pem"
	"maps"
	"slices"
	"strings"

	_ "golang.org/x/crypto/blake2b" // These register their hashes.
	_ "golang.org/x/crypto/blake2s"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/keystore"
)

const (
	// DefaultKeySize is Salt's default, and the least that the authority takes.
	DefaultKeySize = 2048
	maxKeySize     = 16384
)

// Pair is the content of a minion.pem and its minion.pub, which Salt writes without a final newline.
type Pair struct{ Private, Public string }

// CheckKeySize refuses a size that the authority would not accept from a minion.
func CheckKeySize(bits int) error {
	if bits < DefaultKeySize || bits > maxKeySize {
		return errkind.Invalid.Errorf("the keysize must be from %d to %d, not %d", DefaultKeySize, maxKeySize, bits)
	}
	return nil
}

// Generate makes an RSA key pair, and stores nothing.
func Generate(bits int) (Pair, error) {
	if err := CheckKeySize(bits); err != nil {
		return Pair{}, err
	}
	key, err := rsa.GenerateKey(rand.Reader, bits)
	if err != nil {
		return Pair{}, err
	}
	public, err := keystore.PublicText(&key.PublicKey)
	private := pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(key)})
	return Pair{Private: strings.TrimSpace(string(private)), Public: strings.TrimSpace(public)}, err
}

// Hash is a value of Salt's hash_type.
type Hash crypto.Hash

// DefaultHash is Salt's default.
const DefaultHash = Hash(crypto.SHA256)

// hashes are those of Python's hashlib that have a fixed length, which are all that Salt can use.
var hashes = map[string]crypto.Hash{
	"md5": crypto.MD5, "sha1": crypto.SHA1, "sha224": crypto.SHA224,
	"sha256": crypto.SHA256, "sha384": crypto.SHA384, "sha512": crypto.SHA512,
	"sha3_224": crypto.SHA3_224, "sha3_256": crypto.SHA3_256, "sha3_384": crypto.SHA3_384, "sha3_512": crypto.SHA3_512,
	"blake2b": crypto.BLAKE2b_512, "blake2s": crypto.BLAKE2s_256,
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
