package proxy_test

import (
	"crypto/x509"
	"io"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/proxy"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

// replyHead is a reply without its body.
type replyHead struct {
	StatusCode int
	Header     http.Header
}

func fetchCRL(t *testing.T, url, tag string) (replyHead, []byte) {
	t.Helper()
	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, url, nil)
	require.NoError(t, err)
	request.Header.Set("If-None-Match", tag)
	reply, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(request)
	require.NoError(t, err)
	defer reply.Body.Close()
	body, err := io.ReadAll(reply.Body)
	require.NoError(t, err)
	return replyHead{reply.StatusCode, reply.Header}, body
}

func TestADistributionPointAtAFrontend(t *testing.T) {
	t.Parallel()
	port := fleettest.ReservePort(t)
	point := "http://" + port + "/pki/fleet.crl"
	a := fleettest.StartAuthority(t, func(o *authority.Options) { o.CRLURL, o.CRLTTL = point, 4*time.Hour })
	f := newFrontend(t, a, "fe1")
	assert.Contains(t, f.awaitFindings("fault crl-url").GetCause(), point)
	var ahead atomic.Int64
	f.run = proxy.RunWithClock(func() time.Time { return time.Now().Add(time.Duration(ahead.Load())) }, time.Hour)
	f.config.OCSPListen, f.config.MetricsListen = port, fleettest.ReservePort(t)
	f.start()
	f.awaitFindings()

	host := a.Enrol("web1").Leaf
	require.Len(t, host.CRLDistributionPoints, 1)
	own := host.CRLDistributionPoints[0]
	first, _ := fetchCRL(t, own, "")
	assert.Equal(t, "application/pkix-crl", first.Header.Get("Content-Type"))
	assert.Equal(t, "no-cache", first.Header.Get("Cache-Control"))
	revoke(t, a, fleettest.Names("web1"))
	eventually(t, "the frontend has the list", func() bool { return f.Lists(host) })
	a.Stop()

	for _, url := range []string{own, point} {
		reply, der := fetchCRL(t, url, first.Header.Get("ETag"))
		crl, err := x509.ParseRevocationList(der)
		require.NoError(t, err)
		assert.True(t, ca.Lists(crl, host))
		reply, _ = fetchCRL(t, url, reply.Header.Get("ETag"))
		assert.Equal(t, http.StatusNotModified, reply.StatusCode)
	}
	reply, _ := fetchCRL(t, point+"?issuer=00", "")
	assert.Equal(t, http.StatusNotFound, reply.StatusCode)

	metrics := func() string {
		_, text := fetchCRL(t, "http://"+f.config.MetricsListen+"/metrics", "")
		return string(text)
	}
	assert.NotContains(t, metrics(), "crl-expiry")
	ahead.Store(int64(2*time.Hour + time.Minute))
	assert.Contains(t, metrics(), `fleetpki_replica_findings{code="crl-expiry"`)
}
