package authority

import (
	"context"
	"crypto"
	"crypto/x509"
	"fmt"
	"path/filepath"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/datadir"
	"github.com/fleetpki/fleetpki/internal/durable"
	"github.com/fleetpki/fleetpki/internal/keyfile"
	"github.com/fleetpki/fleetpki/internal/state"
)

// keyring holds the key of each CA that issues leaves.
type keyring struct{ keys map[string]crypto.Signer }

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
	k := &keyring{keys: map[string]crypto.Signer{}}
	for _, cert := range trust.Issuers {
		key, err := readSigningKey(dir, cert)
		if err != nil {
			return nil, err
		}
		k.keys[ca.IssuerID(cert)] = key
	}
	return k, nil
}

func (k *keyring) issuer(cert *x509.Certificate) (*ca.Issuer, error) {
	key := k.keys[ca.IssuerID(cert)]
	if key == nil {
		return nil, fmt.Errorf("this authority has no key for the CA %q; supply it and restart", cert.Subject.CommonName)
	}
	return ca.NewIssuer(cert, key)
}
