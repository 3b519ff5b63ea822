package keystore

import (
	"crypto"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/x509"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strings"
	"unicode/utf8"

	"golang.org/x/crypto/ssh"

	"github.com/fleetpki/fleetpki/internal/base/textfile"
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

// grade orders the spellings of one key, the most usual first.
type grade int

const (
	asSaltWrites grade = iota
	asSaltWritesOnWindows
	readByAll
	readBySome
	readByNone
)

// spelling is what stands in the way of a master reading a key's text. The
// zero value means that nothing does.
type spelling struct {
	grade grade
	quirk string
}

var (
	spelledWithBOM     = spelling{readBySome, "begins with a byte order mark, which a master using pycryptodome cannot read"}
	spelledWithComment = spelling{readBySome, "begins with a comment, which a master using pycryptodome cannot read"}
	spelledPKCS1       = spelling{readBySome, "is in PKCS#1 form, which a master using M2Crypto cannot read"}
	spelledMislabelled = spelling{readBySome, "is PKCS#1 under the label PUBLIC KEY, which only a master using pycryptodome reads"}
	spelledOpenSSH     = spelling{readBySome, "is in OpenSSH form, which only a master using pycryptodome reads"}
	spelledIndented    = spelling{readByNone, "is indented, which no master can read"}
	spelledOnOneLine   = spelling{readByNone, "is all on one line, which no master can read"}
)

func worst(a, b spelling) spelling {
	if b.grade > a.grade {
		return b
	}
	return a
}

func (k Key) grade() grade {
	if k.spelling.quirk != "" {
		return k.spelling.grade
	}
	usual, err := MasterText(k)
	if err != nil {
		return readByNone
	}
	switch usual {
	case trim(k.Text):
		return asSaltWrites
	case withLF(trim(k.Text)):
		return asSaltWritesOnWindows
	default:
		return readByAll
	}
}

// respelledBy reports whether key's text should replace that of the claim to
// the same key. Offering a key proves no possession of it, and Salt locks out a
// minion whose text differs from the stored one. So the text only ever moves
// towards what Salt itself writes, and cannot be flipped to and fro.
func (c Claim) respelledBy(key Key) bool {
	if c.State == Accepted {
		// An upgraded minion starts to send LF where it sent CRLF.
		stored, offered := trim(c.Text), trim(key.Text)
		return offered != stored && offered == withLF(stored) && key.Warning() == ""
	}
	stored, err := ParseKey([]byte(c.Text))
	return err != nil || key.grade() < stored.grade()
}

const (
	fixRewrite    = "on the minion, rewrite it with: openssl rsa -in minion.pem -pubout -out minion.pub"
	fixRegenerate = "remove minion.pem and minion.pub and restart the minion to make a new pair"
)

var (
	errEmpty      = errors.New("the text is empty; " + fixRewrite)
	errNotAKey    = errors.New("the text is not a PEM public key; " + fixRewrite)
	errDamaged    = errors.New("the key is cut short or damaged; " + fixRewrite)
	errSeveral    = errors.New("the text holds more than one key; " + fixRewrite)
	errStrayText  = errors.New("there is other text around the key; " + fixRewrite)
	errMarkerLine = errors.New("key data shares a line with BEGIN or END; " + fixRewrite)
	errNotRSA     = errors.New("it is not an RSA key, the only kind that Salt can use; " + fixRegenerate)
	errPrivate    = errors.New("it is a private key, which must now count as exposed; " + fixRegenerate)
)

var (
	pemBegin = regexp.MustCompile(`-----BEGIN ((?:RSA )?PUBLIC KEY)-----`)
	sshType  = regexp.MustCompile(`(?:ssh|ecdsa-sha2)-[a-z0-9]+ AAAA`)
)

// decode finds the key in text. Salt's three crypto libraries each skip
// different things, and encoding/pem others again, so this allows only layouts
// in which all of them find either the same key or none.
func decode(text string) (*rsa.PublicKey, spelling, error) {
	// The text is valid UTF-8, so decoding can only take a byte order mark off it. Line endings stay, as they matter to Salt.
	decoded, _ := io.ReadAll(textfile.Decode(strings.NewReader(trim(text))))
	hasBOM := len(decoded) < len(trim(text))
	text = trim(string(decoded))
	sshKeys := len(sshType.FindAllStringIndex(text, 2))
	decodeForm := decodePEM
	switch {
	case text == "":
		return nil, spelling{}, errEmpty
	case strings.Contains(text, "PRIVATE KEY"):
		return nil, spelling{}, errPrivate
	case strings.Count(text, "-----BEGIN")+sshKeys > 1:
		return nil, spelling{}, errSeveral
	case sshKeys == 1:
		decodeForm = decodeOpenSSH
	}
	public, found, err := decodeForm(text)
	if hasBOM {
		found = worst(found, spelledWithBOM)
	}
	return public, found, err
}

func decodePEM(text string) (*rsa.PublicKey, spelling, error) {
	begin := pemBegin.FindStringSubmatchIndex(text)
	if begin == nil {
		return nil, spelling{}, errNotAKey
	}
	before, label := text[:begin[0]], text[begin[2]:begin[3]]
	body, after, complete := strings.Cut(text[begin[1]:], "-----END "+label+"-----")
	if !complete {
		return nil, spelling{}, errDamaged
	}
	if !onlyComments(before) || (after != "" && after != `\n`) {
		return nil, spelling{}, errStrayText
	}
	encoded, found, err := unwrap(body)
	if err != nil {
		return nil, spelling{}, err
	}
	if after != "" && found != spelledOnOneLine {
		return nil, spelling{}, errStrayText
	}
	if before != "" {
		found = worst(found, spelledWithComment)
	}
	if !strings.HasSuffix("\n"+before, "\n") {
		found = worst(found, spelledIndented)
	}
	public, structure, err := decodeDER(encoded, label)
	return public, worst(found, structure), err
}

func onlyComments(text string) bool {
	for line := range strings.Lines(text) {
		if trim(line) != "" && (trim(line)[0] != '#' || !strings.HasSuffix(line, "\n")) {
			return false
		}
	}
	return true
}

// unwrap returns the base64 that stands between the BEGIN and END markers.
func unwrap(body string) (string, spelling, error) {
	if !strings.ContainsAny(body, "\t\r\n\v\f") {
		return strings.NewReplacer(" ", "", `\n`, "", `\r`, "").Replace(body), spelledOnOneLine, nil
	}
	// Salt's fingerprint skips the first and the last line. With data on those,
	// an unauthenticated client could build a larger key around the lines of a
	// genuine one, and it would show the genuine fingerprint.
	lines := strings.Split(body, "\n")
	beforeEnd := lines[len(lines)-1]
	if trim(lines[0]) != "" || trim(beforeEnd) != "" {
		return "", spelling{}, errMarkerLine
	}
	var found spelling
	if beforeEnd != "" {
		found = spelledIndented
	}
	words := strings.FieldsFunc(body, func(r rune) bool { return strings.ContainsRune(asciiSpace, r) })
	return strings.Join(words, ""), found, nil
}

// decodeDER tries both structures under either label, as some releases of
// pycryptodome wrote one under the label of the other.
func decodeDER(encoded, label string) (*rsa.PublicKey, spelling, error) {
	der, err := base64.StdEncoding.DecodeString(encoded)
	if err != nil {
		return nil, spelling{}, errDamaged
	}
	if parsed, err := x509.ParsePKIXPublicKey(der); err == nil {
		public, ok := parsed.(*rsa.PublicKey)
		if !ok {
			return nil, spelling{}, errNotRSA
		}
		return public, spelling{}, nil
	}
	public, err := x509.ParsePKCS1PublicKey(der)
	if err != nil {
		return nil, spelling{}, errDamaged
	}
	if label == "PUBLIC KEY" {
		return public, spelledMislabelled, nil
	}
	return public, spelledPKCS1, nil
}

func decodeOpenSSH(text string) (*rsa.PublicKey, spelling, error) {
	if sshType.FindStringIndex(text)[0] != 0 || strings.ContainsAny(text, "\r\n") {
		return nil, spelling{}, errStrayText
	}
	fields := strings.Split(text, " ")
	if fields[0] != ssh.KeyAlgoRSA {
		return nil, spelling{}, errNotRSA
	}
	wire, err := base64.StdEncoding.DecodeString(fields[1])
	if err != nil {
		return nil, spelling{}, errDamaged
	}
	parsed, err := ssh.ParsePublicKey(wire)
	if err != nil {
		return nil, spelling{}, errDamaged
	}
	if plain, ok := parsed.(ssh.CryptoPublicKey); ok {
		if public, ok := plain.CryptoPublicKey().(*rsa.PublicKey); ok {
			return public, spelledOpenSSH, nil
		}
	}
	return nil, spelling{}, errNotRSA
}
