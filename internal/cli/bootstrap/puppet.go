package bootstrap

import (
	"bytes"
	"context"
	"crypto"
	"crypto/x509"
	"errors"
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
	dir        *ssldir
	key        crypto.Signer
	altNames   []string
	attributes attributes
	// request is the latest that was made, in PEM.
	request []byte
	// taken is the one that the server took, if it did not hold an earlier one.
	taken []byte
}

// Puppet gets the host a certificate, and fills its ssldir.
func Puppet(ctx context.Context, o PuppetOptions) (Result, error) {
	attributes, err := readAttributes(o.AttributesFile)
	if err != nil {
		return Result{}, err
	}
	// A token that was left there for a stock agent is proved like any other, and not sent.
	if o.Token == nil && o.IdentityCommand == "" && token.Within(attributes.password) {
		secret, err := token.Parse(attributes.password)
		if err != nil {
			return Result{}, fmt.Errorf("%s: %w", o.AttributesFile, err)
		}
		o.Token = &secret
	}
	a := &agent{dir: &ssldir{files{options: o.Options}}, altNames: o.AltNames, attributes: attributes}
	if a.server, err = connect(ctx, o.Options, a.dir.heldCRLs()); err != nil {
		return Result{}, err
	}
	if a.key, err = a.dir.prepare(a.trust); err != nil {
		return Result{}, err
	}
	// Even an enrolled host needs its request, to know the copy that an earlier run has left.
	if o.IdentityCommand == "" {
		if _, err := a.makeRequest(ctx); err != nil {
			return Result{}, err
		}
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
	result.Written = slices.DeleteFunc(result.Written, func(path string) bool {
		return path == a.dir.path(a.dir.requestFile()) || path == a.dir.path(a.dir.noteFile())
	})
	result.Fingerprint = ca.Fingerprint(cert.Raw)
	return result, nil
}

// makeRequest returns the request in PEM. It is the same each time, unless the JWT in it is another.
func (a *agent) makeRequest(ctx context.Context) ([]byte, error) {
	publicKey, err := x509.MarshalPKIXPublicKey(a.key.Public())
	if err != nil {
		return nil, err
	}
	attributes, claim := a.attributes, token.PuppetClaim(a.Name, publicKey)
	switch {
	case a.IdentityCommand != "":
		jwt, err := a.identity(ctx, claim)
		if err != nil {
			return nil, err
		}
		attributes.password = token.EncodeIdentity(jwt)
	case a.request != nil:
		return a.request, nil
	case a.Token != nil:
		attributes.password = token.EncodeProof(a.Token.Prove(claim))
	}
	der, err := newRequest(a.Name, a.altNames, attributes, a.key)
	a.request = ca.EncodeRequest(der)
	return a.request, err
}

// submit sends the request. It is no error that the server has heard from this key before.
func (a *agent) submit(ctx context.Context) (reply, error) {
	r, err := a.call(ctx, http.MethodPut, puppetCA+"certificate_request/"+a.Name, func() ([]byte, error) { return a.makeRequest(ctx) })
	switch {
	case err != nil:
	case r.status == http.StatusOK:
		a.taken = a.request
	case r.status != http.StatusBadRequest:
		err = r.unexpected()
	case r.reason != rpc.Repeat:
		err = fmt.Errorf("the request was refused: %s", r.text())
	}
	return r, err
}

// enrol returns a certificate that has passed check.
func (a *agent) enrol(ctx context.Context) (*x509.Certificate, error) {
	held, err := a.certificate(ctx)
	if err != nil {
		return nil, err
	}
	enrolled := held != nil && a.check(held) == nil
	// A token may be there to replace the certificate, and an identity to renew it.
	if enrolled && a.Token == nil && a.IdentityCommand == "" {
		return held, nil
	}
	// An admin may have amended the host. But until it is due, an outage of its issuer must not hold up its boot.
	byIdentity := enrolled && a.IdentityCommand != ""
	due := byIdentity && ca.RenewalDue(held, a.trust.chain.IssuerOf(held), time.Now())
	a.impatient = byIdentity && !due
	r, err := a.submit(ctx)
	a.impatient = false
	switch {
	case err == nil && due && r.reason == rpc.Repeat:
		return nil, fmt.Errorf("the certificate ends at %s, and was not renewed; `fleetpki policy explain %s` says whether a rule fits", held.NotAfter.Format(time.RFC3339), a.Name)
	case err == nil:
	case enrolled && r.reason == rpc.TokenRefused:
		a.Notef("warning: the host keeps the certificate that it has, as %s", r.text())
		return held, nil
	case byIdentity && !due && ctx.Err() == nil:
		a.Notef("warning: the host keeps the certificate that it has, as %v", err)
		return held, nil
	default:
		return nil, err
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
	if a.IdentityCommand != "" {
		fix = fmt.Sprintf("have a rule fit (`fleetpki policy explain %s` says why none does), or %s", a.Name, fix)
	}
	if cert.Subject.CommonName != a.Name || !ca.SameKey(cert.PublicKey, a.key.Public()) {
		return fmt.Errorf("the certificate served for %s is for another key or name; if the host was rebuilt, %s", a.Name, fix)
	}
	if err := a.trust.verify(cert, x509.ExtKeyUsageClientAuth); err != nil {
		return fmt.Errorf("the certificate served for %s %w; to get a new one, %s", a.Name, err, fix)
	}
	return nil
}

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
		if time.Since(sent) >= resendInterval {
			// The next poll shows what came of it, unless it is the JWT that was refused.
			if r, err := a.submit(ctx); err != nil && (r.status == 0 || a.IdentityCommand != "") {
				return nil, err
			}
			sent = time.Now()
		}
		if err := a.wait(ctx, a.awaited(command), 0); err != nil {
			return nil, err
		}
	}
}

