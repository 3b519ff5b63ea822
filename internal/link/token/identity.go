package token

import (
	"crypto/sha256"
	"fmt"
	"strings"
)

const (
	identityPrefix = "fleetpki-identity1."
	// AudiencePrefix begins the audience of every host's JWT.
	AudiencePrefix = "fleetpki-host-"
	// MaxJWTSize bounds a JWT. That of a user in two hundred groups has about 12 KiB.
	MaxJWTSize = 16 << 10
)

// Audience returns what a host's JWT must be for, under the CA with this pin. It does for a JWT
// what Prove does for a token: nobody on the way can spend it on another fleet, kind, name or key.
func (c Claim) Audience(pin [sha256.Size]byte) string {
	return fmt.Sprintf("%s%x", AudiencePrefix, sha256.Sum256(fmt.Appendf(nil, "fleetpki audience 1\n%x\n%s", pin, c.message())))
}

// EncodeIdentity returns a JWT as the challengePassword of a request.
func EncodeIdentity(jwt string) string { return identityPrefix + jwt }

// DecodeIdentity returns the JWT that a challengePassword carries, unchecked.
func DecodeIdentity(password string) (jwt string, ok bool) {
	if jwt, ok = strings.CutPrefix(password, identityPrefix); !ok {
		return "", false
	}
	return jwt, true
}
