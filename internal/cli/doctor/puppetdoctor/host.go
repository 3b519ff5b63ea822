package puppetdoctor

import (
	"cmp"
	"crypto"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"unicode/utf8"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/cli/doctor"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
)

const (
	maxPEMSize = 1 << 20
	maxCRLSize = 64 << 20
)

// host is an ssldir. What it lacks is nil.
type host struct {
	dir, name     string
	bundle, chain pool
	crls          crlSet
	key           crypto.Signer
	// problem is the first thing that could not be read.
	problem *doctor.Finding
}

func (h *host) bundleFile() string { return filepath.Join(h.dir, "certs", "ca.pem") }
func (h *host) crlFile() string    { return filepath.Join(h.dir, "crl.pem") }
func (h *host) certFile() string   { return filepath.Join(h.dir, "certs", h.name+".pem") }
func (h *host) keyFile() string    { return filepath.Join(h.dir, "private_keys", h.name+".pem") }

// request returns the host's copy of its request, if it has kept one.
func (h *host) request() []byte {
	path := filepath.Join(h.dir, "certificate_requests", h.name+".pem")
	if info, err := os.Stat(path); h.dir == "" || err != nil || !info.Mode().IsRegular() {
		return nil
	}
	text, _ := textfile.Read(path, ca.MaxRequestSize)
	return text
}

func (h *host) leaf() *x509.Certificate { return h.chain.first() }

func readHost(dir, name string) *host {
	h := &host{dir: dir, name: name}
	if dir == "" {
		return h
	}
	if _, err := os.Stat(dir); h.closed(dir, err) {
		return h
	}
	if problem := notAnSSLDir(dir); problem != "" {
		h.problem = fault("ssldir", problem, "Pass as --ssldir what this prints, run as root: puppet config print ssldir",
			"On a host that has never enrolled: "+enrol)
		return h
	}
	const restore = "Restore it from a backup, or enrol afresh: puppet ssl clean && " + enrol
	h.bundle = readFile(h, h.bundleFile(), maxPEMSize, ca.ParseCertificates, h.replaceBundle())
	h.crls = readFile(h, h.crlFile(), maxCRLSize, ca.ParseCRLs, h.refetchCRLs())
	if name == "" {
		h.findName()
	}
	if h.name != "" {
		h.chain = readFile(h, h.certFile(), maxPEMSize, ca.ParseCertificates, restore)
		h.readKey(restore)
	}
	return h
}

func (h *host) readKey(restore string) {
	passfile := keyfile.PassfileOf(h.dir)
	h.key = readFile(h, h.keyFile(), maxPEMSize, func(text []byte) (crypto.Signer, error) {
		key, err := passfile.Parse(text)
		if errors.Is(err, keyfile.ErrEncrypted) || errors.Is(err, keyfile.ErrPassphrase) {
			h.problem = fault("ssldir", fmt.Sprintf("%s is encrypted, and %s does not hold its password", h.keyFile(), passfile),
				"Put the password there, with no newline after it: Puppet counts every byte.", "If it is lost, enrol afresh: puppet ssl clean && "+enrol)
		}
		return key, err
	}, restore)
}

func notAnSSLDir(dir string) string {
	info, err := os.Stat(dir)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return "there is no ssldir at " + dir
	case err != nil:
		return "cannot read the ssldir: " + err.Error()
	case !info.IsDir():
		return dir + " is a file, not an ssldir"
	}
	if _, err := os.Stat(filepath.Join(dir, "puppet.conf")); err == nil {
		return dir + " is Puppet's confdir, not its ssldir"
	}
	return ""
}

// closed reports whether err only means that we may not look, which says nothing about the host.
func (h *host) closed(path string, err error) bool {
	if !errors.Is(err, fs.ErrPermission) {
		return false
	}
	h.problem = cmp.Or(h.problem, unknown("ssldir", fmt.Sprintf("cannot read %s: %v", path, err), "Run this as root, or as the owner of the ssldir."))
	return true
}

func readFile[T any](h *host, path string, limit int64, parse func([]byte) (T, error), fix string) (parsed T) {
	info, err := os.Stat(path)
	if errors.Is(err, fs.ErrNotExist) || h.problem != nil {
		return parsed
	}
	if err == nil && !info.Mode().IsRegular() {
		err = errors.New("it is not a regular file") // A pipe would never end.
	}
	var text []byte
	if err == nil {
		text, err = textfile.ReadBytes(path, limit)
	}
	// Here the question is what Puppet reads, and not what fleetpki could.
	if err == nil && !utf8.Valid(text) {
		err, fix = errors.New("it is not in UTF-8, and Puppet reads no other encoding"), "Save it as UTF-8, as with: iconv -f UTF-16 -t UTF-8\n"+fix
	}
	if err == nil {
		parsed, err = parse(text)
	}
	if err != nil && !h.closed(path, err) {
		h.problem = cmp.Or(h.problem, fault("ssldir", fmt.Sprintf("cannot read %s: %v", path, err), strings.Split(fix, "\n")...))
	}
	return parsed
}

// findName takes the one name that has a certificate, or failing that, a key.
func (h *host) findName() {
	for _, sub := range []string{"certs", "private_keys"} {
		path := filepath.Join(h.dir, sub)
		entries, err := os.ReadDir(path) // No directory, no names.
		if h.closed(path, err) {
			return
		}
		var names []string
		for _, entry := range entries {
			if name, ok := strings.CutSuffix(entry.Name(), ".pem"); ok && name != "ca" && ca.CheckName(name) == nil {
				names = append(names, name)
			}
		}
		if len(names) == 1 {
			h.name = names[0]
			return
		}
		if len(names) > 1 && h.problem == nil {
			h.problem = fault("ssldir", h.dir+" holds the files of several names: "+display.Names(names),
				"Pass as --name what this prints: puppet config print certname")
		}
	}
}

// identity returns what the agent would present, or nil if it has no pair.
func (h *host) identity() *tls.Certificate {
	if h.leaf() == nil || h.key == nil {
		return nil
	}
	identity := &tls.Certificate{PrivateKey: h.key}
	for _, cert := range h.chain {
		identity.Certificate = append(identity.Certificate, cert.Raw)
	}
	return identity
}

func (e *exam) checkSSLDir() *doctor.Finding {
	switch {
	case e.host.problem != nil:
		return e.host.problem
	case e.SSLDir == "":
		return nil
	default:
		return sound("ssldir", "read %s", e.SSLDir)
	}
}
