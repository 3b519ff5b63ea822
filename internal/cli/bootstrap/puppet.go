package bootstrap

import (
	"bytes"
	"context"
	"crypto"
	"crypto/x509"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/internal/link/token"
)

// PuppetOptions describe an agent's request.
type PuppetOptions struct {
	Options
	AltNames []string
	// AttributesFile is the path of csr_attributes.yaml, or empty.
	AttributesFile string
}

// agent is one Puppet enrolment.
type agent struct {
	*server
	dir *ssldir
	key crypto.Signer
	// request is in PEM.
	request []byte
	// taken means that the server took request, and does not hold an earlier one.
	taken bool
}

// Puppet gets the host a certificate, and fills its ssldir.
func Puppet(ctx context.Context, o PuppetOptions) (Result, error) {
	attributes, err := readAttributes(o.AttributesFile)
	if err != nil {
		return Result{}, err
	}
	// A token that was left there for a stock agent is proved like any other, and not sent.
	if o.Token == nil && token.Within(attributes.password) {
		secret, err := token.Parse(attributes.password)
		if err != nil {
			return Result{}, fmt.Errorf("%s: %w", o.AttributesFile, err)
		}
		o.Token = &secret
	}
	a := &agent{dir: &ssldir{files{options: o.Options}}}
	if a.server, err = connect(ctx, o.Options, a.dir.heldCRLs()); err != nil {
		return Result{}, err
	}
	if a.key, err = a.dir.prepare(a.trust); err != nil {
		return Result{}, err
	}
	if err := a.makeRequest(o.AltNames, attributes); err != nil {
		return Result{}, err
	}
	cert, err := a.enrol(ctx)
	if err != nil {
		return Result{}, err
	}
	if err := a.dir.finish(a.trust, cert, a.request); err != nil {
		return Result{}, err
	}
	for _, name := range ca.SortAltNames(o.AltNames).Plain() {
		if cert.VerifyHostname(name) != nil {
			o.Notef("warning: the certificate was issued without the alt name %s; a token made with --replace and --alt-name gets a new one", name)
		}
	}
	result := a.dir.result
	result.Written = slices.DeleteFunc(result.Written, func(path string) bool { return path == a.dir.path(a.dir.requestFile()) })
	result.Fingerprint = ca.Fingerprint(cert.Raw)
	return result, nil
}

func (a *agent) makeRequest(altNames []string, attributes attributes) error {
	if a.Token != nil {
		publicKey, err := x509.MarshalPKIXPublicKey(a.key.Public())
		if err != nil {
			return err
		}
		attributes.password = token.EncodeProof(a.Token.Prove(token.PuppetClaim(a.Name, publicKey)))
	}
	der, err := newRequest(a.Name, altNames, attributes, a.key)
	a.request = ca.EncodeRequest(der)
	return err
}

// enrol returns a certificate that has passed check.
func (a *agent) enrol(ctx context.Context) (*x509.Certificate, error) {
	held, err := a.certificate(ctx)
	if err != nil {
		return nil, err
	}
	enrolled := held != nil && a.check(held) == nil
	// A token may be there to replace the certificate.
	if enrolled && a.Token == nil {
		return held, nil
	}
	r, err := a.call(ctx, http.MethodPut, puppetCA+"certificate_request/"+a.Name, a.request)
	switch {
	case err != nil:
		return nil, err
	case r.status == http.StatusOK:
		a.taken = true
	case r.status != http.StatusBadRequest:
		return nil, r.unexpected()
	case r.reason == rpc.Repeat:
	case enrolled && r.reason == rpc.TokenRefused:
		a.Notef("warning: the host keeps the certificate that it has, as %s", r.text())
		return held, nil
	default:
		return nil, fmt.Errorf("the request was refused: %s", r.text())
	}
	cert, err := a.await(ctx)
	if err != nil {
		return nil, err
	}
	// The chain and the CRLs may have moved on during the wait.
	if err := a.fetchTrust(ctx, a.trust.orderedCRLs()); err != nil {
		return nil, err
	}
	return cert, a.check(cert)
}

// certificate returns what the server has for the name, unchecked, or nil.
func (a *agent) certificate(ctx context.Context) (*x509.Certificate, error) {
	body, found, err := a.get(ctx, puppetCA+"certificate/"+a.Name)
	if !found {
		return nil, err
	}
	certs, err := ca.ParseCertificates(body)
	if err != nil {
		return nil, fmt.Errorf("the certificate that %s serves cannot be read: %w", a.Server, err)
	}
	return certs[0], nil
}

func (a *agent) check(cert *x509.Certificate) error {
	fix := fmt.Sprintf("use a token made with --replace, or have an admin run `fleetpki clean --kind puppet %s`", a.Name)
	if cert.Subject.CommonName != a.Name || !ca.SameKey(cert.PublicKey, a.key.Public()) {
		return fmt.Errorf("the certificate served for %s is for another key or name; if the host was rebuilt, %s", a.Name, fix)
	}
	if err := a.trust.verify(cert, x509.ExtKeyUsageClientAuth); err != nil {
		return fmt.Errorf("the certificate served for %s %w; to get a new one, %s", a.Name, err, fix)
	}
	return nil
}

// resendInterval is how often a waiting request is sent again, for the authority to decide on it afresh.
const resendInterval = 10 * time.Second

// await polls until the request is decided. It sends that again only just after it
// has seen it waiting, since a request that was rejected would come back.
func (a *agent) await(ctx context.Context) (*x509.Certificate, error) {
	for sent := time.Now(); ; {
		// In this order, a signature between the two calls does not look like a rejection.
		request, waits, err := a.get(ctx, puppetCA+"certificate_request/"+a.Name)
		if err != nil {
			return nil, err
		}
		if !waits {
			cert, err := a.certificate(ctx)
			if cert == nil && err == nil {
				err = fmt.Errorf("an admin rejected the request of %s; ask why, since running this again makes a new one", a.Name)
			}
			return cert, err
		}
		command, err := a.signCommand(request)
		if err != nil {
			return nil, err
		}
		if a.taken || !a.dir.exists(a.dir.requestFile()) {
			if err := a.dir.put(a.dir.requestFile(), a.request); err != nil {
				return nil, err
			}
		}
		if time.Since(sent) >= resendInterval {
			// The next poll shows what came of it.
			if _, err := a.call(ctx, http.MethodPut, puppetCA+"certificate_request/"+a.Name, a.request); err != nil {
				return nil, err
			}
			sent = time.Now()
		}
		if err := a.wait(ctx, "an admin to run: "+command, 0); err != nil {
			return nil, err
		}
	}
}

// signCommand takes the fingerprint from the request that waits, which an earlier run or an agent may have sent.
func (a *agent) signCommand(waiting []byte) (string, error) {
	copies := [][]byte{a.dir.read(a.dir.requestFile()), a.request}
	if a.taken {
		copies = copies[1:]
	}
	request, signed, err := ca.ParseWaitingRequest(a.Name, waiting, copies...)
	if err != nil || !signed || !ca.SameKey(request.PublicKey, a.key.Public()) {
		return "", fmt.Errorf("the request that waits for %s cannot be shown to come from this host; "+
			"have an admin run `fleetpki reject --kind puppet %[1]s`, then run this again", a.Name)
	}
	words := []string{"fleetpki", "sign", a.Name, "--fingerprint", ca.Fingerprint(request.DER)}
	if len(request.AltNames.Besides(a.Name).Plain()) > 0 {
		words = append(words, "--allow-alt-names")
	}
	return display.Shell(words...), nil
}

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
