package identity

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"strings"

	"github.com/fleetpki/fleetpki/internal/base/netaddr"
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
	if u, err := url.Parse(i.URL); i.JWKS == "" && (err != nil || u.Host == "" || u.Scheme != "https" && (u.Scheme != "http" || !netaddr.IsLoopback(u.Hostname()))) {
		return errors.New("its keys would be fetched from the issuer, which is no https URL; correct that, or give them in jwks")
	}
	return nil
}

// Verified is a JWT whose signature, issuer, audience and time hold.
type Verified struct {
	// Issuers are the names of the identities under which it holds. Two may share an issuer.
	Issuers []string
	// JSON is the payload.
	JSON []byte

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
