package cadir

import (
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"strings"
	"time"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

// MaxSerialBits is far more than any CA uses. A longer number is damage.
const MaxSerialBits = 512

// File is a file of SignedDir or RequestsDir, by its path within the source.
type File string

// Name returns the certname that Puppet Server would look the file up by.
func (f File) Name() string { return strings.TrimSuffix(path.Base(string(f)), ".pem") }

// Files lists SignedDir or RequestsDir in order. One that is missing is empty.
func (s *Source) Files(dir string) ([]File, error) {
	entries, err := os.ReadDir(s.file(dir))
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, nil
	case errors.Is(err, fs.ErrPermission):
		return nil, fmt.Errorf("%w; run as a user who may read it", err)
	case err != nil:
		return nil, fmt.Errorf("%w; put the directory back from a copy", err)
	}
	files := make([]File, len(entries))
	for i, entry := range entries {
		files[i] = File(dir + "/" + entry.Name())
	}
	return files, nil
}

// Certificate reads a file of SignedDir, and says when it was written. It does not check who signed it.
// With an error it may still return an outline; see ca.OutlineCertificates.
func (s *Source) Certificate(f File) (*x509.Certificate, time.Time, error) {
	text, written, err := s.read(f)
	if err != nil {
		return nil, written, err
	}
	certs, err := ca.ParseCertificates(text)
	if err != nil {
		certs, _ = ca.OutlineCertificates(text)
	}
	if len(certs) == 0 {
		return nil, written, err
	}
	if certs[0].SerialNumber.BitLen() > MaxSerialBits {
		return nil, written, errors.New("its serial is too long")
	}
	return certs[0], written, err
}

// Request reads and vets a file of RequestsDir, and says when it was written.
func (s *Source) Request(f File) (*ca.Request, time.Time, error) {
	text, written, err := s.read(f)
	if err != nil {
		return nil, written, err
	}
	request, err := ca.ParseRequest(f.Name(), text)
	return request, written, err
}

func (s *Source) read(f File) ([]byte, time.Time, error) {
	info, err := os.Stat(s.file(string(f)))
	switch {
	case err != nil:
		return nil, time.Time{}, errors.Unwrap(err)
	case !info.Mode().IsRegular():
		// Reading a pipe would never end.
		return nil, time.Time{}, errors.New("it is not a regular file")
	case path.Ext(string(f)) != ".pem":
		return nil, time.Time{}, errors.New("its name does not end in .pem, so Puppet Server ignores it too")
	}
	text, err := textfile.ReadBytes(s.file(string(f)), maxPEMSize)
	return text, info.ModTime(), err
}
