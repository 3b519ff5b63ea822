package identity

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/fleetpki/fleetpki/internal/link/peerid"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/internal/state"
)

// Issuer is one entry under identities in the policy.
type Issuer struct {
	// Name is what rules call it, and URL is the iss of its JWTs.
	Name, URL string
	// JWKS, if set, holds its keys. Otherwise they come by OIDC discovery.
	JWKS string
	// CA, if set, holds in PEM the CAs that its server is checked against, in place of the system's.
	CA string
	// Audience is what the JWTs of admins and salt-api clients must be for. A host's is derived from its name and key.
	Audience string
}

// Check says what is wrong with the entry, without dialling anything.
func (i Issuer) Check() error {
	if strings.HasPrefix(i.Audience, token.AudiencePrefix) {
		return fmt.Errorf("audiences that begin with %s are those of hosts; choose another", token.AudiencePrefix)
	}
	_, err := newKeySource(i, time.Now)
	return err
}

// Audiences returns what a host's JWT may be for: one audience for each fingerprint that the host may have pinned.
func Audiences(trust *state.Trust, claim token.Claim) []string {
	var audiences []string
	for _, pin := range peerid.Pins(trust.Chain.Root(), trust.Issuers, trust.Succession) {
		audiences = append(audiences, claim.Audience(pin))
	}
	return audiences
}

// Verified is a JWT whose signature, issuer, audience and time hold.
type Verified struct {
	// Issuers are the names of the identities under which it holds. Two may share an issuer.
	Issuers []string
	// JSON is the payload.
	JSON []byte
	// Issued is zero if the JWT does not say.
	Issued, Expires time.Time

	claims map[string]any
}

// NewVerified reads the payload of a JWT that has been verified.
func NewVerified(issuers []string, payload []byte) (*Verified, error) {
	v := &Verified{Issuers: issuers, JSON: payload}
	decoder := json.NewDecoder(bytes.NewReader(payload))
	decoder.UseNumber() // An account's number must not be rounded.
	return v, decoder.Decode(&v.claims)
}

// Values returns the claim at a path as text: one value, or the items of a list. It is empty for an object, or for nothing.
func (v *Verified) Values(path ...string) []string {
	var value any = v.claims
	for _, key := range path {
		object, _ := value.(map[string]any)
		value = object[key]
	}
	items, isList := value.([]any)
	if !isList {
		items = []any{value}
	}
	var texts []string
	for _, item := range items {
		switch item := item.(type) {
		case string:
			texts = append(texts, item)
		case json.Number, bool:
			texts = append(texts, fmt.Sprint(item))
		}
	}
	return texts
}

// Subject returns the claim sub.
func (v *Verified) Subject() string { return strings.Join(v.Values("sub"), " ") }

// User returns the claim email, or sub if there is none or its issuer says that anyone could have typed it.
func (v *Verified) User() string {
	if email := v.Values("email"); len(email) == 1 && email[0] != "" && !slices.Contains(v.Values("email_verified"), "false") {
		return email[0]
	}
	return v.Subject()
}
