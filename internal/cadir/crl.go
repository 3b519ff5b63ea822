package cadir

import (
	"bytes"
	"crypto/x509"
	"encoding/asn1"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"github.com/fleetpki/fleetpki/internal/textfile"
)

const maxCRLSize = 256 << 20

// CRLs reads the CRL file, which may be empty but not absent or damaged: a list
// that went missing unnoticed would bring revoked hosts back.
func (s *Source) CRLs() ([]*x509.RevocationList, error) {
	const fix = "restore it from a copy, such as the crl.pem of a compiler"
	path := s.file(CRLFile)
	text, err := textfile.Read(path, maxCRLSize)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%s is missing, and only it says what is revoked; %s, or leave an empty file there if nothing ever was", path, fix)
	}
	if err != nil {
		return nil, err
	}
	var lists []*x509.RevocationList
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		if list, err := parseCRL(block.Bytes); err == nil {
			lists = append(lists, list)
		}
	}
	if len(bytes.TrimSpace(text)) > 0 && len(lists) < max(1, bytes.Count(text, []byte("-----BEGIN X509 CRL"))) {
		return nil, fmt.Errorf("%s is cut short or garbled, and only it says what is revoked; %s", path, fix)
	}
	return lists, nil
}

// parseCRL also reads version 1, which OpenSSL writes for a CA that keeps no CRL
// number. Go refuses that, though it only lacks the version field.
func parseCRL(der []byte) (*x509.RevocationList, error) {
	var signed struct{ Body, Algorithm, Signature asn1.RawValue }
	if _, err := asn1.Unmarshal(der, &signed); err != nil {
		return nil, err
	}
	body := signed.Body
	if bytes.HasPrefix(body.Bytes, []byte{asn1.TagInteger}) {
		return x509.ParseRevocationList(der)
	}
	signed.Body.FullBytes, signed.Body.Bytes = nil, slices.Concat([]byte{asn1.TagInteger, 1, 1}, body.Bytes)
	versioned, err := asn1.Marshal(signed)
	if err != nil {
		return nil, err
	}
	list, err := x509.ParseRevocationList(versioned)
	if err != nil {
		return nil, err
	}
	list.Raw, list.RawTBSRevocationList = der, body.FullBytes
	return list, nil
}
