package signer

import (
	"crypto"
	"crypto/x509"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/signer/custody"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/state"
)

// Keyring holds the key of each CA that issues leaves.
type Keyring struct {
	dir   datadir.Dir
	Store *custody.Keys
	// OnSigned, if set, is told how long each signature by a CA's key took. It must not block.
	OnSigned func(time.Duration)
	// OnFailure is told why a key did not sign, which callers are not.
	OnFailure func(error)
	// Hung is set while a token does not answer, so that calls fail instead of waiting for it.
	Hung atomic.Bool
	keys sync.Map
}

// NewKeyring returns the keyring of a data directory. It needs no running authority.
func NewKeyring(dir datadir.Dir, store *custody.Keys) *Keyring {
	return &Keyring{dir: dir, Store: store}
}

// Check fails unless it has the key of every issuer.
func (k *Keyring) Check(trust *state.Trust) error {
	for _, cert := range trust.Issuers {
		if _, err := k.KeyOf(cert); err != nil {
			return err
		}
	}
	return nil
}

// Generate makes the key of a future CA, and returns it with its issuer id once it is durable.
func (k *Keyring) Generate(keyType ca.KeyType) (crypto.Signer, string, error) {
	key, err := k.Store.Generate(keyType, "issuer")
	if err != nil {
		return nil, "", err
	}
	id, err := FutureIssuerID(key)
	if err != nil {
		return nil, "", err
	}
	return key, id, k.Store.Save(id, key)
}

// FutureIssuerID returns the issuer id that a CA with this key will have.
func FutureIssuerID(key crypto.Signer) (string, error) {
	spki, err := x509.MarshalPKIXPublicKey(key.Public())
	return ca.IssuerID(&x509.Certificate{RawSubjectPublicKeyInfo: spki}), err
}

// Key returns the key with an issuer id, which the caller has checked to be hex.
func (k *Keyring) Key(id string) (crypto.Signer, error) {
	if key, ok := k.keys.Load(id); ok {
		return key.(crypto.Signer), nil
	}
	key, err := k.Store.Load(id)
	if err == nil {
		k.keys.Store(id, key)
	}
	return key, err
}

// FixLostKey is for a key whose file is missing or wrong.
const FixLostKey = "copy that file from the keys/ of another authority, or from a backup"

// KeyOf returns the key of a CA, checked against its certificate.
func (k *Keyring) KeyOf(cert *x509.Certificate) (crypto.Signer, error) {
	id := ca.IssuerID(cert)
	key, err := k.Key(id)
	if err != nil {
		return nil, errkind.WithFix(FixLostKey, "the CA %q cannot sign without its key: %w", cert.Subject.CommonName, err)
	}
	if _, err := ca.NewIssuer(cert, key); err != nil {
		k.keys.Delete(id) // The right file may yet take its place.
		return nil, errkind.WithFix(FixLostKey, "%s: %w", custody.Path(k.dir, id), err)
	}
	return key, nil
}

// Issuer returns a CA that is ready to sign.
func (k *Keyring) Issuer(cert *x509.Certificate) (*ca.Issuer, error) {
	key, err := k.KeyOf(cert)
	if err != nil {
		return nil, k.Failed(err)
	}
	return ca.NewIssuer(cert, watchedKey{key, k, k.OnSigned})
}

// Failed returns an error that sends a client on to another authority. Anyone
// may be shown it, so it names no file and no token.
func (k *Keyring) Failed(cause error) error {
	if k.OnFailure == nil {
		return cause
	}
	k.OnFailure(cause)
	return errkind.Unavailable.Errorf("the authority cannot use its signing key; `fleetpki doctor` and its log say why")
}

// Watched returns key with its failures handled as those of a CA's key are.
func (k *Keyring) Watched(key crypto.Signer) crypto.Signer { return watchedKey{key, k, nil} }

type watchedKey struct {
	crypto.Signer
	keyring  *Keyring
	onSigned func(time.Duration)
}

func (w watchedKey) Sign(random io.Reader, digest []byte, opts crypto.SignerOpts) ([]byte, error) {
	if w.keyring.Hung.Load() {
		return nil, w.keyring.Failed(ErrHung)
	}
	if w.onSigned != nil {
		defer func(start time.Time) { w.onSigned(time.Since(start)) }(time.Now())
	}
	signature, err := w.Signer.Sign(random, digest, opts)
	if err != nil {
		return nil, w.keyring.Failed(err)
	}
	return signature, nil
}

// TokenPatience is how long a PKCS#11 token may take over a check before it counts as hung.
const TokenPatience = 10 * time.Second

// ErrHung is why nothing is signed meanwhile.
var ErrHung = fmt.Errorf("the token has not answered for %s", TokenPatience)
