package bootstrap

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/api/puppetapi"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

// relay stands in for a frontend that can be made to serve the wrong things.
type relay struct {
	address string
	mu      sync.Mutex
	heard   bytes.Buffer
	// busy are the statuses of its next replies.
	busy    []int
	replies map[string]string
}

func startRelay(t *testing.T, a *fleettest.Authority, cert tls.Certificate, replies map[string]string, busy ...int) *relay {
	t.Helper()
	r := &relay{replies: replies, busy: busy}
	forward := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "https", Host: a.PuppetAddress})
	forward.Transport = a.HTTP().Transport
	s := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		r.mu.Lock()
		defer r.mu.Unlock()
		body, _ := io.ReadAll(request.Body)
		request.Body = io.NopCloser(bytes.NewReader(body))
		if block, _ := pem.Decode(body); block != nil {
			body = block.Bytes
		}
		r.heard.WriteString(request.URL.Path + string(body))
		if len(r.busy) > 0 {
			w.WriteHeader(r.busy[0])
			r.busy = r.busy[1:]
		} else if reply, ok := r.replies[request.URL.Path]; ok {
			_, _ = io.WriteString(w, reply)
		} else {
			forward.ServeHTTP(w, request)
		}
	}))
	s.TLS = &tls.Config{Certificates: []tls.Certificate{cert}}
	s.StartTLS()
	t.Cleanup(s.Close)
	r.address = s.Listener.Addr().String()
	return r
}

func (r *relay) transcript() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.heard.String()
}

func onLoopback(r *x509.CertificateRequest) { r.IPAddresses = []net.IP{net.IPv4(127, 0, 0, 1)} }

func withToken(t *testing.T, a *fleettest.Authority, server string) Options {
	t.Helper()
	const name = "web1"
	secret := a.Token(&pb.CreateTokenRequest{Grant: &pb.Grant{Role: pb.Role_ROLE_AGENT, Name: name}})
	return Options{
		Server: server, Root: secret.Root(), Token: &secret, Name: name, Dir: filepath.Join(t.TempDir(), "new", "dir"),
		KeyType: "rsa-2048", Timeout: time.Minute, Notef: t.Logf,
	}
}

func served(a *fleettest.Authority, path string) string {
	return a.Puppet().Get(strings.TrimPrefix(path, puppetCA)).Body
}

func contentOf(t *testing.T, path ...string) string {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(path...))
	require.NoError(t, err)
	return string(data)
}

func TestAnUnsoundServerLearnsNothingAndLeavesNothing(t *testing.T) {
	a, other := fleettest.StartAuthority(t), fleettest.StartAuthority(t)
	node, revoked := a.Enrol("node", onLoopback), a.Enrol("revoked", onLoopback)
	_, err := a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("revoked")})
	require.NoError(t, err)
	crls := a.Puppet().CRLs()
	for _, tt := range []struct {
		name    string
		cert    tls.Certificate
		replies map[string]string
		want    string
	}{
		{"another fleet", node, map[string]string{bundlePath: served(other, bundlePath)}, "expected fingerprint"},
		{"a second root", node, map[string]string{bundlePath: served(a, bundlePath) + served(other, bundlePath)}, "two roots"},
		{"a foreign CRL", node, map[string]string{crlPath: served(a, crlPath) + served(other, crlPath)}, "not signed by a CA of the chain"},
		{"a CRL left out", node, map[string]string{crlPath: string(ca.EncodeCRL(crls[0].Raw))}, "serves no CRL for"},
		{"a revoked server", revoked, nil, "is revoked"},
		{"a foreign server", other.Enrol("node", onLoopback), nil, "not a CA of this fleet"},
		{"another host's name", a.Enrol("elsewhere"), nil, `not "127.0.0.1"`},
	} {
		t.Run(tt.name, func(t *testing.T) {
			r := startRelay(t, a, tt.cert, tt.replies)
			o := withToken(t, a, r.address)
			_, err := Puppet(t.Context(), PuppetOptions{Options: o})
			require.ErrorContains(t, err, tt.want)
			_, err = Salt(t.Context(), o)
			require.ErrorContains(t, err, tt.want)
			assert.NoDirExists(t, filepath.Dir(o.Dir))
			assert.NotContains(t, r.transcript(), "web1")
		})
	}
}

func TestANodeCertificatePassesForNeitherOursNorMasterSign(t *testing.T) {
	a := fleettest.StartAuthority(t)
	rsaKey, err := ca.KeyType("rsa-2048").Generate()
	require.NoError(t, err)
	a.Puppet().Submit("rsa", fleettest.CSR(t, "rsa", rsaKey))
	_, err = a.Admin.Sign(t.Context(), &pb.SignRequest{Selection: fleettest.Names("rsa")})
	require.NoError(t, err)
	wrong := served(a, "certificate/rsa")
	r := startRelay(t, a, a.Enrol("node", onLoopback), map[string]string{puppetCA + "certificate/web1": wrong, puppetapi.MasterSignPath: wrong})
	o := withToken(t, a, r.address)

	_, err = Puppet(t.Context(), PuppetOptions{Options: o})
	require.ErrorContains(t, err, "for another key or name")
	assert.NoFileExists(t, filepath.Join(o.Dir, "certs", "web1.pem"))
	_, err = Salt(t.Context(), o)
	require.ErrorContains(t, err, "not issued for that purpose")
	assert.NoFileExists(t, filepath.Join(o.Dir, "master_sign.pub"))
}

