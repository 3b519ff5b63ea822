package cli

import (
	"bytes"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

// submit ADDRESS NAME [ALT_NAME... | @FILE] sends a Puppet agent's request for a
// new key, or the file in its place.
func cmdSubmit(ts *testscript.TestScript, refused bool, args []string) {
	name, altNames := args[1], args[2:]
	var body []byte
	if len(altNames) == 1 && strings.HasPrefix(altNames[0], "@") {
		body = []byte(ts.ReadFile(altNames[0][1:]))
	} else {
		key, err := ca.ECP256.Generate()
		ts.Check(err)
		der, err := x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{Subject: pkix.Name{CommonName: name}, DNSNames: altNames}, key)
		ts.Check(err)
		body = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: der})
	}
	callPuppetAPI(ts, refused, http.MethodPut, args[0], "certificate_request/"+url.PathEscape(name), body)
}

// get ADDRESS PATH fetches a path below /puppet-ca/v1/.
func cmdGet(ts *testscript.TestScript, refused bool, args []string) {
	callPuppetAPI(ts, refused, http.MethodGet, args[0], args[1], nil)
}

// callPuppetAPI puts the reply's body on stdout and its status on stderr.
func callPuppetAPI(ts *testscript.TestScript, refused bool, method, address, path string, body []byte) {
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM([]byte(ts.ReadFile("ca/ca.pem")))
	agent := &http.Client{Timeout: waitLimit, Transport: &http.Transport{
		TLSClientConfig:   &tls.Config{RootCAs: roots, ServerName: "localhost"},
		DisableKeepAlives: true,
	}}
	request, err := http.NewRequest(method, "https://"+address+"/puppet-ca/v1/"+path, bytes.NewReader(body))
	ts.Check(err)
	request.Header.Set("Content-Type", "text/plain")
	request.Header.Set("Accept", "text/plain")
	reply, err := agent.Do(request)
	ts.Check(err)
	defer reply.Body.Close()
	_, err = io.Copy(ts.Stdout(), reply.Body)
	ts.Check(err)
	fmt.Fprintln(ts.Stderr(), reply.Status)
	if refused == (reply.StatusCode == http.StatusOK) {
		ts.Fatalf("unexpected status %s", reply.Status)
	}
}

// knock DIR ID writes a new key into a directory of a pki_dir, as a Salt master
// does for a minion. The id may hold Go escapes.
func cmdKnock(ts *testscript.TestScript, _ bool, args []string) {
	id, err := strconv.Unquote(`"` + args[1] + `"`)
	ts.Check(err)
	key, err := ca.RSA2048.Generate()
	ts.Check(err)
	der, err := x509.MarshalPKIXPublicKey(key.Public())
	ts.Check(err)
	ts.Check(os.WriteFile(filepath.Join(ts.MkAbs(args[0]), id), pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: der}), 0o644))
}

// playSaltMaster runs a master's event bus and maintenance loop until the script ends, and returns its sock_dir.
func playSaltMaster(ts *testscript.TestScript, cacheDir string) string {
	master, ended := fleettest.StartSaltMaster(scriptT{ts}, ts.MkAbs(cacheDir)), make(chan struct{})
	ts.Defer(func() { close(ended) })
	go func() {
		for {
			select {
			case <-ended:
				return
			case <-time.After(50 * time.Millisecond):
				master.Maintain()
			}
		}
	}()
	return master.SockDir
}

// scriptT lets a helper that was made for tests fail a script.
type scriptT struct{ *testscript.TestScript }

func (t scriptT) Errorf(format string, args ...any) { t.Fatalf(format, args...) }
func (t scriptT) FailNow()                          { t.Fatalf("a helper failed") }
func (t scriptT) Cleanup(f func())                  { t.Defer(f) }
