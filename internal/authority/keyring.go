package authority

import (
	"context"
	"crypto"
	"crypto/x509"
	"fmt"
	"path/filepath"
	"sync"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/datadir"
	"github.com/fleetpki/fleetpki/internal/durable"
	"github.com/fleetpki/fleetpki/internal/keyfile"
	"github.com/fleetpki/fleetpki/internal/state"
)

// keyring holds the key of each CA that issues leaves.
type keyring struct {
	dir  datadir.Dir
	keys sync.Map
}

func signingKeyPath(dir datadir.Dir, cert *x509.Certificate) string {
	return filepath.Join(dir.SigningKeys(), ca.IssuerID(cert)+".pem")
}

func writeSigningKey(dir datadir.Dir, cert *x509.Certificate, key crypto.Signer) error {
	if err := durable.MkdirAll(dir.SigningKeys(), 0o700, nil); err != nil {
		return err
	}
	return keyfile.Write(signingKeyPath(dir, cert), key)
}

// readSigningKey checks the key against the certificate.
func readSigningKey(dir datadir.Dir, cert *x509.Certificate) (crypto.Signer, error) {
	path := signingKeyPath(dir, cert)
	key, err := keyfile.Read(path)
	if err != nil {
		return nil, fmt.Errorf("the CA %q cannot sign without its key, so restore that from a copy: %w", cert.Subject.CommonName, err)
	}
	if _, err := ca.NewIssuer(cert, key); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return key, nil
}

func openKeyring(_ context.Context, dir datadir.Dir, trust *state.Trust) (*keyring, error) {
	k := &keyring{dir: dir}
	for _, cert := range trust.Issuers {
		if _, err := k.issuer(cert); err != nil {
			return nil, err
		}
	}
	return k, nil
}

// generate makes the key of a future CA, and returns it with its issuer id once it is durable.
func (k *keyring) generate(keyType ca.KeyType) (crypto.Signer, string, error) {
	key, err := keyType.Generate()
	if err != nil {
		return nil, "", err
	}
	spki, err := x509.MarshalPKIXPublicKey(key.Public())
	if err != nil {
		return nil, "", err
	}
	future := &x509.Certificate{RawSubjectPublicKeyInfo: spki}
	return key, ca.IssuerID(future), writeSigningKey(k.dir, future, key)
}

// signer returns the key with an issuer id, which the caller has checked to be hex.
func (k *keyring) signer(id string) (crypto.Signer, error) {
	if key, ok := k.keys.Load(id); ok {
		return key.(crypto.Signer), nil
	}
	key, err := keyfile.Read(filepath.Join(k.dir.SigningKeys(), id+".pem"))
	if err == nil {
		k.keys.Store(id, key)
	}
	return key, err
}

func (k *keyring) issuer(cert *x509.Certificate) (*ca.Issuer, error) {
	key, err := k.signer(ca.IssuerID(cert))
	if err != nil {
		return nil, fmt.Errorf("the CA %q cannot sign without its key, so restore that from a copy: %w", cert.Subject.CommonName, err)
	}
	issuer, err := ca.NewIssuer(cert, key)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", signingKeyPath(k.dir, cert), err)
	}
	return issuer, nil
}
