package outsideca

import (
	"bytes"
	"crypto/x509"
	"encoding/asn1"
	"encoding/pem"
	"errors"
	"fmt"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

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
