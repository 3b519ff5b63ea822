//go:build interop && linux

package interop

import (
	"crypto/tls"
	"net/http"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// startFromManual starts a compiler with the webserver.conf that follows a heading of the manual.
func (p *puppetServer) startFromManual(t *testing.T, heading string, local ...string) {
	t.Helper()
	_, text, found := strings.Cut(readFile(t, "../../docs/compilers.md"), "## "+heading+"\n")
	require.True(t, found)
	_, text, found = strings.Cut(text, "\nwebserver: {")
	require.True(t, found)
	text, _, _ = strings.Cut(text, "}")
	p.webserver = "webserver: {" + strings.NewReplacer(append(local, "18140", strconv.Itoa(p.port))...).Replace(text) + "}\n"
	p.configure(t, p.path("unused"))
	p.launch(t, disabledCAService, true)
}

// refusesDirectCalls holds the compiler's own port to a caller without a certificate, and to an agent with its own.
func (p *puppetServer) refusesDirectCalls(t *testing.T, a *agent, headers http.Header) {
	t.Helper()
	pair, err := tls.LoadX509KeyPair(a.certificateFile(), a.keyFile())
	require.NoError(t, err)
	for _, shown := range []*tls.Certificate{{}, &pair} {
		for _, version := range []uint16{tls.VersionTLS12, tls.VersionTLS13} {
			r, err := newConn(t, tls.Client(dialPort(t, p.port), &tls.Config{
				InsecureSkipVerify: true, MaxVersion: version, // It is the server's verdict that counts.
				GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return shown, nil },
			})).tryCatalog(t, a.name, headers)
			assert.Error(t, err, "the compiler answered %d", r.status)
		}
	}
}

func TestFrontModeAsTheManualSetsItUp(t *testing.T) {
	t.Parallel()
	need(t, "puppet")
	need(t, "puppetserver")
	f := startFleet(t, "--key-type", "rsa-2048")
	compiler := newPuppetServer(t, "c1.example.com")
	front := f.addFrontendBeside(t, compiler, "--puppet-upstream", "https://"+loopback(compiler.port))
	compiler.startFromManual(t, "Front mode", "/etc/puppetlabs/puppet", compiler.dir)
	testFrontMode(t, f, front, compiler)
}
