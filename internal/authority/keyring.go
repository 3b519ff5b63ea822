package authority

import (
	"crypto"
	"crypto/x509"
	"fmt"
	"sync"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/custody"
	"github.com/fleetpki/fleetpki/internal/datadir"
	"github.com/fleetpki/fleetpki/internal/state"
)

// keyring holds the key of each CA that issues leaves.
type keyring struct {
	dir      datadir.Dir
	store    *custody.Keys
	onSigned Timer
	keys     sync.Map
}

// check fails unless every issuer can sign.
func (k *keyring) check(trust *state.Trust) error {
	for _, cert := range trust.Issuers {
		if _, err := k.issuer(cert); err != nil {
			return err
		}
	}
	return nil
}

// generate makes the key of a future CA, and returns it with its issuer id once it is durable.
func (k *keyring) generate(keyType ca.KeyType) (crypto.Signer, string, error) {
	key, err := k.store.Generate(keyType, "issuer")
	if err != nil {
		return nil, "", err
	}
	id, err := futureIssuerID(key)
	if err != nil {
		return nil, "", err
	}
	return key, id, k.store.Save(id, key)
}

func futureIssuerID(key crypto.Signer) (string, error) {
	spki, err := x509.MarshalPKIXPublicKey(key.Public())
	return ca.IssuerID(&x509.Certificate{RawSubjectPublicKeyInfo: spki}), err
}

// signer returns the key with an issuer id, which the caller has checked to be hex.
func (k *keyring) signer(id string) (crypto.Signer, error) {
	if key, ok := k.keys.Load(id); ok {
		return key.(crypto.Signer), nil
	}
	key, err := k.store.Load(id)
	if err == nil {
		k.keys.Store(id, key)
	}
	return key, err
}

func (k *keyring) issuer(cert *x509.Certificate) (*ca.Issuer, error) {
	id := ca.IssuerID(cert)
	key, err := k.signer(id)
	if err != nil {
		return nil, fmt.Errorf("the CA %q cannot sign without its key, so restore that from a copy: %w", cert.Subject.CommonName, err)
	}
	issuer, err := ca.NewIssuer(cert, k.onSigned.around(key))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", custody.Path(k.dir, id), err)
	}
	return issuer, nil
}
