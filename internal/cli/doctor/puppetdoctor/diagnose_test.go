package puppetdoctor

import (
	"bytes"
	"crypto/x509"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/cli/doctor"
)

// A view is where the doctor runs, and what it is told.
type view string

const (
	agent         view = "on an agent"
	agentNoCA     view = "on an agent, without --ca-server"
	compiler      view = "on the compiler"
	noSSLDir      view = "without an ssldir"
	unknownIssuer      = "certificate verify failed [unable to get local issuer certificate for CN=c1]"
)

var (
	agents     = []view{agent, agentNoCA}
	everywhere = []view{agent, agentNoCA, compiler, noSSLDir}
)

// from looks at the fleet as the view does.
func (f *fleet) from(v view) *fleet {
	seen := *f
	switch v {
	case agentNoCA:
		seen.opts.CAServer = ""
	case noSSLDir:
		seen.opts.SSLDir = ""
	}
	return &seen
}

func newFleetFor(t *testing.T, v view) *fleet {
	f := newFleet(t)
	if v == compiler {
		f.enrol(f.c1)
	}
	return f
}

type step func(*fleet)

var faultTests = []struct {
	name             string
	views            []view
	build            step
	check, says, fix string
	cure             step
}{
	{"compiler made its own CA", everywhere, func(f *fleet) { f.serve(f.issue(f.turnCAOn(), "c1")) },
		"own-ca", unknownIssuer, "puppetserver", (*fleet).turnCAOff},
	{"bundle saved as UTF-16", agents, func(f *fleet) {
		text, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().Bytes(encode(f.authority.bundle...))
		f.write("certs/ca.pem", text)
	}, "ssldir", "not in UTF-8", "iconv", (*fleet).fetchBundle},
	{"host signed with SHA-1", agents, func(f *fleet) {
		f.enrol(f.issue(f.inter, "a1", func(c *x509.Certificate) { c.SignatureAlgorithm = x509.ECDSAWithSHA1 }))
	}, "ca-weak", "SHA-1", enrol, (*fleet).enrolAfresh},
	{"key's password saved with a newline", agents, func(f *fleet) { f.encryptKey("lamp"); f.write("private/password", []byte("lamp\n")) },
		"ssldir", "does not hold its password", "no newline", func(f *fleet) { f.write("private/password", []byte("lamp")) }},
	{"compiler's ssldir is wholly its own CA's", []view{compiler}, func(f *fleet) {
		stray := f.turnCAOn()
		f.serve(f.issue(stray, "c1"))
		f.write("certs/ca.pem", encode(stray))
		f.write("certs/c1.pem", encode(f.compiler.chain[0]))
	}, "own-ca", unknownIssuer, "certificate-authority-disabled-service", func(f *fleet) { f.turnCAOff(); f.enrol(f.compiler.chain[0]) }},
	{"own CA has the name of the fleet's", agents, func(f *fleet) { f.serve(f.issue(f.issue(pair{}, "Int", asCA), "c1")) },
		"own-ca", unknownIssuer, "certificate-authority-disabled-service", (*fleet).turnCAOff},
	{"own root is sent too", agents, func(f *fleet) { stray := f.turnCAOn(); f.serve(f.issue(stray, "c1"), stray) },
		"own-ca", "self-signed certificate in certificate chain for CN=Puppet CA: c1", "ssl clean --localca", (*fleet).turnCAOff},
	{"CA service still on", everywhere, func(f *fleet) { f.turnCAOn() },
		"ca-service", alertUnknown, "certificate-authority-disabled-service", (*fleet).turnCAOff},
	{"CA service overwrote crl.pem", []view{compiler}, func(f *fleet) { f.write("crl.pem", f.crls(f.turnCAOn())) },
		"ca-service", alertUnknown, "replace crl.pem", func(f *fleet) { f.turnCAOff(); f.fetchCRLs() }},
	{"intermediate not sent", agents, func(f *fleet) { f.serve(f.issue(f.publishNext(), "c1")); f.fetchCRLs() },
		"server-chain", unknownIssuer, "append the intermediate", func(f *fleet) { f.serve(f.compiler.chain[0], f.authority.bundle[0]) }},
	{"bundle lacks the root", []view{agent, agentNoCA, compiler}, func(f *fleet) { f.write("certs/ca.pem", encode(f.inter)) },
		"bundle", "The issuer 'CN=Root' of certificate 'CN=Int' is missing", "Copy the CA's bundle", (*fleet).fetchBundle},
	{"bundle's root is damaged", agents, func(f *fleet) {
		der := bytes.Clone(f.root.Raw)
		der[len(der)-1] ^= 1
		f.write("certs/ca.pem", append(encode(f.inter), ca.EncodeCertificate(der)...))
	}, "bundle", "Invalid signature for certificate 'CN=Root'", "Copy the CA's bundle", (*fleet).fetchBundle},
	{"host enrolled with another CA", []view{agent}, func(f *fleet) { f.write("certs/ca.pem", encode(f.issue(pair{}, "Other", asCA))) },
		"bundle", "unable to get local issuer certificate", "--localca", (*fleet).enrolAfresh},
	{"agent lacks the root's CRL", agents, func(f *fleet) { f.write("crl.pem", f.crls(f.inter)) },
		"crl", "The CRL issued by 'CN=Root' is missing", "rm -- ", (*fleet).fetchCRLs},
	{"CA serves one CRL only", []view{agent, noSSLDir}, func(f *fleet) { f.authority.crls = f.crls(f.inter); f.fetchCRLs() },
		"crl", "The CRL issued by 'CN=Root' is missing", "ca_crl.pem", func(f *fleet) { f.authority.crls = f.interCRL(-day); f.fetchCRLs() }},
	{"agent lacks the CRL of the compiler's issuer", agents, func(f *fleet) { next := f.publishNext(); f.serve(f.issue(next, "c1"), next) },
		"crl", "[unable to get certificate CRL for CN=c1]", "rm -- ", (*fleet).fetchCRLs},
	{"agent's CRL expired", agents, func(f *fleet) { f.write("crl.pem", f.interCRL(-3*day)) },
		"crl-expiry", "The CRL issued by 'CN=Int' has expired, verify time is synchronized", "rm -- ", (*fleet).fetchCRLs},
	{"agent's CRL is running out", []view{agent}, func(f *fleet) { f.write("crl.pem", f.interCRL(2*time.Hour-2*day)) },
		"crl-expiry", "the agent stops then", "fleetpki renew puppet", (*fleet).fetchCRLs},
	{"compiler refuses a sound agent", agents, func(f *fleet) { f.compiler.refuses = true },
		"access", alertUnknown, "replace crl.pem", func(f *fleet) { f.compiler.refuses = false }},
	{"compiler's CRL expired", []view{compiler}, func(f *fleet) { f.write("crl.pem", f.interCRL(-3*day)); f.compiler.refuses = true },
		"compiler-crl", alertUnknown, "replace crl.pem", func(f *fleet) { f.fetchCRLs(); f.compiler.refuses = false }},
	{"agent revoked", []view{agent}, func(f *fleet) { f.authority.crls, f.compiler.refuses = f.interCRL(-day, f.a1), true },
		"host-revoked", alertUnknown, "fleetpki clean --kind puppet a1", (*fleet).enrolAfresh},
	{"agent left behind by a rotation", []view{agent}, func(f *fleet) {
		next := f.publishNext()
		f.authority.bundle, f.authority.crls = []pair{next, f.root}, f.crls(next, f.root)
		f.inter, f.authority.chain = next, []pair{f.issue(next, "authority"), next}
		f.reissueServer()
		f.write("crl.pem", f.authority.crls)
	}, "host-issuer", "which the CA has retired", "puppet ssl clean", (*fleet).enrolAfresh},
	{"CA expired", everywhere, func(f *fleet) {
		f.authority.bundle[0] = f.certify(f.root, "Int", f.inter.key, asCA, ended)
		f.fetchBundle()
	}, "ca-expiry", "The certificate 'CN=Int' has expired, verify time is synchronized", "fleetpki ca extend", func(f *fleet) { f.authority.bundle[0] = f.inter; f.fetchBundle() }},
	{"compiler's certificate expired", []view{agent, agentNoCA, noSSLDir}, func(f *fleet) { f.serve(f.issue(f.inter, "c1", ended)) },
		"server-expiry", "[certificate has expired for CN=c1]", "fleetpki sign c1", (*fleet).reissueServer},
	{"compiler missed a reload", []view{compiler}, func(f *fleet) { f.serve(f.issue(f.inter, "c1", ended)) },
		"server-expiry", "[certificate has expired for CN=c1]", "has not loaded the newer", func(f *fleet) { f.serve(f.c1) }},
	{"agent's certificate expired", agents, func(f *fleet) { f.enrol(f.issue(f.inter, "a1", ended)) },
		"host-expiry", "The certificate 'CN=a1' has expired", "puppet ssl clean", (*fleet).enrolAfresh},
	{"name not in the certificate", everywhere, func(f *fleet) { f.opts.AltNames = []string{"lb"} },
		"server-name", "Server hostname 'lb' did not match server certificate; expected one of c1", "--dns_alt_names IP:127.0.0.1,lb",
		func(f *fleet) {
			f.serve(f.issue(f.inter, "c1", func(c *x509.Certificate) { c.DNSNames = []string{"lb"} }))
		}},
	{"agent's key and certificate differ", agents, func(f *fleet) { f.write("certs/a1.pem", encode(f.issue(f.inter, "a1"))) },
		"host-key", "The certificate for 'CN=a1' does not match its private key", "puppet ssl clean", (*fleet).enrolAfresh},
	{"host rebuilt", []view{agent}, func(f *fleet) {
		f.enrol(f.issue(f.inter, "a1"))
		f.remove("certs/a1.pem")
		f.authority.documents[caPrefix+"certificate/a1"] = encode(f.a1)
	},
		"host-key", "does not match its private key", "fleetpki clean --kind puppet a1", (*fleet).enrolAfresh},
	{"compiler's key and certificate differ", everywhere, func(f *fleet) { f.serve(pair{f.c1.Certificate, f.a1.key}) },
		"server-key", "bad signature", "matching pair", func(f *fleet) { f.serve(f.c1) }},
	{"compiler revoked", []view{agent, compiler, noSSLDir}, func(f *fleet) { f.authority.crls = f.interCRL(-day, f.c1) },
		"server-revoked", "[certificate revoked for CN=c1]", "fleetpki clean --kind puppet c1", func(f *fleet) { f.reissueServer(); f.enrol(f.compiler.chain[0]) }},
	{"clock behind", everywhere, func(f *fleet) { f.compiler.ahead = 2 * day; f.serve(f.issue(f.inter, "c1", tomorrow)) },
		"clock", "behind that of", "timedatectl", func(f *fleet) { f.compiler.ahead = 0; f.reissueServer() }},
	{"clock ahead", agents, func(f *fleet) { f.compiler.ahead = -2 * day; f.write("crl.pem", f.interCRL(-3*day)) },
		"clock", "ahead of that of", "timedatectl", func(f *fleet) { f.compiler.ahead = 0; f.fetchCRLs() }},
	{"certificate from the future", everywhere, func(f *fleet) { f.serve(f.issue(f.inter, "c1", tomorrow)) },
		"clock", "[certificate is not yet valid for CN=c1]", "signed again", (*fleet).reissueServer},
	{"CRL from the future", agents, func(f *fleet) { f.write("crl.pem", f.interCRL(time.Hour)) },
		"clock", "The CRL issued by 'CN=Int' is not yet valid", "signed again", (*fleet).fetchCRLs},
	{"enrolling at a compiler", []view{noSSLDir}, func(f *fleet) { f.opts.CAServer = "" },
		"ca-server", "CA certificate is missing from the server", "set ca_server", func(f *fleet) { f.opts.CAServer = f.authority.address }},
	{"new agent enrols at a compiler", []view{agentNoCA}, func(f *fleet) { f.opts.SSLDir = f.t.TempDir() },
		"ca-server", "CA certificate is missing from the server", "set ca_server", (*fleet).enrolAfresh},
	{"request waits", []view{agent}, func(f *fleet) { f.submit(f.a1.key) },
		"enrolment", "Certificate for a1 has not been signed yet", "fleetpki sign a1 --fingerprint", func(f *fleet) { f.enrol(f.a1) }},
	{"another key's request waits", []view{agent}, func(f *fleet) { f.submit(f.c1.key) },
		"host-key", "do not sign it", "fleetpki clean", (*fleet).enrolAfresh},
	{"no such ssldir", agents, func(f *fleet) { f.remove("") },
		"ssldir", "there is no ssldir", enrol, (*fleet).enrolAfresh},
	{"crl.pem cut short", agents, func(f *fleet) { f.write("crl.pem", f.authority.crls[:100]) },
		"ssldir", "cut short", "rm -- ", (*fleet).fetchCRLs},
	{"several names", agents, func(f *fleet) { f.write("certs/c1.pem", encode(f.c1)) },
		"ssldir", "a1, c1", "--name", func(f *fleet) { f.opts.Name = "a1" }},
	{"compiler down behind its frontend", everywhere, func(f *fleet) { f.compiler.status = http.StatusServiceUnavailable },
		"compiler", "HTTP 503", "systemctl status", func(f *fleet) { f.compiler.status = http.StatusOK }},
	{"compiler ignores its frontend's headers", agents, func(f *fleet) { f.compiler.status = http.StatusForbidden },
		"access", "Forbidden request", "allow-header-cert-info", func(f *fleet) { f.compiler.status = http.StatusOK }},
	{"server never answers", everywhere, func(f *fleet) {
		silent, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(f.t, err)
		f.t.Cleanup(func() { _ = silent.Close() })
		f.opts.Server, f.opts.CAServer, f.opts.Timeout = silent.Addr().String(), "", 50*time.Millisecond
	}, "connection", "no answer within 50ms", "firewall", dialCompiler},
	{"plain HTTP", everywhere, func(f *fleet) { dialWebServer(f, httptest.NewServer) },
		"not-puppet", "does not speak TLS", "serverport", dialCompiler},
	{"some other web server", everywhere, func(f *fleet) { dialWebServer(f, httptest.NewTLSServer) },
		"not-puppet", "none of Puppet's paths", "serverport", dialCompiler},
}

