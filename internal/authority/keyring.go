package authority

import (
	"crypto"
	"crypto/x509"
	"io"
	"sync"
	"sync/atomic"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/signer/custody"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/state"
)

// keyring holds the key of each CA that issues leaves.
type keyring struct {
	dir      datadir.Dir
	store    *custody.Keys
	onSigned Timer
	// onFailure is told why a key did not sign, which callers are not.
	onFailure func(error)
	// hung is set while a token does not answer, so that calls fail instead of waiting for it.
	hung atomic.Bool
	keys sync.Map
}

// check fails unless it has the key of every issuer.
func (k *keyring) check(trust *state.Trust) error {
	for _, cert := range trust.Issuers {
		if _, err := k.keyOf(cert); err != nil {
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

// fixLostKey is for a key whose file is missing or wrong.
const fixLostKey = "copy that file from the keys/ of another authority, or from a backup"

func (k *keyring) keyOf(cert *x509.Certificate) (crypto.Signer, error) {
	id := ca.IssuerID(cert)
	key, err := k.signer(id)
	if err != nil {
		return nil, errkind.WithFix(fixLostKey, "the CA %q cannot sign without its key: %w", cert.Subject.CommonName, err)
	}
	if _, err := ca.NewIssuer(cert, key); err != nil {
		k.keys.Delete(id) // The right file may yet take its place.
		return nil, errkind.WithFix(fixLostKey, "%s: %w", custody.Path(k.dir, id), err)
	}
	return key, nil
}

func (k *keyring) issuer(cert *x509.Certificate) (*ca.Issuer, error) {
	key, err := k.keyOf(cert)
	if err != nil {
		return nil, k.failed(err)
	}
	return ca.NewIssuer(cert, watchedKey{k.onSigned.around(key), k})
}

// failed returns an error that sends a client on to another authority. Strangers
// may be shown it, so it names no file and no token.
func (k *keyring) failed(cause error) error {
	if k.onFailure == nil {
		return cause
	}
	k.onFailure(cause)
	return errkind.Unavailable.Errorf("the authority cannot use its signing key; `fleetpki doctor` and its log say why")
}

type watchedKey struct {
	crypto.Signer
	keyring *keyring
}

func (w watchedKey) Sign(random io.Reader, digest []byte, opts crypto.SignerOpts) ([]byte, error) {
	if w.keyring.hung.Load() {
		return nil, w.keyring.failed(errHung)
	}
	signature, err := w.Signer.Sign(random, digest, opts)
	if err != nil {
		return nil, w.keyring.failed(err)
	}
	return signature, nil
}