// signCommand takes the fingerprint from the request that waits, which an earlier run or an agent
// may have sent, and leaves what a later run needs to do the same. It is empty if the host
// cannot vouch for that request, and can still be admitted by a rule.
func (a *agent) signCommand(waiting []byte) (string, error) {
	copies := [][]byte{a.dir.read(a.dir.requestFile()), a.request}
	if a.taken != nil {
		copies = [][]byte{a.taken}
	} else if a.IdentityCommand != "" {
		copies = copies[:1] // Without their JWTs, all of this host's requests look the same.
	}
	request, signed, err := ca.ParseWaitingRequest(a.Name, waiting, copies...)
	ours := err == nil && ca.SameKey(request.PublicKey, a.key.Public())
	fingerprint, noted, _ := bytes.Cut(a.dir.read(a.dir.noteFile()), []byte("\n"))
	switch {
	case ours && a.taken == nil && bytes.Equal(noted, waiting):
	case ours && signed:
		fingerprint = []byte(ca.Fingerprint(request.DER))
	case a.IdentityCommand != "":
		return "", nil
	default:
		return "", fmt.Errorf("the request that waits for %s cannot be shown to come from this host; "+
			"have an admin run `fleetpki reject --kind puppet %[1]s`, then run this again", a.Name)
	}
	switch {
	case a.IdentityCommand != "" && a.taken != nil:
		err = a.dir.overwrite(a.dir.noteFile(), fmt.Appendf(nil, "%s\n%s", fingerprint, waiting))
	case a.IdentityCommand == "" && (a.taken != nil || !a.dir.exists(a.dir.requestFile())):
		err = a.dir.put(a.dir.requestFile(), a.request)
	}
	words := []string{"fleetpki", "sign", a.Name, "--fingerprint", string(fingerprint)}
	if len(request.AltNames.Besides(a.Name).Plain()) > 0 {
		words = append(words, "--allow-alt-names")
	}
	return display.Shell(words...), err
}

const (
	bundleFile = "certs/ca.pem"
	crlFile    = "crl.pem"
)

// ssldir has the names and modes that a stock agent gives its files.
type ssldir struct{ files }

func (d *ssldir) hostFile(dir string) string { return filepath.Join(dir, d.options.Name+".pem") }

func (d *ssldir) requestFile() string { return d.hostFile("certificate_requests") }

// noteFile takes the place of requestFile for a request with a JWT, which must not be saved.
// It has that request's fingerprint, and then the request as the server shows it.
func (d *ssldir) noteFile() string { return d.requestFile() + ".fleetpki" }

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
	crls := t.encodeCRLs()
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
	if err := os.Remove(d.path(d.noteFile())); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if request != nil && bytes.Equal(d.read(d.requestFile()), request) {
		return os.Remove(d.path(d.requestFile()))
	}
	return d.setAside(d.requestFile())
}
