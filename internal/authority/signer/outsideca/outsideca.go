package outsideca

import (
	"bytes"
	"crypto"
	"crypto/x509"
	"encoding/asn1"
	"encoding/pem"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

// Answer is a CA of ours with all that stands above it.
type Answer struct {
	Issuer *ca.Issuer
	// Ancestors end with the root, and CRLs has the list of each.
	Ancestors []*x509.Certificate
	CRLs      []*x509.RevocationList
}

// CRLsEnd returns when the first of the CRLs expires.
func (a Answer) CRLsEnd() time.Time {
	return slices.MinFunc(a.CRLs, func(a, b *x509.RevocationList) int { return a.NextUpdate.Compare(b.NextUpdate) }).NextUpdate
}

// Read takes certificates and CRLs in any order, and returns them only if a
// fleet would work under them, with key as its CA and leaf as its authority.
func Read(chainFiles, crlFiles []string, key crypto.Signer, leaf ca.Subject, now time.Time) (Answer, error) {
	certs, err := ReadCertificates(chainFiles)
	if err != nil {
		return Answer{}, err
	}
	path, err := pathOf(key, certs, now)
	if err != nil {
		return Answer{}, err
	}
	answer := Answer{Ancestors: path[1:]}
	if answer.Issuer, err = ca.NewIssuer(path[0], key); err != nil {
		return Answer{}, err
	}
	chain, err := ca.ParseChain(ca.EncodeCertificates(path...))
	if err != nil {
		return Answer{}, err
	}
	if err := chain.CheckIssuer(path[0], leaf, now); err != nil {
		return Answer{}, fmt.Errorf("certificates under this chain would not verify: %w; it must allow one more CA, TLS servers and clients, and the authority's names", err)
	}
	crls, err := ReadCRLs(crlFiles)
	if err != nil {
		return Answer{}, err
	}
	answer.CRLs, err = chooseCRLs(chain, crls, now)
	return answer, err
}

// pathOf returns the certificate of key, and then its issuers.
func pathOf(key crypto.Signer, certs []*x509.Certificate, now time.Time) ([]*x509.Certificate, error) {
	// Of a CA that was renewed, the latest certificate counts.
	slices.SortStableFunc(certs, func(a, b *x509.Certificate) int { return b.NotAfter.Compare(a.NotAfter) })
	i := slices.IndexFunc(certs, func(cert *x509.Certificate) bool { return ca.SameKey(cert.PublicKey, key.Public()) })
	if i < 0 {
		return nil, errors.New("no certificate of --chain is for the key that waits here; add the one that was signed from this directory's request")
	}
	if err := checkCA(certs[i], now); err != nil {
		return nil, err
	}
	chain, err := ca.ParseChain(ca.EncodeCertificates(certs...))
	if err != nil {
		return nil, err
	}
	path := chain.Path(certs[i])
	if len(path) == 1 {
		return nil, errors.New("the certificate for this key is self-signed; have the outside CA sign the request")
	}
	for _, cert := range path[1:] {
		if err := checkCA(cert, now); err != nil {
			return nil, err
		}
	}
	return path, nil
}

func checkCA(cert *x509.Certificate, now time.Time) error {
	const usage = x509.KeyUsageCertSign | x509.KeyUsageCRLSign
	switch name := cert.Subject.CommonName; {
	case !ca.IsCA(cert):
		return fmt.Errorf("the certificate of %q is not a CA's; have it signed again with basicConstraints=critical,CA:TRUE", name)
	case cert.KeyUsage != 0 && cert.KeyUsage&usage != usage:
		return fmt.Errorf("the CA %q may not sign both certificates and CRLs; have it signed again with keyUsage=critical,digitalSignature,keyCertSign,cRLSign", name)
	case now.Before(cert.NotBefore):
		return fmt.Errorf("the CA %q is not valid until %s; check the clocks, or try again then", name, cert.NotBefore.Format(time.RFC3339))
	case !now.Before(cert.NotAfter):
		return fmt.Errorf("the CA %q expired on %s; have it signed again", name, cert.NotAfter.Format(time.DateOnly))
	}
	return nil
}

// chooseCRLs returns the newest list of each CA above the first.
func chooseCRLs(chain *ca.Chain, crls []*x509.RevocationList, now time.Time) (chosen []*x509.RevocationList, err error) {
	for _, cert := range chain.Certificates()[1:] {
		own := slices.DeleteFunc(slices.Clone(crls), func(crl *x509.RevocationList) bool { return chain.IssuerOfCRL(crl) != cert })
		if len(own) == 0 {
			return nil, fmt.Errorf("no CRL of --crl was signed by %q, and agents need one for every CA; add a current one", cert.Subject.CommonName)
		}
		newest := slices.MaxFunc(own, ca.CompareCRLs)
		if err := chain.CheckCRL(newest, now); err != nil {
			return nil, fmt.Errorf("the CRL of %q %w", cert.Subject.CommonName, err)
		}
		chosen = append(chosen, newest)
	}
	return chosen, nil
}

const maxFileSize = 16 << 20

var errEmpty = errors.New("it is empty")

// readAll parses files of PEM or of DER, which it tells apart by their content.
func readAll[T any](paths []string, fromPEM, fromDER func([]byte) ([]T, error)) (all []T, err error) {
	for _, path := range paths {
		data, err := ReadFile(path)
		if err != nil {
			return nil, err
		}
		parse := fromDER
		if bytes.Contains(textfile.Normalize(data), []byte("-----BEGIN ")) {
			if data, err = textfile.Text(path, data); err != nil {
				return nil, err
			}
			parse = fromPEM
		}
		items, err := parse(data)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		all = append(all, items...)
	}
	return all, nil
}

// ReadFile leaves line endings alone, unlike textfile.Read, which would spoil DER.
func ReadFile(path string) ([]byte, error) { return textfile.ReadBytes(path, maxFileSize) }

// ReadCertificates returns only what it parsed, so that a key in the same file goes nowhere.
func ReadCertificates(paths []string) ([]*x509.Certificate, error) {
	certs, err := readAll(paths, certificatesFromPEM, certificatesFromDER)
	if err != nil {
		return nil, fmt.Errorf("%w; --chain takes certificates in PEM, DER or PKCS#7", err)
	}
	return certs, nil
}

func certificatesFromPEM(text []byte) ([]*x509.Certificate, error) {
	// Windows labels PKCS#7 as a certificate, so the label tells nothing.
	if block, _ := pem.Decode(textfile.Normalize(text)); block != nil {
		if certs := unwrapPKCS7(block.Bytes); certs != nil {
			return certificatesFromDER(certs)
		}
	}
	return ca.ParseCertificates(text)
}

func certificatesFromDER(der []byte) ([]*x509.Certificate, error) {
	if len(der) == 0 {
		return nil, errEmpty
	}
	if certs := unwrapPKCS7(der); certs != nil {
		der = certs
	}
	certs, err := x509.ParseCertificates(der)
	if err != nil {
		return nil, err
	}
	return ca.ParseCertificates(ca.EncodeCertificates(certs...))
}

// unwrapPKCS7 returns the certificates of a .p7b file, or nil if der is not one.
func unwrapPKCS7(der []byte) []byte {
	var file struct {
		Type   asn1.ObjectIdentifier
		Signed struct {
			Version          int
			Digests, Content asn1.RawValue
			Certificates     asn1.RawValue `asn1:"tag:0"`
		} `asn1:"explicit,tag:0"`
	}
	if _, err := asn1.Unmarshal(der, &file); err != nil {
		return nil
	}
	return file.Signed.Certificates.Bytes
}

// ReadCRLs reads the lists in files of PEM or DER.
func ReadCRLs(paths []string) ([]*x509.RevocationList, error) {
	crls, err := readAll(paths, ca.ParseCRLs, crlsFromDER)
	if err != nil {
		return nil, fmt.Errorf("%w; give CRLs in PEM or DER", err)
	}
	return crls, nil
}

func crlsFromDER(der []byte) (crls []*x509.RevocationList, err error) {
	if len(der) == 0 {
		return nil, errEmpty
	}
	for len(bytes.TrimSpace(der)) > 0 {
		crl, err := ca.ParseCRL(der)
		if err != nil {
			return nil, err
		}
		crls, der = append(crls, crl), der[len(crl.Raw):]
	}
	return crls, nil
}
