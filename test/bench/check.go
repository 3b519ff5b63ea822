//go:build linux

package main

import (
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"math/big"
	"runtime"
	"slices"

	"github.com/fleetpki/fleetpki/ca"
)

// checkIssued returns the serials of the certificates that the hosts were given.
func (s *server) checkIssued(hosts []host, certificates [][]byte) ([]*big.Int, error) {
	serials := make([]*big.Int, len(hosts))
	err := each(runtime.GOMAXPROCS(0), len(hosts), func(_, n int) (err error) {
		serials[n], err = s.checkCertificate(hosts[n], certificates[n])
		return err
	})
	if err != nil {
		return nil, err
	}
	owners := map[string]string{}
	for n, h := range hosts {
		serial := serials[n].String()
		if owner, taken := owners[serial]; taken {
			return nil, fmt.Errorf("%s and %s have the same serial", owner, h.name)
		}
		owners[serial] = h.name
	}
	return serials, nil
}

func (s *server) checkCertificate(h host, text []byte) (*big.Int, error) {
	certs, err := ca.ParseCertificates(text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", h.name, err)
	}
	cert := certs[0]
	issuer := slices.IndexFunc(s.issuers, func(issuer *x509.Certificate) bool { return ca.IssuedBy(cert, issuer) })
	switch {
	case cert.Subject.CommonName != h.name:
		return nil, fmt.Errorf("%s got the certificate of %q", h.name, cert.Subject.CommonName)
	case !ca.SameKey(cert.PublicKey, h.key):
		return nil, fmt.Errorf("%s got a certificate for another key", h.name)
	case issuer < 0:
		return nil, fmt.Errorf("the certificate of %s is not from this CA", h.name)
	case ca.KeyTypeOf(s.issuers[issuer].PublicKey) != s.keyType:
		return nil, fmt.Errorf("the CA that signed %s has no %s key", h.name, s.keyType)
	}
	return cert.SerialNumber, nil
}

// checkCRLs returns the entries of CRLs that this CA has signed.
func (s *server) checkCRLs(text []byte) ([]x509.RevocationListEntry, error) {
	crls, err := ca.ParseCRLs(text)
	if err != nil {
		return nil, err
	}
	if len(crls) == 0 {
		return nil, errors.New("there is no CRL")
	}
	var entries []x509.RevocationListEntry
	for _, crl := range crls {
		if !slices.ContainsFunc(s.issuers, func(issuer *x509.Certificate) bool { return crl.CheckSignatureFrom(issuer) == nil }) {
			return nil, errors.New("a CRL is not from this CA")
		}
		entries = append(entries, crl.RevokedCertificateEntries...)
	}
	return entries, nil
}

// checkRevoked checks that each serial is in the CRL that was fetched for it.
func (s *server) checkRevoked(serials []*big.Int, crls []string) error {
	due := map[string][]*big.Int{}
	for n, crl := range crls {
		due[crl] = append(due[crl], serials[n])
	}
	for crl, serials := range due {
		if err := s.checkInCRL(serials, []byte(crl)); err != nil {
			return err
		}
	}
	return nil
}

func (s *server) checkInCRL(serials []*big.Int, crl []byte) error {
	entries, err := s.checkCRLs(crl)
	if err != nil {
		return err
	}
	for _, serial := range serials {
		if !slices.ContainsFunc(entries, func(e x509.RevocationListEntry) bool { return e.SerialNumber.Cmp(serial) == 0 }) {
			return fmt.Errorf("the revocation of serial %X was acknowledged, but the next CRL lacks it", serial)
		}
	}
	return nil
}

type status struct{ Name, State string }

func checkStatus(body []byte, want status) error {
	var got status
	if err := json.Unmarshal(body, &got); err != nil {
		return err
	}
	if got != want {
		return fmt.Errorf("got the status %v, not %v", got, want)
	}
	return nil
}

// checkList checks that each name is listed in that state, among at most so many others.
func checkList(body []byte, names []string, state string, others int) error {
	var list []status
	if err := json.Unmarshal(body, &list); err != nil {
		return err
	}
	listed := map[status]int{}
	for _, s := range list {
		listed[s]++
	}
	for _, name := range names {
		if n := listed[status{name, state}]; n != 1 {
			return fmt.Errorf("%s is listed as %s %d times", name, state, n)
		}
	}
	if len(list) > len(names)+others {
		return fmt.Errorf("%d hosts are listed for a fleet of %d; a peer must be new each time", len(list), len(names))
	}
	return nil
}
