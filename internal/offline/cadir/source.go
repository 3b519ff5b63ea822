package cadir

import (
	"bufio"
	"bytes"
	"crypto"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"math/big"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/state"
)

// The files of a CA directory.
const (
	BundleFile    = "ca_crt.pem"
	CRLFile       = "ca_crl.pem"
	KeyFile       = "ca_key.pem"
	RootKeyFile   = "root_key.pem"
	InventoryFile = "inventory.txt"
	SerialFile    = "serial"
	SignedDir     = "signed"
	RequestsDir   = "requests"
)

const maxPEMSize = 1 << 20

// Source is a CA directory that is only ever read.
type Source struct {
	// Path is the directory that holds the files, with links resolved.
	Path string
	// Bundle is the bundle as it is on disk, unless Recoded.
	Bundle []byte
	// Recoded is set for a bundle that some clients could not read as it was saved.
	Recoded bool
	Chain   *ca.Chain
	// Signer is the CA that Key belongs to, wherever it stands in the bundle.
	Signer *x509.Certificate
	Key    crypto.Signer

	given string
}

// Open reads the CA of a cadir, or of an ssldir that holds one as ca/.
func Open(path string) (*Source, error) {
	dir, err := locate(path)
	if err != nil {
		return nil, err
	}
	s := &Source{Path: dir, given: path}
	if err := s.readBundle(); err != nil {
		return nil, err
	}
	if s.Key, err = keyfile.Read(s.file(KeyFile)); err != nil {
		return nil, err
	}
	if err := s.findSigner(); err != nil {
		return nil, err
	}
	return s, nil
}

func (s *Source) findSigner() error {
	certs := s.Chain.Certificates()
	i := slices.IndexFunc(certs, func(cert *x509.Certificate) bool { return ca.SameKey(cert.PublicKey, s.Key.Public()) })
	if i < 0 {
		return fmt.Errorf("%s fits no certificate of %s; take both from the same CA", s.file(KeyFile), BundleFile)
	}
	s.Signer = s.Chain.Find(ca.IssuerID(certs[i]))
	return nil
}

// Replace puts each of newer in the place of the certificate with its key, in memory alone.
func (s *Source) Replace(newer []*x509.Certificate) (err error) {
	var certs []*x509.Certificate
	for _, cert := range s.Chain.Certificates() {
		if i := slices.IndexFunc(newer, func(next *x509.Certificate) bool { return ca.KeyHash(next) == ca.KeyHash(cert) }); i >= 0 {
			cert = newer[i]
		}
		if !slices.Contains(certs, cert) {
			certs = append(certs, cert)
		}
	}
	s.Bundle = ca.EncodeCertificates(certs...)
	if s.Chain, err = ca.ParseChain(s.Bundle); err != nil {
		return err
	}
	return s.findSigner()
}

func locate(path string) (string, error) {
	info, err := os.Stat(path)
	if err != nil {
		return "", fmt.Errorf("cannot read %q: %w; name the directory that `puppet config print cadir --section server` prints", path, errors.Unwrap(err))
	}
	if !info.IsDir() {
		return "", fmt.Errorf("%q is a file; name the directory that holds %s", path, BundleFile)
	}
	// Links come first: Join would drop a ".." that follows one.
	if path, err = filepath.EvalSymlinks(path); err != nil {
		return "", err
	}
	for _, dir := range []string{path, filepath.Join(path, "ca")} {
		_, err := os.Stat(filepath.Join(dir, BundleFile))
		if err == nil {
			return filepath.EvalSymlinks(dir)
		}
		if errors.Is(err, fs.ErrPermission) {
			return "", fmt.Errorf("cannot read %q: %w; run as a user who may read it", dir, errors.Unwrap(err))
		}
	}
	return "", fmt.Errorf("%q holds neither %s nor ca/%[2]s; on the CA server, name the directory that `puppet config print cadir --section server` prints", path, BundleFile)
}

func (s *Source) file(name string) string { return filepath.Join(s.Path, name) }

func (s *Source) readBundle() error {
	path := s.file(BundleFile)
	text, err := textfile.Read(path, maxPEMSize)
	if err != nil {
		return err
	}
	if bytes.Contains(text, []byte("PRIVATE KEY-----")) {
		return fmt.Errorf("%s holds a private key, and anyone may fetch the bundle; import a copy of the directory with the key taken out of that file", path)
	}
	if s.Chain, err = ca.ParseChain(text); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	if s.Bundle, err = textfile.ReadRegular(path); err != nil {
		return err
	}
	// Every client passes over CRLF, but not over a byte order mark, UTF-16 or a bare CR.
	if s.Recoded = !bytes.Equal(bytes.ReplaceAll(s.Bundle, []byte("\r\n"), []byte("\n")), text); s.Recoded {
		s.Bundle = text
	}
	return nil
}

// Holds reports whether path, which need not exist, is inside the source.
func (s *Source) Holds(path string) bool {
	path, err := filepath.Abs(path)
	if err != nil {
		return false
	}
	for ; ; path = filepath.Dir(path) {
		if resolved, err := filepath.EvalSymlinks(path); err == nil {
			path = resolved
		}
		if durable.Same(path, s.Path) || durable.Same(path, s.given) {
			return true
		}
		if path == filepath.Dir(path) {
			return false
		}
	}
}

