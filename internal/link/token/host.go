package token

import (
	"bytes"
	"crypto/ed25519"
	"encoding/base64"
	"regexp"
	"slices"
	"strings"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
)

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

// BlankOut returns a copy of der in which secret is overwritten. Lengths stay, so der still parses.
func BlankOut(der []byte, secret string) []byte {
	return bytes.ReplaceAll(der, []byte(secret), bytes.Repeat([]byte("x"), len(secret)))
}