func dialCompiler(f *fleet) {
	f.opts.Server, f.opts.CAServer, f.opts.Timeout = f.compiler.address, f.authority.address, time.Minute
}

func dialWebServer(f *fleet, start func(http.Handler) *httptest.Server) {
	web := start(http.NotFoundHandler())
	f.t.Cleanup(web.Close)
	f.opts.Server = web.Listener.Addr().String()
}

func TestEachFaultGivesOneFindingWhoseFixCuresIt(t *testing.T) {
	for _, tt := range faultTests {
		for _, v := range tt.views {
			t.Run(tt.name+" "+string(v), func(t *testing.T) {
				f := newFleetFor(t, v)
				tt.build(f)
				faults := f.from(v).faults()
				require.Len(t, faults, 1)
				assert.Equal(t, tt.check, faults[0].Check, faults[0])
				assert.Contains(t, faults[0].Cause, tt.says)
				assert.Contains(t, faults[0].Fix, tt.fix)
				tt.cure(f)
				assert.Empty(t, f.from(v).faults())
			})
		}
	}
}

func TestACheckThatCouldNotBeMadeIsUnknown(t *testing.T) {
	for _, tt := range []struct {
		name, check, fix string
		build, cure      step
	}{
		{"no server tells the time", "clock", "--ca-server",
			func(f *fleet) { f.compiler.undated, f.opts.CAServer = true, "" }, dialCompiler},
		{"no CRL anywhere", "crl", "--ca-server",
			func(f *fleet) { f.remove("crl.pem"); f.opts.CAServer = "" }, dialCompiler},
		{"the CA fails when asked about the host", "host-certificate", "fleetpki status",
			func(f *fleet) { f.authority.broken = caPrefix + "certificate/a1" }, func(f *fleet) { f.authority.broken = "" }},
		{"the CA fails when asked about a host without its certificate", "host-certificate", "fleetpki status",
			func(f *fleet) { f.remove("certs/a1.pem"); f.authority.broken = caPrefix + "certificate/a1" },
			func(f *fleet) { f.authority.broken = ""; f.enrol(f.a1) }},
		{"the compiler fails", "access", "log of Puppet Server",
			func(f *fleet) { f.compiler.status = http.StatusInternalServerError }, func(f *fleet) { f.compiler.status = http.StatusNotFound }},
		{"a proxy redirects", "access", "any proxy",
			func(f *fleet) { f.compiler.status = http.StatusFound }, func(f *fleet) { f.compiler.status = http.StatusOK }},
	} {
		t.Run(tt.name, func(t *testing.T) {
			f := newFleet(t)
			tt.build(f)
			found := f.faults()
			require.Len(t, found, 1)
			assert.Equal(t, tt.check, found[0].Check, found[0])
			assert.Equal(t, doctor.LevelUnknown, found[0].Level)
			assert.Contains(t, found[0].Fix, tt.fix)
			tt.cure(f)
			assert.Empty(t, f.faults())
		})
	}
}

