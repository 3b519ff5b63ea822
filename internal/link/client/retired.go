package client

import (
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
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

// ErrEarlierCA means that a server's certificate comes from a CA which this client has seen give way to another.
var ErrEarlierCA = errors.New("its certificate comes from an earlier CA")

// refuseRetired is told whether the server fails the pin too. Then the bundle would stand in the way of a new join.
func (c *Client) refuseRetired(presented []*x509.Certificate, unpinned bool) error {
	retired, err := readRetired(c.dir)
	for _, cert := range retired {
		if slices.ContainsFunc(presented, func(shown *x509.Certificate) bool { return ca.SameKey(shown.PublicKey, cert.PublicKey) }) {
			stale := []string{c.dir.Retired()}
			if unpinned {
				stale = append(stale, c.dir.Bundle())
			}
			return c.earlierCA("the retired CA", cert, stale...)
		}
	}
	return err
}

// refuseReplaced explains why a server fails the pin, if that is for a CA of the client's own bundle.
// Under a company's root a pin names an issuer and its successors, but not the one before it.
func (c *Client) refuseReplaced(presented []*x509.Certificate, chain *ca.Chain) error {
	if len(presented) < 2 || chain.Find(ca.IssuerID(presented[1])) == nil || !peerid.Has(presented[0], peerid.Authority()) {
		return nil
	}
	return c.earlierCA("the replaced CA", presented[1])
}

func (c *Client) earlierCA(what string, issuer *x509.Certificate, stale ...string) error {
	stale = append([]string{filepath.Dir(c.dir.Certificate(c.role))}, stale...)
	return errkind.WithFix(fmt.Sprintf("check the address; if the authority was restored from a backup that is older than the rotation, remove %s, "+
		"and join again with a new token from `fleetpki token create --replace`", strings.Join(stale, " and ")),
		"%w, %s %q, as it would after a restore that undid the rotation", ErrEarlierCA, what, issuer.Subject.CommonName)
}
