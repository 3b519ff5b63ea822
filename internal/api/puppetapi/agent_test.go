package puppetapi_test

import (
	"bytes"
	"crypto/tls"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func TestStatusesThatAgentsBranchOn(t *testing.T) {
	a := fleettest.StartAuthority(t)
	agent, key := a.Puppet(), fleettest.NewKey(t)
	a.Enrol("signed1")
	csr := func(name string) []byte { return fleettest.CSR(t, name, key) }
	long := strings.Repeat("a", 243)

	for _, tt := range []struct {
		method, path string
		body         []byte
		status       int
		text         string
	}{
		{"GET", "certificate/ca?environment=production", nil, 200, "BEGIN CERTIFICATE"},
		{"GET", "certificate_revocation_list/ca", nil, 200, "BEGIN X509 CRL"},
		{"GET", "certificate_revocation_list/other", nil, 403, "Forbidden"},
		{"PUT", "certificate_request/new1", csr("new1"), 200, ""},
		{"PUT", "certificate_request/new1", csr("new1"), 400, "already has a requested certificate"},
		{"GET", "certificate_request/new1", nil, 200, "BEGIN CERTIFICATE REQUEST"},
		{"GET", "certificate/new1", nil, 404, "fleetpki sign new1"},
		{"GET", "certificate/signed1", nil, 200, "BEGIN CERTIFICATE"},
		{"GET", "certificate_request/signed1", nil, 404, "no request waits"},
		{"PUT", "certificate_request/signed1", csr("signed1"), 400, "fleetpki clean signed1"},
		{"GET", "certificate/unknown", nil, 404, "neither a request nor a certificate"},
		{"PUT", "certificate_request/new2", []byte("junk"), 400, "send the request in PEM"},
		{"PUT", "certificate_request/new2", csr("other"), 400, "only CN is the certname"},
		{"PUT", "certificate_request/new2", bytes.Repeat([]byte("x"), ca.MaxRequestSize+1), 400, "over the limit"},
		{"PUT", "certificate_request/../x", csr("../x"), 400, "invalid name"},
		{"PUT", "certificate_request/..%2Fx", csr("../x"), 400, "invalid name"},
		{"PUT", "certificate_request/%ff%00", csr("x"), 400, "invalid name"},
		{"PUT", "certificate_request/Web1", csr("Web1"), 400, "upper-case"},
		{"PUT", "certificate_request/ca", csr("ca"), 400, "the CA itself"},
		{"PUT", "certificate_request/" + long, csr(long), 400, "limit is 242"},
		{"DELETE", "certificate_request/new1", nil, 403, "Forbidden"},
		{"HEAD", "certificate/ca", nil, 403, ""},
		{"GET", "no_such_thing", nil, 403, "Forbidden"},
		{"GET", "/status/v1/simple", nil, 200, "running"},
		{"GET", "/status/v1/simple/other", nil, 404, "no such service"},
		{"GET", "/puppet/v3/catalog/web1", nil, 404, "ca_server"},
	} {
		reply := agent.Do(tt.method, tt.path, tt.body)
		assert.Equal(t, tt.status, reply.Status, "%s %s: %s", tt.method, tt.path, reply.Body)
		assert.Contains(t, reply.Body, tt.text, "%s %s", tt.method, tt.path)
		assert.Equal(t, "text/plain", reply.Header.Get("Content-Type"))
		assert.Regexp(t, `^8\.\d+\.\d+$`, reply.Header.Get("X-Puppet-Version"))
	}
}

func TestConditionalGetNeverHidesAChange(t *testing.T) {
	changedAt := time.Now().Add(-time.Hour).Truncate(time.Second).Add(500 * time.Millisecond)
	agent := fleettest.StartAuthority(t, func(o *authority.Options) { o.Now = func() time.Time { return changedAt } }).Puppet()
	date := func(at time.Time) string { return at.UTC().Format(http.TimeFormat) }

	for _, tt := range []struct {
		name, since, userAgent string
		status                 int
	}{
		{"fetched later", date(changedAt.Add(time.Second)), "curl", 304},
		{"fetched earlier in the same second", date(changedAt), "curl", 200},
		{"an agent, whose last fetch may have missed it", date(changedAt.Add(time.Second)), "Puppet/8.10.0 Ruby/3.1", 200},
		{"a clock that ran ahead", date(time.Now().Add(24 * time.Hour)), "curl", 200},
		{"no date", "yesterday", "curl", 200},
	} {
		for _, path := range []string{"certificate/ca", "certificate_revocation_list/ca"} {
			assert.Equal(t, tt.status, agent.Get(path, "If-Modified-Since", tt.since, "User-Agent", tt.userAgent).Status, "%s: %s", tt.name, path)
		}
	}
}

func TestRevocationHoldsOnAnOpenConnection(t *testing.T) {
	a := fleettest.StartAuthority(t)
	agent := a.Puppet(a.Enrol("web1"))
	require.Equal(t, http.StatusOK, agent.Get("certificate/ca").Status)
	_, err := a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("web1")})
	require.NoError(t, err)

	reply := agent.Get("certificate/ca")
	assert.Equal(t, http.StatusForbidden, reply.Status)
	assert.Contains(t, reply.Body, "revoked")
	assert.Equal(t, http.StatusOK, a.Puppet().Get("certificate/web1").Status, "a revoked certificate is still served")
}

func TestListenerServesTheWholeChainToRSAOnlyClientsToo(t *testing.T) {
	a := fleettest.StartAuthority(t)
	for want, suites := range map[ca.KeyType][]uint16{ca.ECP256: nil, ca.RSA2048: {tls.TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256}} {
		config := a.TLS()
		config.MaxVersion, config.CipherSuites = tls.VersionTLS12, suites
		conn, err := tls.Dial("tcp", a.PuppetAddress, config)
		require.NoError(t, err)
		served := conn.ConnectionState().PeerCertificates
		require.NoError(t, conn.Close())
		assert.Equal(t, want, ca.KeyTypeOf(served[0].PublicKey))
		assert.Len(t, served, 3)
	}
}
