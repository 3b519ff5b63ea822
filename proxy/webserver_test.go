package proxy_test

import (
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"net/http"
	"net/url"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/link/blocklist"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func newLink(t *testing.T) (pair tls.Certificate, file string) {
	t.Helper()
	key := fleettest.NewKey(t)
	template := &x509.Certificate{Subject: pkix.Name{Organization: []string{"link"}}, NotAfter: time.Now().AddDate(1, 0, 0)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	require.NoError(t, err)
	file = filepath.Join(t.TempDir(), "cert.pem")
	writeFile(t, file, string(ca.EncodeCertificate(der)))
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key}, file
}

func TestOnlyTheWebServerIsBelievedAboutAnAgent(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t, func(o *authority.Options) { o.PuppetAdmins = []string{"foreman"} })
	web1, web2 := a.Enrol("web1"), a.Enrol("web2")
	link, file := newLink(t)
	f := newFrontend(t, a, "fe1")
	f.config.PuppetLinkCert = file
	f.start()
	naming := func(agent tls.Certificate) []string {
		return []string{"X-Client-Verify", "SUCCESS", "X-Client-Cert", url.PathEscape(string(ca.EncodeCertificate(agent.Certificate[0])))}
	}
	webServer := a.Puppet(link).At(f.address)
	renew := func(client fleettest.Puppet, headers ...string) fleettest.Reply {
		return client.Do(http.MethodPost, "certificate_renewal", nil, headers...)
	}
	renewed := func(reply fleettest.Reply) string {
		require.Equal(t, http.StatusOK, reply.Status, reply.Body)
		certs, err := ca.ParseCertificates([]byte(reply.Body))
		require.NoError(t, err)
		return certs[0].Subject.CommonName
	}
	assert.Equal(t, "web1", renewed(renew(webServer, naming(web1)...)))
	assert.Equal(t, "web2", renewed(renew(a.Puppet(web2).At(f.address), naming(web1)...)), "another host's header counts for nothing")

	admin := fleettest.Credentials(t, a.Dir, pb.Role_ROLE_ADMIN)
	for what, reply := range map[string]fleettest.Reply{
		"anyone's header":           renew(f.Puppet, naming(web1)...),
		"a header at the authority": renew(a.Puppet(), naming(web1)...),
		"no agent":                  renew(webServer),
		"an unverified agent":       renew(webServer, append(naming(web1)[2:], "X-Client-Verify", "FAILED")...),
		"junk":                      renew(webServer, "X-Client-Verify", "SUCCESS", "X-Client-Cert", "%zz"),
		"the web server itself":     renew(webServer, naming(link)...),
		"an admin's renewal":        renew(webServer, naming(admin)...),
		"an admin":                  webServer.Get("certificate_status/web1", naming(admin)...),
		"a Puppet admin":            webServer.Get("certificate_status/web1", naming(a.Enrol("foreman"))...),
	} {
		assert.Equal(t, http.StatusForbidden, reply.Status, "%s: %s", what, reply.Body)
	}

	other, _ := newLink(t)
	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "https://"+f.address+"/puppet-ca/v1/certificate/ca", nil)
	require.NoError(t, err)
	_, err = a.HTTP(other).Do(request) //nolint:bodyclose // There is no reply.
	require.Error(t, err, "another key under the link's name")

	require.NoError(t, blocklist.Add(datadir.Dir(f.config.Dir), "web1"))
	eventually(t, "the block holds", func() bool { return renew(webServer, naming(web1)...).Status == http.StatusForbidden })
	assert.Equal(t, "web2", renewed(renew(webServer, naming(web2)...)))
	revoke(t, a, fleettest.Names("web2"))
	assert.Equal(t, http.StatusForbidden, renew(webServer, naming(web2)...).Status)

	f.stop()
	writeFile(t, file, string(ca.EncodeCertificate(web1.Certificate[0])))
	require.ErrorContains(t, f.try(), "not one self-signed certificate")
	f.config.PuppetUpstream = "http://127.0.0.1:1"
	require.ErrorContains(t, f.try(), "leave out --puppet-upstream")
}
