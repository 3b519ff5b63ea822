package ca

import (
	"bytes"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"

	"github.com/fleetpki/fleetpki/internal/textfile"
)

// ParseCertificates reads the certificates of a PEM file, of which there must be one at least.
func ParseCertificates(text []byte) ([]*x509.Certificate, error) {
	return parseBlocks(text, "CERTIFICATE", x509.ParseCertificate)
}

// ParseCRLs reads the CRLs of a PEM file, of which there must be one at least.
func ParseCRLs(text []byte) ([]*x509.RevocationList, error) {
	return parseBlocks(text, "X509 CRL", x509.ParseRevocationList)
}

func parseBlocks[T any](text []byte, label string, parse func([]byte) (T, error)) ([]T, error) {
	text = textfile.Normalize(text)
	var all []T
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		if block.Type != label {
			continue
		}
		parsed, err := parse(block.Bytes)
		if err != nil {
			return nil, fmt.Errorf("%s block %d: %w", label, len(all)+1, err)
		}
		all = append(all, parsed)
	}
	// pem.Decode passes over a block that is cut short or garbled.
	if bytes.Count(text, []byte("-----BEGIN "+label+"-----")) != len(all) {
		return nil, errors.New("a " + label + " block is cut short or garbled")
	}
	if len(all) == 0 {
		return nil, errors.New("no " + label + " block was found")
	}
	return all, nil
}

// EncodeCertificates returns certificates in PEM.
func EncodeCertificates(certs ...*x509.Certificate) []byte {
	var text []byte
	for _, cert := range certs {
		text = append(text, EncodeCertificate(cert.Raw)...)
	}
	return text
}

// EncodeCertificate returns a DER certificate in PEM.
func EncodeCertificate(der []byte) []byte { return encodeBlock("CERTIFICATE", der) }

// EncodeRequest returns a DER certificate request in PEM.
func EncodeRequest(der []byte) []byte { return encodeBlock("CERTIFICATE REQUEST", der) }

// EncodeCRL returns a DER CRL in PEM.
func EncodeCRL(der []byte) []byte { return encodeBlock("X509 CRL", der) }

func encodeBlock(label string, der []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: label, Bytes: der})
}