func TestAnSSLDirThatIsClosedToUsIsUnknown(t *testing.T) {
	if os.Geteuid() <= 0 {
		t.Skip("no file mode keeps this user out")
	}
	f := newFleet(t)
	require.NoError(t, os.Chmod(filepath.Join(f.opts.SSLDir, "private_keys", "a1.pem"), 0))
	found := f.faults()
	require.Len(t, found, 1)
	assert.Equal(t, doctor.LevelUnknown, found[0].Level)
}

func TestHealthyFleetsHaveNoFault(t *testing.T) {
	activate := func(f *fleet) pair {
		next := f.publishNext()
		f.fetchCRLs()
		f.serve(f.issue(next, "c1"), next)
		f.authority.chain = []pair{f.issue(next, "authority"), next}
		return next
	}
	for name, build := range map[string]step{
		"mirror mode": func(*fleet) {},
		"front mode":  func(f *fleet) { f.compiler.bundle, f.compiler.crls = f.authority.bundle, f.authority.crls },
		"leaf alone":  func(f *fleet) { f.serve(f.c1) },
		"saved on Windows, root first": func(f *fleet) {
			f.write("certs/ca.pem", append([]byte("\uFEFF"), bytes.ReplaceAll(encode(f.root, f.inter), []byte("\n"), []byte("\r\n"))...))
		},
		"expired CA beside the extended one": func(f *fleet) {
			f.write("certs/ca.pem", encode(f.certify(f.root, "Int", f.inter.key, asCA, ended), f.inter, f.root))
		},
		"agent checks leaves only": func(f *fleet) { f.write("crl.pem", f.crls(f.inter)); f.opts.Revocation = RevocationLeaf },
		"rotation published":       func(f *fleet) { f.publishNext() },
		"rotation activated":       func(f *fleet) { activate(f) },
		"new leaf, old bundle": func(f *fleet) {
			f.enrol(f.issue(activate(f), "a1"))
			f.write("certs/ca.pem", encode(f.inter, f.root))
		},
		"rotation retired": func(f *fleet) {
			next := activate(f)
			f.authority.bundle, f.authority.crls = []pair{next, f.root}, f.crls(next, f.root)
			f.enrol(f.issue(next, "a1"))
			f.write("certs/ca.pem", encode(next, f.certify(f.root, "Int", f.inter.key, asCA, ended), f.root))
		},
	} {
		for _, v := range everywhere {
			t.Run(name+" "+string(v), func(t *testing.T) {
				f := newFleetFor(t, v)
				build(f)
				assert.Empty(t, f.from(v).faults())
			})
		}
	}
}

