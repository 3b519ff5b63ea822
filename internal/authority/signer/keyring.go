package signer

import (
	"crypto"
	"crypto/x509"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/signer/custody"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

// Keyring holds the key of each CA that issues leaves.
type Keyring struct {
	dir   datadir.Dir
	Store *custody.Keys
	// OnSigned, if set, is told how long each signature by a CA's key took. It must not block.
	OnSigned func(time.Duration)
	// onFailure is told why a key did not sign, which callers are not.
	onFailure func(error)
	// hung is set while a PKCS#11 token does not answer, so that calls fail instead of waiting for it.
	hung atomic.Bool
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

// fixLostKey is for a key whose file is missing or wrong.
const fixLostKey = "copy that file from the keys/ of another authority, or from a backup"

// KeyOf returns the key of a CA, checked against its certificate.
func (k *Keyring) KeyOf(cert *x509.Certificate) (crypto.Signer, error) {
	id := ca.IssuerID(cert)
	key, err := k.Key(id)
	if err != nil {
		return nil, errkind.WithFix(fixLostKey, "the CA %q cannot sign without its key: %w", cert.Subject.CommonName, err)
	}
	if _, err := ca.NewIssuer(cert, key); err != nil {
		k.keys.Delete(id) // The right file may yet take its place.
		return nil, errkind.WithFix(fixLostKey, "%s: %w", custody.Path(k.dir, id), err)
	}
	return key, nil
}

// Issuer returns a CA that is ready to sign.
func (k *Keyring) Issuer(cert *x509.Certificate) (*ca.Issuer, error) {
	key, err := k.KeyOf(cert)
	if err != nil {
		return nil, k.failed(err)
	}
	return ca.NewIssuer(cert, watchedKey{key, k, k.OnSigned})
}

// failed returns an error that sends a client on to another authority. Anyone
// may be shown it, so it names no file and no PKCS#11 token.
func (k *Keyring) failed(cause error) error {
	if k.onFailure == nil {
		return cause
	}
	k.onFailure(cause)
	return errkind.Unavailable.Errorf("the authority cannot use its signing key; `fleetpki doctor` and its log say why")
}

type watchedKey struct {
	crypto.Signer
	keyring  *Keyring
	onSigned func(time.Duration)
}

func (w watchedKey) Sign(random io.Reader, digest []byte, opts crypto.SignerOpts) ([]byte, error) {
	if w.keyring.hung.Load() {
		return nil, w.keyring.failed(errHung)
	}
	if w.onSigned != nil {
		defer func(start time.Time) { w.onSigned(time.Since(start)) }(time.Now())
	}
	signature, err := w.Signer.Sign(random, digest, opts)
	if err != nil {
		return nil, w.keyring.failed(err)
	}
	return signature, nil
}

// masterSigningName comes from the key, so that none is ever overwritten.
func masterSigningName(public keystore.Key) string { return "master_sign-" + public.Identity[:32] }

// MasterSigningKey returns the private half of Salt's master_sign key.
func (k *Keyring) MasterSigningKey(signing *pb.MasterSigning) (crypto.Signer, error) {
	public, err := keystore.ParseKey([]byte(signing.GetPublicKey()))
	if err != nil {
		return nil, fmt.Errorf("the stored master_sign key: %w", err)
	}
	name := masterSigningName(public)
	private, err := k.Store.Load(name)
	if err != nil {
		return nil, errkind.WithFix(fixLostKey, "no Salt master's key can be signed without the master_sign key: %w", err)
	}
	if !ca.SameKey(private.Public(), public.Public()) {
		return nil, errkind.WithFix(fixLostKey, "%s is not the master_sign key that minions trust", custody.Path(k.dir, name))
	}
	return private, nil
}

// SaveMasterSigningKey stores a master_sign key durably.
func (k *Keyring) SaveMasterSigningKey(public keystore.Key, private crypto.Signer) error {
	return k.Store.Save(masterSigningName(public), private)
}

// MasterSigner is MasterSigningKey for signing: its failures are handled as those of a CA's key are.
func (k *Keyring) MasterSigner(signing *pb.MasterSigning) (crypto.Signer, error) {
	key, err := k.MasterSigningKey(signing)
	if err != nil {
		return nil, k.failed(err)
	}
	return watchedKey{key, k, nil}, nil
}
