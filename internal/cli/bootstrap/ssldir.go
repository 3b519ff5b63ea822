package bootstrap

import (
	"bytes"
	"crypto"
	"crypto/x509"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
)

const (
	bundleFile = "certs/ca.pem"
	crlFile    = "crl.pem"
)

// ssldir has the names and modes that a stock agent gives its files.
type ssldir struct{ files }

func (d *ssldir) hostFile(dir string) string { return filepath.Join(dir, d.options.Name+".pem") }

func (d *ssldir) requestFile() string { return d.hostFile("certificate_requests") }

func (d *ssldir) heldCRLs() []*x509.RevocationList {
	crls, _ := ca.ParseCRLs(d.read(crlFile)) // A damaged file is set aside later.
	return crls
}

// prepare makes the directories, and returns the host's key.
func (d *ssldir) prepare(t *trust) (crypto.Signer, error) {
	for _, dir := range []struct {
		name string
		mode fs.FileMode
	}{{".", 0o771}, {"certs", 0o755}, {"certificate_requests", 0o755}, {"public_keys", 0o755}, {"private_keys", 0o750}, {"private", 0o750}} {
		if err := d.mkdir(dir.name, dir.mode); err != nil {
			return nil, err
		}
	}
	// An agent that starts meanwhile would take any CA. One that has a CA keeps it until we have a certificate.
	if !d.exists(bundleFile) {
		if err := d.putTrust(t); err != nil {
			return nil, err
		}
	}
	return d.key(d.hostFile("private_keys"), 0o640, keyfile.PassfileOf(d.options.Dir))
}

func (d *ssldir) putTrust(t *trust) error {
	var crls []byte
	for _, crl := range t.orderedCRLs() {
		crls = append(crls, ca.EncodeCRL(crl.Raw)...)
	}
	if err := d.put(bundleFile, ca.EncodeCertificates(t.chain.Certificates()...)); err != nil {
		return err
	}
	if d.holdsOnlyCRLsOf(t.chain.Certificates()) {
		return d.overwrite(crlFile, crls)
	}
	return d.put(crlFile, crls)
}

// holdsOnlyCRLsOf reports whether crl.pem is an earlier copy of these CAs' lists, as an earlier run leaves it.
func (d *ssldir) holdsOnlyCRLsOf(cas []*x509.Certificate) bool {
	held := d.heldCRLs()
	for _, crl := range held {
		if !slices.ContainsFunc(cas, func(cert *x509.Certificate) bool { return ca.CRLSignedBy(crl, cert) }) {
			return false
		}
	}
	return len(held) > 0
}

// finish installs the certificate. As an agent does, it keeps no request that has been answered.
func (d *ssldir) finish(t *trust, cert *x509.Certificate, request []byte) error {
	if err := d.putTrust(t); err != nil {
		return err
	}
	if err := d.put(d.hostFile("certs"), ca.EncodeCertificates(cert)); err != nil {
		return err
	}
	if bytes.Equal(d.read(d.requestFile()), request) {
		return os.Remove(d.path(d.requestFile()))
	}
	return d.setAside(d.requestFile())
}
