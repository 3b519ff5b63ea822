package puppetdoctor

import (
	"crypto"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"io"
	"io/fs"
	"log"
	"math/big"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/cli/doctor"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
)

const day = 24 * time.Hour

// pair is a certificate with its key.
type pair struct {
	*x509.Certificate
	key crypto.Signer
}

type change func(*x509.Certificate)

func asCA(c *x509.Certificate) {
	c.IsCA, c.BasicConstraintsValid, c.KeyUsage, c.IPAddresses = true, true, x509.KeyUsageCertSign|x509.KeyUsageCRLSign, nil
}
func ended(c *x509.Certificate)    { c.NotAfter = time.Now().Add(-day) }
func tomorrow(c *x509.Certificate) { c.NotBefore = time.Now().Add(day) }

// puppetd plays a Puppet Server. Its fields may change between diagnoses.
type puppetd struct {
	sync.Mutex
	address string
	chain   []pair
	// bundle and crls are what its CA serves. Without a bundle, its CA is off.
	bundle    []pair
	crls      []byte
	documents map[string][]byte
	refuses   bool
	status    int
	ahead     time.Duration
	undated   bool
	// broken is a path that fails.
	broken string
}

func (p *puppetd) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	p.Lock()
	defer p.Unlock()
	w.Header().Set("Date", time.Now().Add(p.ahead).UTC().Format(http.TimeFormat))
	if p.undated {
		w.Header()["Date"] = nil
	}
	body := p.documents[r.URL.Path]
	switch {
	case r.Method != http.MethodGet:
		panic("the doctor must only read")
	case r.URL.Path == p.broken:
		w.WriteHeader(http.StatusInternalServerError)
		return
	case r.URL.RequestURI() == pluginsPath:
		w.Header().Set("X-Puppet-Version", "7.23.0")
		w.WriteHeader(p.status)
		return
	case p.bundle == nil:
	case r.URL.Path == caPrefix+"certificate/ca":
		body = encode(p.bundle...)
	case r.URL.Path == caPrefix+"certificate_revocation_list/ca":
		body = p.crls
	}
	if body == nil {
		w.WriteHeader(http.StatusNotFound)
	}
	_, _ = w.Write(body)
}

func (p *puppetd) start(t *testing.T, handler http.Handler) *puppetd {
	s := httptest.NewUnstartedServer(handler)
	s.Config.ErrorLog = log.New(io.Discard, "", 0)
	s.TLS = &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) {
		p.Lock()
		defer p.Unlock()
		cert, refuses := tls.Certificate{PrivateKey: p.chain[0].key}, p.refuses
		for _, link := range p.chain {
			cert.Certificate = append(cert.Certificate, link.Raw)
		}
		return &tls.Config{Certificates: []tls.Certificate{cert}, ClientAuth: tls.RequestClientCert, VerifyConnection: func(state tls.ConnectionState) error {
			if refuses && len(state.PeerCertificates) > 0 {
				return errors.New("certificate unknown")
			}
			return nil
		}}, nil
	}}
	s.StartTLS()
	t.Cleanup(s.Close)
	p.address, p.status = s.Listener.Addr().String(), http.StatusOK
	return p
}

// fleet starts healthy: a CA, a compiler c1 with its CA off, and an agent a1.
type fleet struct {
	t                   *testing.T
	root, inter, c1, a1 pair
	authority, compiler *puppetd
	opts                Options
}

func newFleet(t *testing.T) *fleet {
	f := &fleet{t: t, authority: &puppetd{documents: map[string][]byte{}}, compiler: &puppetd{}}
	f.root = f.issue(pair{}, "Root", asCA)
	f.inter = f.issue(f.root, "Int", asCA)
	f.c1, f.a1 = f.issue(f.inter, "c1"), f.issue(f.inter, "a1")
	f.authority.chain, f.compiler.chain = []pair{f.issue(f.inter, "authority"), f.inter}, []pair{f.c1, f.inter}
	f.authority.bundle, f.authority.crls = []pair{f.inter, f.root}, f.crls(f.inter, f.root)
	f.opts = Options{
		Server: f.compiler.start(t, f.compiler).address, CAServer: f.authority.start(t, f.authority).address,
		SSLDir: t.TempDir(), Timeout: time.Minute,
	}
	f.enrol(f.a1)
	return f
}

func (f *fleet) issue(issuer pair, name string, changes ...change) pair {
	key, err := ca.ECP256.Generate()
	require.NoError(f.t, err)
	return f.certify(issuer, name, key, changes...)
}

func (f *fleet) certify(issuer pair, name string, key crypto.Signer, changes ...change) pair {
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: name}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		NotBefore: time.Now().Add(-10 * day), NotAfter: time.Now().Add(10 * day),
	}
	for _, apply := range changes {
		apply(template)
	}
	if issuer.key == nil {
		issuer = pair{template, key}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, issuer.Certificate, key.Public(), issuer.key)
	require.NoError(f.t, err)
	cert, err := x509.ParseCertificate(der)
	require.NoError(f.t, err)
	return pair{cert, key}
}