func TestAFrontendWithoutItsCertificateIsWaitedFor(t *testing.T) {
	a := fleettest.StartAuthority(t)
	s := httptest.NewUnstartedServer(nil)
	s.TLS = &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) { return nil, io.ErrNoProgress }}
	s.StartTLS()
	t.Cleanup(s.Close)
	o := withToken(t, a, s.Listener.Addr().String())
	o.Timeout = time.Millisecond
	_, err := Salt(t.Context(), o)
	require.ErrorContains(t, err, "it was waiting for "+o.Server+": remote error: tls: internal error")
}

func TestAHostWithAPastLosesNothing(t *testing.T) {
	a, old := fleettest.StartAuthority(t), fleettest.StartAuthority(t)
	node := a.Enrol("node", onLoopback)
	staleCRLs := served(a, crlPath)
	r := startRelay(t, a, node, nil, http.StatusServiceUnavailable, http.StatusTooManyRequests)
	o := PuppetOptions{Options: withToken(t, a, r.address), AttributesFile: filepath.Join(t.TempDir(), "attributes")}
	secret := o.Token.Reveal()
	o.Token = nil
	require.NoError(t, os.WriteFile(o.AttributesFile, []byte("\ufeffcustom_attributes:\r\n  challengePassword: "+secret+"\r\n"), 0o600))
	key := fleettest.NewKey(t)
	for _, dir := range []string{"certs", "private_keys"} {
		require.NoError(t, os.MkdirAll(filepath.Join(o.Dir, dir), 0o750))
	}
	require.NoError(t, keyfile.Write(filepath.Join(o.Dir, "private_keys", "web1.pem"), key))
	require.NoError(t, os.WriteFile(filepath.Join(o.Dir, bundleFile), []byte(served(old, bundlePath)), 0o600))
	a.Enrol("gone")
	_, err := a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("gone")})
	require.NoError(t, err)

	result, err := Puppet(t.Context(), o)
	require.NoError(t, err)
	assert.True(t, ca.SameKey(key.Public(), a.Puppet().Certificate("web1").PublicKey))
	assert.False(t, token.Within(r.transcript()), "the token was sent")
	require.Len(t, result.SetAside, 1)
	assert.Equal(t, served(old, bundlePath), contentOf(t, result.SetAside[0]))
	assert.Equal(t, served(a, bundlePath), contentOf(t, o.Dir, bundleFile))

	o.Server = startRelay(t, a, node, map[string]string{crlPath: staleCRLs}).address
	_, err = Puppet(t.Context(), o)
	require.NoError(t, err)
	assert.Equal(t, served(a, crlPath), contentOf(t, o.Dir, crlFile), "a lagging server took a revocation back")
}

func TestTheKeyIsEncryptedThroughPuppetsPassfile(t *testing.T) {
	a := fleettest.StartAuthority(t)
	o := PuppetOptions{Options: withToken(t, a, startRelay(t, a, a.Enrol("node", onLoopback), nil).address)}
	passfile := filepath.Join(o.Dir, "private", "password")
	require.NoError(t, os.MkdirAll(filepath.Dir(passfile), 0o750))
	require.NoError(t, os.WriteFile(passfile, []byte("lamp\n"), 0o600))
	_, err := Puppet(t.Context(), o)
	require.NoError(t, err)
	text := []byte(contentOf(t, o.Dir, "private_keys", "web1.pem"))
	assert.Contains(t, string(text), "ENCRYPTED")
	key, err := keyfile.Decrypt(text, "lamp\n")
	require.NoError(t, err)
	assert.True(t, ca.SameKey(key.Public(), a.Puppet().Certificate("web1").PublicKey))

	require.NoError(t, os.WriteFile(passfile, []byte("lamp"), 0o600))
	_, err = Puppet(t.Context(), o)
	require.ErrorContains(t, err, "password does not open the key")
}

func TestRootGivesFilesToTheDirectorysOwner(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("needs root")
	}
	a := fleettest.StartAuthority(t)
	o := withToken(t, a, a.PuppetAddress)
	require.NoError(t, os.Mkdir(filepath.Dir(o.Dir), 0o700))
	require.NoError(t, os.Chown(filepath.Dir(o.Dir), 1234, 5678))
	_, err := Salt(t.Context(), o)
	require.NoError(t, err)
	for _, name := range []string{".", "minion.pem", "minion.pub"} {
		owner, err := durable.OwnerOf(filepath.Join(o.Dir, name))
		require.NoError(t, err)
		assert.Equal(t, &durable.Owner{UID: 1234, GID: 5678}, owner, name)
	}
}

func TestAttributesThatAreRefused(t *testing.T) {
	secret, err := token.New([32]byte{})
	require.NoError(t, err)
	for text, want := range map[string]string{
		"pp_role: {a: b}":                                        "neither custom_attributes nor",
		"custom_attributes: hunter2":                             "as maps",
		"extension_requests: {pp_rol: web}":                      "not a name that Puppet knows",
		"extension_requests: {pp_role: [a, b]}":                  "give it one value",
		"extension_requests: {pp_uuid: " + secret.Reveal() + "}": "would publish",
	} {
		_, err := parseAttributes([]byte(text))
		require.ErrorContains(t, err, want)
		assert.NotContains(t, err.Error(), "hunter2")
	}
}

func TestParseFingerprint(t *testing.T) {
	want := [32]byte(bytes.Repeat([]byte{0xab}, 32))
	for _, text := range []string{strings.Repeat("ab", 32), ca.FormatDigest(want[:]) + "\r\n"} {
		got, err := ParseFingerprint(text)
		require.NoError(t, err)
		assert.Equal(t, want, got)
	}
}