func TestUnrelatedFaultsAreBothFound(t *testing.T) {
	f := newFleet(t)
	f.serve(f.issue(f.inter, "c1", ended))
	f.submit(f.a1.key)
	faults := f.faults()
	require.Len(t, faults, 2)
	assert.Equal(t, []string{"server-expiry", "enrolment"}, []string{faults[0].Check, faults[1].Check})
}

func TestServersTextStaysText(t *testing.T) {
	f := newFleet(t)
	f.serve(f.issue(f.inter, "c1\n\x1b[2J$(reboot)", ended, func(c *x509.Certificate) { c.DNSNames = []string{"`reboot`"} }))
	faults := f.faults()
	require.Len(t, faults, 1)
	assert.NotRegexp(t, "[\n\x1b]", faults[0].Cause)
	assert.NotContains(t, faults[0].Fix, "reboot")
}

func TestRedirectsAndEndlessAnswersAreNotFollowed(t *testing.T) {
	for name, handler := range map[string]http.HandlerFunc{
		"none of Puppet's paths": func(w http.ResponseWriter, r *http.Request) {
			assert.NotEqual(t, "/elsewhere", r.URL.Path)
			http.Redirect(w, r, "/elsewhere", http.StatusFound)
		},
		"longer than 1 MiB": func(w http.ResponseWriter, _ *http.Request) {
			for err := error(nil); err == nil; {
				_, err = w.Write(make([]byte, 1<<16))
			}
		},
	} {
		f := newFleet(t)
		f.opts.Server = (&puppetd{chain: f.compiler.chain}).start(t, handler).address
		faults := f.faults()
		require.Len(t, faults, 1)
		assert.Contains(t, faults[0].Cause, name)
	}
}
