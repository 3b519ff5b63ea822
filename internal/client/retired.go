package client

import (
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/datadir"
	"github.com/fleetpki/fleetpki/internal/durable"
	"github.com/fleetpki/fleetpki/internal/keyfile"
)

// A retired CA still fits the pin, so whoever has its key could pass
// for the authority. Clients therefore remember each that they saw leave the bundle.

func readRetired(dir datadir.Dir) ([]*x509.Certificate, error) {
	certs, err := keyfile.ReadCertificates(dir.Retired())
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return certs, err
}

// noteRetired records the CAs of old that next has dropped for a later one. One
// that is later than all the rest was abandoned, or next is merely out of date.
func noteRetired(dir datadir.Dir, old, next *ca.Chain) error {
	dropped := slices.DeleteFunc(slices.Clone(old.Certificates()), func(cert *x509.Certificate) bool {
		return next.Find(ca.IssuerID(cert)) != nil || !slices.ContainsFunc(next.Certificates(), func(successor *x509.Certificate) bool {
			return !successor.Equal(next.Root()) && successor.NotBefore.After(cert.NotBefore)
		})
	})
	if len(dropped) == 0 {
		return nil
	}
	retired, err := readRetired(dir)
	if err != nil {
		return err
	}
	return durable.WriteFile(dir.Retired(), ca.EncodeCertificates(append(retired, dropped...)...), 0o644)
}

func refuseRetired(dir datadir.Dir, presented []*x509.Certificate) error {
	retired, err := readRetired(dir)
	for _, cert := range retired {
		if slices.ContainsFunc(presented, func(shown *x509.Certificate) bool { return ca.SameKey(shown.PublicKey, cert.PublicKey) }) {
			return fmt.Errorf("its certificate comes from the retired CA %q; if the authority was restored from before the rotation, remove %s",
				cert.Subject.CommonName, dir.Retired())
		}
	}
	return err
}