// RootKey returns the key of the root, or nil if it is kept elsewhere or is the signing key.
func (s *Source) RootKey() (crypto.Signer, error) {
	key, err := keyfile.Read(s.file(RootKeyFile))
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, nil
	case err != nil:
		return nil, err
	case !ca.SameKey(key.Public(), s.Chain.Root().PublicKey):
		return nil, fmt.Errorf("it is not the key of the root %q", s.Chain.Root().Subject.CommonName)
	case ca.SameKey(key.Public(), s.Key.Public()):
		return nil, nil
	}
	return key, nil
}

// NextSerial returns the serial that Puppet Server would use next.
func (s *Source) NextSerial() (*big.Int, error) {
	text, err := textfile.Read(s.file(SerialFile), maxPEMSize)
	if err != nil {
		return nil, err
	}
	if lines := textfile.Lines(text); len(lines) == 1 {
		if serial := parseSerial(lines[0].Text); serial != nil {
			return serial, nil
		}
	}
	return nil, errors.New("it does not hold one hexadecimal number")
}

func parseSerial(text string) *big.Int {
	serial, ok := new(big.Int).SetString(strings.TrimPrefix(strings.ToLower(text), "0x"), 16)
	if !ok || serial.Sign() < 0 || serial.BitLen() > state.MaxSerialBits {
		return nil
	}
	return serial
}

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
	if certs[0].SerialNumber.BitLen() > state.MaxSerialBits {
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

const (
	inventoryTime = "2006-01-02T15:04:05UTC"
	maxLineSize   = 32 << 10
)

// timeLayouts are those of Puppet Server, and of the Ruby masters before it.
var timeLayouts = []string{
	"2006-01-02T15:04:05MST", time.RFC3339, "2006-01-02T15:04:05-0700", "2006-01-02T15:04:05",
	"2006-01-02 15:04:05 MST", "2006-01-02 15:04:05 -0700", time.UnixDate, time.RubyDate, "Jan _2 15:04:05 2006 MST",
}

var commonName = regexp.MustCompile(`(?:^|[/,] ?)CN ?= ?(.*?)(?:[/,] ?[\w.]+ ?=|$)`)

// Line is one issuance in the inventory.
type Line struct {
	// Number is as an editor counts, from 1.
	Number int
	Serial *big.Int
	// NotBefore and NotAfter are zero if they cannot be read.
	NotBefore, NotAfter time.Time
	Name                string
	// Err says why the line is of no use.
	Err error
}

// Inventory visits each line that is neither blank nor a comment, holding one
// at a time. If there is no inventory, the error matches fs.ErrNotExist.
func (s *Source) Inventory(visit func(Line) error) error {
	f, err := textfile.Open(s.file(InventoryFile))
	if err != nil {
		return err
	}
	defer f.Close()
	lines := bufio.NewScanner(textfile.Decode(f))
	lines.Split(splitLines)
	for number := 1; lines.Scan(); number++ {
		text := textfile.Trim(lines.Text())
		if text == "" || text[0] == '#' {
			continue
		}
		line := parseLine(text)
		line.Number = number
		if err := visit(line); err != nil {
			return err
		}
	}
	return lines.Err()
}

// splitLines takes any line ending, and cuts up a run of junk that has none.
func splitLines(data []byte, atEOF bool) (int, []byte, error) {
	end := bytes.IndexAny(data, "\r\n")
	switch {
	case end >= 0 && bytes.HasPrefix(data[end:], []byte("\r\n")):
		return end + 2, data[:end], nil
	case end >= 0 && (data[end] == '\n' || end+1 < len(data) || atEOF):
		return end + 1, data[:end], nil
	case len(data) >= maxLineSize || atEOF && len(data) > 0:
		return len(data), data, nil
	}
	return 0, nil, nil
}

func parseLine(text string) Line {
	fields := strings.Fields(text)
	line := Line{Serial: parseSerial(fields[0])}
	subject := 1
	for subject < len(fields) && !strings.Contains(fields[subject], "=") && fields[subject] != "CN" {
		subject++
	}
	name := commonName.FindStringSubmatch(strings.Join(fields[subject:], " "))
	if line.Serial == nil || name == nil || name[1] == "" {
		return Line{Err: errors.New("it does not read as SERIAL NOT_BEFORE NOT_AFTER /CN=NAME")}
	}
	dates := fields[1:subject]
	line.Name, line.NotBefore, line.NotAfter = name[1], parseTime(dates[:len(dates)/2]), parseTime(dates[len(dates)/2:])
	return line
}

func parseTime(fields []string) time.Time {
	for _, layout := range timeLayouts {
		if t, err := time.ParseInLocation(layout, strings.Join(fields, " "), time.UTC); err == nil {
			return t.UTC()
		}
	}
	return time.Time{}
}

// String returns the line as Puppet Server writes it, without a newline.
func (l Line) String() string {
	return fmt.Sprintf("0x%04X %s %s /CN=%s", l.Serial, l.NotBefore.UTC().Format(inventoryTime), l.NotAfter.UTC().Format(inventoryTime), l.Name)
}