// crl is valid for two days, from a time relative to now.
func (f *fleet) crl(issuer pair, from time.Duration, revoked ...pair) []byte {
	list := &x509.RevocationList{Number: big.NewInt(1), ThisUpdate: time.Now().Add(from), NextUpdate: time.Now().Add(from + 2*day)}
	for _, r := range revoked {
		list.RevokedCertificateEntries = append(list.RevokedCertificateEntries, x509.RevocationListEntry{SerialNumber: r.SerialNumber, RevocationTime: list.ThisUpdate})
	}
	der, err := x509.CreateRevocationList(rand.Reader, list, issuer.Certificate, issuer.key)
	require.NoError(f.t, err)
	return ca.EncodeCRL(der)
}

func (f *fleet) crls(issuers ...pair) (text []byte) {
	for _, issuer := range issuers {
		text = append(text, f.crl(issuer, -day)...)
	}
	return text
}

// interCRL returns both CRLs, with a given one of the intermediate's.
func (f *fleet) interCRL(from time.Duration, revoked ...pair) []byte {
	return append(f.crl(f.inter, from, revoked...), f.crls(f.root)...)
}

func encode(pairs ...pair) (text []byte) {
	for _, p := range pairs {
		text = append(text, ca.EncodeCertificate(p.Raw)...)
	}
	return text
}

func (f *fleet) write(name string, text []byte) {
	path := filepath.Join(f.opts.SSLDir, name)
	require.NoError(f.t, os.MkdirAll(filepath.Dir(path), 0o700))
	require.NoError(f.t, os.WriteFile(path, text, 0o600))
}

func (f *fleet) remove(name string) {
	require.NoError(f.t, os.RemoveAll(filepath.Join(f.opts.SSLDir, name)))
}

func (f *fleet) encryptKey(password string) {
	key, err := keyfile.Read(filepath.Join(f.opts.SSLDir, "private_keys", "a1.pem"))
	require.NoError(f.t, err)
	text, err := keyfile.Encrypt(key, password)
	require.NoError(f.t, err)
	f.write("private_keys/a1.pem", text)
}

// enrol leaves a new ssldir, and the CA, as a signed host would.
func (f *fleet) enrol(host pair) {
	name := host.Subject.CommonName
	key, err := keyfile.Encode(host.key)
	require.NoError(f.t, err)
	f.opts.SSLDir = f.t.TempDir()
	f.write("private_keys/"+name+".pem", key)
	f.write("certs/"+name+".pem", encode(host))
	f.fetchBundle()
	f.fetchCRLs()
	f.authority.documents[caPrefix+"certificate/"+name] = encode(host)
}

func (f *fleet) fetchBundle()   { f.write("certs/ca.pem", encode(f.authority.bundle...)) }
func (f *fleet) fetchCRLs()     { f.write("crl.pem", f.authority.crls) }
func (f *fleet) enrolAfresh()   { f.enrol(f.issue(f.inter, "a1")); f.compiler.refuses = false }
func (f *fleet) reissueServer() { f.serve(f.issue(f.inter, "c1"), f.inter) }
func (f *fleet) turnCAOff()     { f.compiler.bundle, f.compiler.refuses = nil, false; f.reissueServer() }

func (f *fleet) serve(chain ...pair) { f.compiler.chain = chain }

// turnCAOn gives the compiler a CA of its own, and returns that.
func (f *fleet) turnCAOn() pair {
	stray := f.issue(pair{}, "Puppet CA: c1", asCA)
	f.compiler.bundle, f.compiler.crls, f.compiler.refuses = []pair{stray}, f.crls(stray), true
	return stray
}

// publishNext is the first stage of a rotation.
func (f *fleet) publishNext() pair {
	next := f.issue(f.root, "Next", asCA)
	f.authority.bundle, f.authority.crls = []pair{next, f.inter, f.root}, f.crls(next, f.inter, f.root)
	return next
}

// submit leaves a1 without a certificate, and a request for key at the CA.
func (f *fleet) submit(key crypto.Signer) {
	der, err := x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{Subject: f.a1.Subject}, key)
	require.NoError(f.t, err)
	f.remove("certs/a1.pem")
	f.authority.documents = map[string][]byte{caPrefix + "certificate_request/a1": ca.EncodeRequest(der)}
}

func (f *fleet) files() map[string]string {
	files := map[string]string{}
	_ = filepath.WalkDir(f.opts.SSLDir, func(path string, _ fs.DirEntry, _ error) error {
		text, _ := os.ReadFile(path)
		files[path] = string(text)
		return nil
	})
	return files
}

// faults runs the doctor, and checks that it left the ssldir alone.
func (f *fleet) faults() []doctor.Finding {
	before := f.files()
	f.sync()
	findings := Diagnose(f.t.Context(), f.opts)
	f.sync()
	assert.Equal(f.t, before, f.files())
	require.NotEmpty(f.t, findings)
	return slices.DeleteFunc(findings, func(f doctor.Finding) bool { return f.OK })
}

// sync orders a test's changes and the servers' reads, for the race detector.
func (f *fleet) sync() {
	for _, p := range []*puppetd{f.authority, f.compiler} {
		p.Lock()
		p.Unlock() //nolint:staticcheck // Only the ordering is wanted.
	}
}
