package custody

import (
	"context"
	"crypto"
	"crypto/rand"
	"errors"
	"fmt"
	"regexp"
	"strings"

	"go.step.sm/crypto/kms/apiv1"
	"go.step.sm/crypto/kms/pkcs11"

	"github.com/fleetpki/fleetpki/ca"
)

const referenceFormat = "# This key is in the PKCS#11 token, as this object:\n%s\n"

// ErrWrongPIN means that a token refused the PIN, which must not be tried again and again.
var ErrWrongPIN = errors.New("the PIN is wrong, and a token may lock after a few tries")

// reference finds the object in a key file that stands for a key in the token.
var reference = regexp.MustCompile(`(?m)^pkcs11:id=[0-9a-f]+;object=[\w-]+$`)

var tokenKeyTypes = map[ca.KeyType]apiv1.CreateKeyRequest{
	ca.ECP256:  {SignatureAlgorithm: apiv1.ECDSAWithSHA256},
	ca.ECP384:  {SignatureAlgorithm: apiv1.ECDSAWithSHA384},
	ca.RSA2048: {SignatureAlgorithm: apiv1.SHA256WithRSA, Bits: 2048},
	ca.RSA3072: {SignatureAlgorithm: apiv1.SHA256WithRSA, Bits: 3072},
	ca.RSA4096: {SignatureAlgorithm: apiv1.SHA256WithRSA, Bits: 4096},
}

// token is safe for concurrent use: each signature takes a session of its own from a pool.
type token struct {
	uri *TokenURI
	kms *pkcs11.PKCS11
}

type tokenKey struct {
	crypto.Signer
	object string
}

func openToken(ctx context.Context, uri *TokenURI, secrets *Secrets) (*token, error) {
	pin, err := secrets.pin(uri)
	if err != nil {
		return nil, err
	}
	// The library quotes its URI in errors, so the PIN goes beside it.
	kms, err := pkcs11.New(ctx, apiv1.Options{URI: uri.address(), Pin: pin})
	if err != nil {
		return nil, fmt.Errorf("cannot open the token %s: %w; %w", uri.address(), err, tokenAdvice(err))
	}
	return &token{uri, kms}, nil
}

// tokenAdvice goes by the text, as the library's error types exist only with cgo.
func tokenAdvice(err error) error {
	switch text := err.Error(); {
	case strings.Contains(text, "without cgo"):
		return errors.New("use a fleetpki that was built with CGO_ENABLED=1")
	case strings.Contains(text, "CKR_PIN_LOCKED"):
		return errors.New("have the token's security officer unlock the PIN")
	case strings.Contains(text, "CKR_PIN_"):
		return ErrWrongPIN
	default:
		return errors.New("check module-path and the token's name, and that this user may use the token")
	}
}

// generate makes a key that is sensitive and cannot be extracted.
func (t *token) generate(keyType ca.KeyType, label string) (crypto.Signer, error) {
	keyType, err := ca.ParseKeyType(string(keyType))
	if err != nil {
		return nil, err
	}
	var id [16]byte
	_, _ = rand.Read(id[:]) // It never returns an error.
	request := tokenKeyTypes[keyType]
	request.Name = fmt.Sprintf("pkcs11:id=%x;object=fleetpki-%s-%x", id, label, id[:4])
	if _, err := t.kms.CreateKey(&request); err != nil {
		return nil, fmt.Errorf("the token %s made no %s key: %w; check that it has room, and supports that type", t.uri.address(), keyType, err)
	}
	return t.find(request.Name)
}

func (t *token) find(object string) (crypto.Signer, error) {
	key, err := t.kms.CreateSigner(&apiv1.CreateSignerRequest{SigningKey: object})
	if err != nil {
		return nil, fmt.Errorf("the token %s does not yield %s: %w; check that it is the token that the key was made in, and that this user may read its objects", t.uri.address(), object, err)
	}
	return tokenKey{key, object}, nil
}
