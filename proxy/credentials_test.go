package proxy_test

import (
	"crypto/tls"
	"crypto/x509"
	"net/http"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/fleetpki/fleetpki/proxy"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func (f *frontend) serverCertificate() *x509.Certificate {
	f.t.Helper()
	conn, err := tls.Dial("tcp", f.address, f.authority.TLS())
	require.NoError(f.t, err)
	defer conn.Close()
	return conn.ConnectionState().PeerCertificates[0]
}

func TestCertificatesRenewThemselves(t *testing.T) {
	t.Parallel()
	var ahead atomic.Int64
	now := func() time.Time { return time.Now().Add(time.Duration(ahead.Load())) }
	a := fleettest.StartAuthority(t)
	f := newFrontend(t, a, "fe1")
	f.run = proxy.RunWithClock(now, 50*time.Millisecond)
	f.start()
	own := func() *x509.Certificate { return fleettest.Credentials(t, f.config.Dir, pb.Role_ROLE_FRONTEND).Leaf }
	client, server := own(), f.serverCertificate()

	ahead.Store(int64(time.Until(client.NotAfter) * 3 / 4))
	eventually(t, "both are renewed", func() bool { return !own().Equal(client) && !f.serverCertificate().Equal(server) })
	ahead.Store(0)

	f.stop()
	f.start()
	assert.Equal(t, http.StatusOK, f.Submit("web1", fleettest.CSR(t, "web1", fleettest.NewKey(t))).Status)

	ahead.Store(int64(2 * time.Until(client.NotAfter)))
	f.awaitProblem("join again with a new token")
	ahead.Store(0)
	f.awaitFindings()
}

func TestJoiningAgainReplacesTheServerCertificates(t *testing.T) {
	t.Parallel()
	for name, grant := range map[string]*pb.Grant{
		"the old ones are revoked": {Role: pb.Role_ROLE_FRONTEND, Name: "fe1", AltNames: []string{"127.0.0.1"}},
		"the names differ":         {Role: pb.Role_ROLE_FRONTEND, Name: "fe2", AltNames: []string{"127.0.0.1", "Puppet.example.test"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			a := fleettest.StartAuthority(t)
			f := startFrontend(t, a, "fe1")
			old := f.serverCertificate()
			f.stop()
			require.NoError(t, os.RemoveAll(filepath.Join(f.config.Dir, "frontend")))
			writeFile(t, f.config.TokenFile, a.Token(&pb.CreateTokenRequest{Grant: grant, Replace: true}).Reveal())

			f.start()
			eventually(t, "it is replaced", func() bool { return !f.serverCertificate().Equal(old) })
			cert := f.serverCertificate()
			for _, name := range append(grant.GetAltNames(), grant.GetName()) {
				assert.NoError(t, cert.VerifyHostname(name))
			}
		})
	}
}

func TestAFrontendRefusesAReplacedListenerKey(t *testing.T) {
	t.Parallel()
	a := fleettest.StartAuthority(t)
	f := startFrontend(t, a, "fe1")
	a.Stop()
	copied := filepath.Join(t.TempDir(), "copy")
	require.NoError(t, os.CopyFS(copied, os.DirFS(a.Dir)))
	require.NoError(t, os.RemoveAll(filepath.Join(a.Dir, "tls")))
	a.Start()
	crls := func(p fleettest.Puppet) string { return p.Get("certificate_revocation_list/ca").Body }
	eventually(t, "the frontend has the CRL", func() bool { return crls(f.Puppet) == crls(a.Puppet()) })

	a.Stop()
	a.Dir, a.Options.Dir = copied, copied
	a.Start()
	eventually(t, "the frontend refuses the old key", func() bool { return f.log.count("was replaced and is revoked") > 0 })
}
