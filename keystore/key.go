package keystore

import (
	"crypto"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/x509"
	"encoding/hex"
	"errors"
	"fmt"
	"strings"
	"unicode/utf8"
)

// MaxKeySize is the longest key text, in bytes, that [ParseKey] reads.
const MaxKeySize = 16 << 10

const (
	minKeyBits = 2048
	maxKeyBits = 16384

	asciiSpace = " \t\r\n\v\f"
)

// Key is a minion's public key, as returned by [ParseKey].
type Key struct {
	// Text is what the minion sent, byte for byte.
	Text string
	// Identity is the SHA-256 of the key's SubjectPublicKeyInfo, in lower-case
	// hex. It is the same for every spelling of one key.
	Identity string

	public   *rsa.PublicKey
	spelling spelling
}

// ParseKey reads one RSA public key of 2048 to 16384 bits, in PEM or OpenSSH
// form, also after the usual damage from editors and templates. Its errors
// match [ErrInvalidKey] and never quote the text, which might be a secret.
func ParseKey(text []byte) (Key, error) {
	key, err := parseKey(text)
	if err != nil {
		return Key{}, fmt.Errorf("%w: %w", ErrInvalidKey, err)
	}
	return key, nil
}

func parseKey(data []byte) (Key, error) {
	if len(data) > MaxKeySize {
		return Key{}, fmt.Errorf("the text is longer than %d bytes; %s", MaxKeySize, fixRewrite)
	}
	if !utf8.Valid(data) {
		return Key{}, errors.New("the text is not UTF-8; " + fixRewrite)
	}
	text := string(data)
	public, spelling, err := decode(text)
	if err != nil {
		return Key{}, err
	}
	if bits := public.N.BitLen(); bits < minKeyBits || bits > maxKeyBits {
		return Key{}, fmt.Errorf("the key has %d bits, not %d to %d; check the minion's keysize, then %s",
			bits, minKeyBits, maxKeyBits, fixRegenerate)
	}
	if public.N.Bit(0) == 0 || public.E < 3 || public.E%2 == 0 {
		return Key{}, errors.New("the modulus or exponent is impossible for RSA; " + fixRegenerate)
	}
	der, err := x509.MarshalPKIXPublicKey(public)
	if err != nil {
		return Key{}, err
	}
	identity := sha256.Sum256(der)
	return Key{Text: text, Identity: hex.EncodeToString(identity[:]), public: public, spelling: spelling}, nil
}

// Public returns the parsed key, which the caller must not change.
func (k Key) Public() *rsa.PublicKey { return k.public }

// Warning says why a stock master may refuse this key even once it is accepted
// and written as [FileText]. It is empty if every master reads the spelling.
func (k Key) Warning() string {
	if k.spelling.quirk == "" {
		return ""
	}
	return fmt.Sprintf("the key %s; %s", k.spelling.quirk, fixRewrite)
}

// Quirk is the cause in [Key.Warning] without the fix, and completes the sentence "The key ...".
func (k Key) Quirk() string { return k.spelling.quirk }

// Unreadable reports whether no master at all can read the key as it is spelled.
func (k Key) Unreadable() bool { return k.spelling.grade == readByNone }

// Fingerprint returns what "salt-key -f" prints for a file holding text. It
// hashes the lines between the first and the last, so it depends on the
// spelling, and all keys written on one line share it. Compare keys by identity.
func Fingerprint(text string) string { return FingerprintWith(crypto.SHA256, text) }

// FingerprintWith is [Fingerprint] for a master with another hash_type. The
// hash must be linked into the program.
func FingerprintWith(hash crypto.Hash, text string) string {
	var lines []string
	for line := range strings.Lines(text) {
		if trim(line) != "" {
			lines = append(lines, line)
		}
	}
	digest := hash.New()
	if len(lines) > 2 {
		digest.Write([]byte(withLF(strings.Join(lines[1:len(lines)-1], ""))))
	}
	return strings.ReplaceAll(fmt.Sprintf("% x", digest.Sum(nil)), " ", ":")
}

// FileText returns the content of a master's file for a key sent as text. Only
// the ends are tidied: Salt ignores those, and compares the rest byte for byte.
func FileText(text string) []byte { return []byte(trim(text) + "\n") }

func trim(text string) string { return strings.Trim(text, asciiSpace) }

func withLF(text string) string { return strings.ReplaceAll(text, "\r\n", "\n") }
