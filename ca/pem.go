package ca

import (
	"bytes"
	"crypto/x509"
	"encoding/asn1"
	"encoding/pem"
	"errors"
	"fmt"
	"math/big"
	"slices"
	"time"

	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

// ParseCertificates reads the certificates of a PEM file, of which there must be one at least.
func ParseCertificates(text []byte) ([]*x509.Certificate, error) {
	return parseBlocks(text, "CERTIFICATE", ParseCertificate)
}

// ParseCRLs reads the CRLs of a PEM file, of which there must be one at least.
func ParseCRLs(text []byte) ([]*x509.RevocationList, error) {
	return parseBlocks(text, "X509 CRL", ParseCRL)
}

// ParseCertificate reads a certificate in DER. Unlike crypto/x509, it also reads the key of an RSA-PSS CA.
// A negative serial needs the setting x509negativeserial=1 in the program's go.mod.
func ParseCertificate(der []byte) (*x509.Certificate, error) {
	cert, err := x509.ParseCertificate(der)
	if err == nil {
		cert.PublicKey = publicKey(cert)
	}
	return cert, err
}

// OutlineCertificates reads only the serial, issuer and dates of each certificate in a PEM file.
// It is for one that OpenSSL reads and Go does not, as with a "_" in a PrintableString.
func OutlineCertificates(text []byte) ([]*x509.Certificate, error) {
	return parseBlocks(text, "CERTIFICATE", func(der []byte) (*x509.Certificate, error) {
		var cert struct {
			Body struct {
				Version           int `asn1:"optional,explicit,tag:0"`
				Serial            *big.Int
				Algorithm, Issuer asn1.RawValue
				Validity          struct{ NotBefore, NotAfter time.Time }
			}
		}
		_, err := asn1.Unmarshal(der, &cert)
		body := cert.Body
		return &x509.Certificate{SerialNumber: body.Serial, RawIssuer: body.Issuer.FullBytes, NotBefore: body.Validity.NotBefore, NotAfter: body.Validity.NotAfter}, err
	})
}

// ParseCRL reads the CRL that der begins with. It also reads version 1, which OpenSSL writes
// for a CA that keeps no CRL number. Go refuses that, though it only lacks the version field.
func ParseCRL(der []byte) (*x509.RevocationList, error) {
	var e envelope
	rest, err := asn1.Unmarshal(der, &e)
	body := e.Body
	if err != nil || bytes.HasPrefix(body.Bytes, []byte{asn1.TagInteger}) {
		return x509.ParseRevocationList(der)
	}
	e.Body.FullBytes, e.Body.Bytes = nil, slices.Concat([]byte{asn1.TagInteger, 1, 1}, body.Bytes)
	versioned, err := asn1.Marshal(e)
	if err != nil {
		return nil, err
	}
	list, err := x509.ParseRevocationList(versioned)
	if err != nil {
		return nil, err
	}
	list.Raw, list.RawTBSRevocationList = der[:len(der)-len(rest)], body.FullBytes
	return list, nil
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
