package token

import (
	"bytes"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"regexp"
	"slices"
	"strings"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

const (
	prefix      = "fleetpki1."
	payloadSize = sha256.Size + ed25519.SeedSize
	maxFileSize = 4 << 10
)

// pasted matches a token, whole or not, but no file name such as "fleetpki1.token".
var pasted = regexp.MustCompile(regexp.QuoteMeta(prefix) + `[\w-]{40}`)

// Token is a secret. It prints as its id, so that it cannot reach a log by accident.
type Token struct {
	root [sha256.Size]byte
	key  ed25519.PrivateKey
}

// New makes a token for the CA with this pin.
func New(root [sha256.Size]byte) (Token, error) {
	_, key, err := ed25519.GenerateKey(rand.Reader)
	return Token{root, key}, err
}

// Parse reads a token. Its errors never quote the text.
func Parse(text string) (Token, error) {
	// Mail and chat wrap long lines.
	body, ok := strings.CutPrefix(strings.Join(strings.Fields(text), ""), prefix)
	if !ok {
		return Token{}, errors.New("this is not a fleetpki token; it should hold just the line that `fleetpki token create` printed")
	}
	raw, err := base64.RawURLEncoding.Strict().DecodeString(body)
	if err != nil || len(raw) != payloadSize+crc32.Size || !bytes.Equal(raw, withChecksum(raw[:payloadSize])) {
		return Token{}, errors.New("the token is cut short or mistyped; copy the whole line again")
	}
	return Token{[sha256.Size]byte(raw), ed25519.NewKeyFromSeed(raw[sha256.Size:payloadSize])}, nil
}

// Read parses the token in a file, or on standard input if path is "-".
func Read(path string) (Token, error) {
	var text []byte
	var err error
	if path == "-" {
		text, err = io.ReadAll(io.LimitReader(os.Stdin, maxFileSize))
		text = textfile.Normalize(text)
	} else {
		text, err = textfile.Read(path, maxFileSize)
	}
	if err != nil && pasted.MatchString(path) {
		return Token{}, errors.New("--token-file takes a file's name, not the token; save the token to a file, or pipe it to `--token-file -`")
	}
	if err != nil {
		return Token{}, fmt.Errorf("read the token: %w", err)
	}
	var lines []string
	for _, line := range textfile.Lines(text) {
		lines = append(lines, line.Text)
	}
	t, err := Parse(strings.Join(lines, ""))
	if err != nil {
		return Token{}, fmt.Errorf("%s: %w", path, err)
	}
	return t, nil
}

func withChecksum(payload []byte) []byte {
	return binary.BigEndian.AppendUint32(slices.Clone(payload), crc32.ChecksumIEEE(payload))
}

// Reveal returns the token as the operator passes it on.
func (t Token) Reveal() string {
	return prefix + base64.RawURLEncoding.EncodeToString(withChecksum(slices.Concat(t.root[:], t.key.Seed())))
}

func (t Token) String() string { return "token " + ID(t.PublicKey()) }

// Format keeps verbs that pass over String, such as %#v, from printing the seed.
func (t Token) Format(f fmt.State, _ rune) { _, _ = io.WriteString(f, t.String()) }

// Root returns the pin of the CA to trust; see peerid.Pin.
func (t Token) Root() [sha256.Size]byte { return t.root }

// PublicKey returns the half that the authority keeps.
func (t Token) PublicKey() []byte { return slices.Clone(t.key[ed25519.SeedSize:]) }

// ID returns the short, harmless name of the token with this public key.
func ID(publicKey []byte) string {
	sum := sha256.Sum256(publicKey)
	return hex.EncodeToString(sum[:8])
}

// Claim is what a token's holder asks for. Signing it keeps a frontend on the
// way from spending the token on anything else.
type Claim struct {
	// Purpose is "join ROLE_ADMIN" or the like.
	Purpose string
	// Name is empty for frontends and admins, whose token alone names them.
	Name string
	// PublicKey is a SubjectPublicKeyInfo in DER.
	PublicKey []byte
}

// JoinClaim asks for a frontend's or an admin's certificate.
func JoinClaim(role pb.Role, publicKey []byte) Claim {
	return Claim{Purpose: "join " + role.String(), PublicKey: publicKey}
}

func (c Claim) message() []byte {
	return fmt.Appendf(nil, "fleetpki token proof 1\n%s\n%x\n%x", c.Purpose, c.Name, c.PublicKey)
}

// Prove signs a claim.
func (t Token) Prove(c Claim) *pb.TokenProof {
	return &pb.TokenProof{TokenKey: t.PublicKey(), Signature: ed25519.Sign(t.key, c.message())}
}

// ProvedBy reports whether proof was made for this claim by the token that it names.
func (c Claim) ProvedBy(proof *pb.TokenProof) bool {
	return len(proof.GetTokenKey()) == ed25519.PublicKeySize &&
		ed25519.Verify(proof.GetTokenKey(), c.message(), proof.GetSignature())
}

const proofPrefix = "fleetpki-proof1."

// embedded matches a token, also one that was cut short or wrapped on its way.
var embedded = regexp.MustCompile(regexp.QuoteMeta(prefix) + `[\w\s-]{40,}`)

// PuppetClaim asks for a host's certificate.
func PuppetClaim(name string, publicKey []byte) Claim {
	return Claim{Purpose: "enrol puppet", Name: name, PublicKey: publicKey}
}

// SaltClaim asks for a minion's key to be accepted.
func SaltClaim(id string, publicKey []byte) Claim {
	return Claim{Purpose: "enrol salt", Name: id, PublicKey: publicKey}
}

// EncodeProof returns a proof as the challengePassword of a request. Unlike the token, it is no secret.
func EncodeProof(proof *pb.TokenProof) string {
	return proofPrefix + base64.RawURLEncoding.EncodeToString(slices.Concat(proof.GetTokenKey(), proof.GetSignature()))
}

// DecodeProof returns the proof that a challengePassword is, or nil.
func DecodeProof(text string) *pb.TokenProof {
	body, ok := strings.CutPrefix(text, proofPrefix)
	if !ok {
		return nil
	}
	raw, err := base64.RawURLEncoding.DecodeString(body)
	if err != nil || len(raw) < ed25519.PublicKeySize {
		return &pb.TokenProof{}
	}
	return &pb.TokenProof{TokenKey: raw[:ed25519.PublicKeySize], Signature: raw[ed25519.PublicKeySize:]}
}

// Within reports whether text holds a token, or most of one.
func Within(text string) bool { return embedded.MatchString(text) }

// Shown reports whether text seems to hold a token, the proof of one or an identity. It checks none of them.
func Shown(text string) bool {
	return Within(text) || strings.Contains(text, proofPrefix) || strings.Contains(text, identityPrefix)
}

// BlankOut returns a copy of der in which secret is overwritten. Lengths stay, so der still parses.
func BlankOut(der []byte, secret string) []byte {
	return bytes.ReplaceAll(der, []byte(secret), bytes.Repeat([]byte("x"), len(secret)))
}
