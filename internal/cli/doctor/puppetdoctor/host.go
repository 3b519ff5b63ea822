package puppetdoctor

import (
	"cmp"
	"context"
	"crypto"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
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

func (e *exam) checkIdentity(ctx context.Context) *doctor.Finding {
	h := e.host
	if h.name == "" {
		if e.SSLDir == "" {
			return nil
		}
		return fault("enrolment", e.SSLDir+" holds no key or certificate, so this host has never enrolled", "On the host: "+enrol)
	}
	var unanswered *doctor.Finding
	r := e.askCA(ctx, "certificate/")
	atCA := pool(parsed(r, ca.ParseCertificates)).first()
	if atCA == nil && e.authority.usable && r.status != http.StatusNotFound {
		unanswered = unknown("host-certificate", fmt.Sprintf("the CA at %s does not say which certificate it has for %s: %s", e.authority.address, h.name, r),
			"On the CA: fleetpki status (Puppet Server: see that auth.conf allows everyone "+caPrefix+"certificate/)")
	}
	cert := h.leaf()
	if cert == nil && unanswered != nil {
		return unanswered
	}
	if cert == nil {
		if cert = atCA; cert == nil {
			return e.checkRequest(ctx)
		}
	}
	mismatch := says("The certificate for '%s' does not match its private key", cert.Subject)
	path := pathOf(cert, e.now, e.bundle, h.chain, e.authority.bundle, e.server.chain)
	switch {
	case e.SSLDir != "" && h.key == nil && h.leaf() != nil:
		return fault("host-key", h.keyFile()+" is gone"+says("The private key is missing from '%s'", h.keyFile()), enrolAfresh(h.name)...)
	case e.SSLDir != "" && h.leaf() == nil && !e.holdsKey(cert.PublicKey):
		return fault("host-key", "the CA has a certificate of "+h.name+" for another key, as happens when a host is rebuilt"+mismatch, enrolAfresh(h.name)...)
	case e.SSLDir != "" && !e.holdsKey(cert.PublicKey):
		return fault("host-key", h.certFile()+" is for another key than "+h.keyFile()+mismatch, enrolAfresh(h.name)...)
	case e.authority.bundle != nil && !e.bundle.anchors(path):
		return fault("host-issuer", fmt.Sprintf("the certificate of %s is from %s, which is not, or no longer, a CA of this fleet", h.name, cert.Issuer)+
			says("The issuer '%s' of certificate '%s' cannot be found locally", cert.Issuer, cert.Subject), enrolAfresh(h.name)...)
	case e.issuerRetired(cert):
		return fault("host-issuer", fmt.Sprintf("the certificate of %s is from %s, which the CA has retired", h.name, cert.Issuer)+
			says(alertUnknown)+fmt.Sprintf(`, or with a new CRL, "The CRL issued by '%s' is missing"`, cert.Issuer),
			append([]string{h.replaceBundle()}, enrolAfresh(h.name)...)...)
	case revokedIn(path, e.authority.crls, h.crls) != nil:
		return fault("host-revoked", "the certificate of "+h.name+" is revoked"+says(alertUnknown)+
			fmt.Sprintf(`, or behind a frontend "was revoked on", or with a new CRL, "Certificate '%s' is revoked"`, cert.Subject), append([]string{"If the host should be let back in:"}, enrolAfresh(h.name)...)...)
	case e.expired(cert):
		return fault("host-expiry", fmt.Sprintf("the certificate of %s expired on %s", h.name, date(cert.NotAfter))+
			says("The certificate '%s' has expired, verify time is synchronized", cert.Subject),
			append([]string{"If the CA is fleetpki, on the host: fleetpki renew puppet --server HOST:PORT --ssldir DIR --name " + display.Shell(h.name), "Otherwise, or if that is refused:"}, enrolAfresh(h.name)...)...)
	case atCA != nil && !ca.SameKey(atCA.PublicKey, cert.PublicKey):
		return fault("host-key", "the CA's certificate of "+h.name+" is for another key than this host's, so two hosts may share the name"+mismatch+" once it fetches that one",
			append([]string{"If this is the host that should have the name:"}, enrolAfresh(h.name)...)...)
	case e.SSLDir != "" && h.leaf() == nil:
		return fault("enrolment", "the CA has signed the request of "+h.name+", and the host has yet to fetch the certificate", "On the host: "+enrol)
	case unanswered != nil:
		return unanswered
	default:
		return sound("host-certificate", "that of %s lasts until %s", h.name, date(cert.NotAfter))
	}
}

// issuerRetired reports whether the CA has dropped the issuer of cert, and its CRL, while this host still trusts it.
func (e *exam) issuerRetired(cert *x509.Certificate) bool {
	issuer := e.bundle.issuerOf(cert, e.now)
	return issuer != nil && e.authority.crls != nil && !e.authority.bundle.holdsKeyOf(issuer) && e.authority.crls.of(issuer) == nil
}

func (e *exam) holdsKey(key crypto.PublicKey) bool {
	return e.host.key != nil && ca.SameKey(e.host.key.Public(), key)
}

// askCA asks about this host. The reply is empty if there is no CA whose word counts.
func (e *exam) askCA(ctx context.Context, endpoint string) reply {
	if !e.authority.usable {
		return reply{}
	}
	return e.authority.get(ctx, caPrefix+endpoint+e.host.name, maxPEMSize, nil)
}

// checkRequest finds out why a host has no certificate.
func (e *exam) checkRequest(ctx context.Context) *doctor.Finding {
	if !e.authority.usable {
		return nil // The CA's own fault has been reported.
	}
	name, r := e.host.name, e.askCA(ctx, "certificate_request/")
	if r.status == http.StatusNotFound {
		return fault("enrolment", "the CA has neither a certificate nor a request of "+name,
			"Check the name: puppet config print certname", "On the host: "+enrol)
	}
	request, signed, err := ca.ParseWaitingRequest(name, r.body, e.host.request())
	if r.status != http.StatusOK || err != nil {
		return fault("enrolment", fmt.Sprintf("%s has no certificate, and the CA shows no sound request of it: %s", name, r),
			"On the CA: fleetpki show "+name+" (Puppet Server: puppetserver ca list)")
	}
	if e.SSLDir != "" && !e.holdsKey(request.PublicKey) {
		return fault("host-key", "the request of "+name+" that waits at the CA is for another key than this host's; do not sign it", enrolAfresh(name)...)
	}
	// A fingerprint vouches for a request only if this host is known to have signed it.
	fingerprint := `"FINGERPRINT that puppet agent --fingerprint shows on the host"`
	if e.SSLDir != "" && signed {
		fingerprint = ca.Fingerprint(request.DER)
	}
	return fault("enrolment", "the request of "+name+" waits to be signed"+says("Certificate for %s has not been signed yet", name),
		"On the CA: fleetpki sign "+name+" --fingerprint "+fingerprint,
		"(Puppet Server: puppetserver ca sign --certname "+name+")", "On the host: "+enrol)
}
