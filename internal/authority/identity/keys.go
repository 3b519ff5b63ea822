package identity

import (
	"cmp"
	"context"
	"crypto/rsa"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/go-jose/go-jose/v4"
)

const (
	// maxKeys bounds the work that a JWT which names no key can cause.
	maxKeys    = 256
	minRSABits = 2048
)

var errWrongSigner = errors.New("no key fits the signature")

// keySource has an issuer's keys.
type keySource interface {
	// verify returns the payload. Any error but errWrongSigner means that it cannot tell just now.
	verify(ctx context.Context, signed *jose.JSONWebSignature) ([]byte, error)
}

func newKeySource(issuer Issuer, now func() time.Time) (keySource, error) {
	if issuer.JWKS == "" {
		discovery, err := newDiscovery(issuer)
		if err != nil {
			return nil, err
		}
		return &keyCache{fetch: discovery.fetchKeys, now: now}, nil
	}
	if issuer.CA != "" {
		return nil, errors.New("with jwks nothing is fetched, so ca has no use; remove one of them")
	}
	keys, unusable, err := parseKeySet([]byte(issuer.JWKS))
	if err = cmp.Or(err, unusable); err != nil {
		return nil, fmt.Errorf("in jwks, %w; give the public keys as the issuer serves them at its jwks_uri", err)
	}
	return keys, nil
}

// keySet holds public keys.
type keySet []jose.JSONWebKey

// parseKeySet returns the keys that can check a signature, and what is wrong with the first that cannot.
// An issuer may publish a key of a new type beside those that it uses.
func parseKeySet(text []byte) (keys keySet, unusable, err error) {
	var set struct {
		Keys []json.RawMessage `json:"keys"`
	}
	if json.Unmarshal(text, &set) != nil || set.Keys == nil {
		return nil, nil, errors.New(`the text is no JSON of the form {"keys": [...]}`)
	}
	if len(set.Keys) > maxKeys {
		return nil, nil, fmt.Errorf("there are more than %d keys", maxKeys)
	}
	for i, raw := range set.Keys {
		if key, err := parseKey(raw); err != nil {
			unusable = cmp.Or(unusable, fmt.Errorf("key %d %w", i+1, err))
		} else if key.Use == "" || key.Use == "sig" {
			keys = append(keys, key)
		}
	}
	return keys, unusable, nil
}

func parseKey(text []byte) (key jose.JSONWebKey, err error) {
	if key.UnmarshalJSON(text) != nil {
		return key, errors.New("is no well-formed RSA, EC or Ed25519 key")
	}
	if !key.IsPublic() {
		return key, errors.New("is a private key or a shared secret")
	}
	if public, ok := key.Key.(*rsa.PublicKey); ok && public.N.BitLen() < minRSABits {
		return key, fmt.Errorf("has fewer than %d bits", minRSABits)
	}
	return key, nil
}

func (s keySet) verify(_ context.Context, signed *jose.JSONWebSignature) ([]byte, error) {
	header := signed.Signatures[0].Header
	for _, key := range s {
		if key.KeyID != "" && header.KeyID != "" && key.KeyID != header.KeyID || key.Algorithm != "" && key.Algorithm != header.Algorithm {
			continue
		}
		if payload, err := signed.Verify(key.Key); err == nil {
			return payload, nil
		}
	}
	return nil, errWrongSigner
}

// hasKeyNamedIn reports whether the set has a key with the id that a signature gives.
func (s keySet) hasKeyNamedIn(signed *jose.JSONWebSignature) bool {
	id := signed.Signatures[0].Header.KeyID
	return id != "" && slices.ContainsFunc(s, func(key jose.JSONWebKey) bool { return key.KeyID == id })
}
