package cadir

import (
	"bytes"
	"crypto/x509"
	"encoding/pem"
	"fmt"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

const maxCRLSize = 256 << 20

// CRLs reads the CRL file, which may be empty but not damaged: a list that went missing
// unnoticed would bring revoked hosts back. If there is no file, the error matches fs.ErrNotExist.
func (s *Source) CRLs() ([]*x509.RevocationList, error) {
	path := s.file(CRLFile)
	text, err := textfile.Read(path, maxCRLSize)
	if err != nil {
		return nil, err
	}
	var lists []*x509.RevocationList
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		if list, err := ca.ParseCRL(block.Bytes); err == nil {
			lists = append(lists, list)
		}
	}
	if len(bytes.TrimSpace(text)) > 0 && len(lists) < max(1, bytes.Count(text, []byte("-----BEGIN X509 CRL"))) {
		return nil, fmt.Errorf("%s is cut short or garbled, and only it says what is revoked; restore it from a copy, such as the crl.pem of a compiler", path)
	}
	return lists, nil
}
