package authority_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/link/keyfile"
	"github.com/fleetpki/fleetpki/internal/offline"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func init() {
	authority.InitDir = func(ctx context.Context, dir string) error {
		_, err := offline.Init(ctx, offline.InitOptions{Dir: dir, KeyType: ca.ECP256})
		return err
	}
}

func initDir(t *testing.T) datadir.Dir {
	t.Helper()
	opts := offline.InitOptions{Dir: t.TempDir(), KeyType: ca.ECP256}
	_, err := offline.Init(t.Context(), opts)
	require.NoError(t, err)
	return datadir.Dir(opts.Dir)
}

func readCertificate(t *testing.T, path string) *x509.Certificate {
	t.Helper()
	certs, err := keyfile.ReadCertificates(path)
	require.NoError(t, err)
	return certs[0]
}

func TestOpenNamesWhatIsWrong(t *testing.T) {
	signingKey := func(dir datadir.Dir) string {
		paths, err := filepath.Glob(filepath.Join(dir.SigningKeys(), "*"))
		require.NoError(t, err)
		return paths[0]
	}
	for name, tt := range map[string]struct {
		spoil func(datadir.Dir) error
		want  string
	}{
		"key gone":        {func(d datadir.Dir) error { return os.Remove(signingKey(d)) }, "cannot sign without its key"},
		"key is no key":   {func(d datadir.Dir) error { return os.WriteFile(signingKey(d), []byte("junk"), 0o600) }, "no readable private key"},
		"another key":     {func(d datadir.Dir) error { return keyfile.Write(signingKey(d), fleettest.NewKey(t)) }, "does not belong to the CA"},
		"store emptied":   {func(d datadir.Dir) error { return os.Truncate(d.Store(), 0) }, "holds no CA"},
		"store cut short": {func(d datadir.Dir) error { return os.Truncate(d.Store(), 100) }, "`fleetpki restore`"},
		"bad name":        {func(d datadir.Dir) error { return os.WriteFile(d.Names(), []byte("ok\r\n\r\nnot ok\r\n"), 0o600) }, "line 3"},
	} {
		t.Run(name, func(t *testing.T) {
			dir := initDir(t)
			require.NoError(t, tt.spoil(dir))
			_, err := authority.Open(t.Context(), authority.Options{Dir: string(dir)})
			require.ErrorContains(t, err, tt.want)
		})
	}
}

func TestDataDirectoryAlwaysYieldsAnAdmin(t *testing.T) {
	a := fleettest.StartAuthority(t)
	outcomes(t)(a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: &pb.Selection{Targets: []*pb.Target{{Name: "local", Kind: pb.Kind_KIND_ADMIN}}}}))
	_, err := a.Admin.Status(t.Context(), &pb.StatusRequest{})
	require.ErrorContains(t, err, "revoked")
	old := fleettest.Credentials(t, a.Dir, pb.Role_ROLE_ADMIN).Leaf

	a.Stop()
	a.Start()
	assert.Positive(t, revision(t, a))
	assert.False(t, ca.SameKey(old.PublicKey, fleettest.Credentials(t, a.Dir, pb.Role_ROLE_ADMIN).Leaf.PublicKey))
}

func TestOwnCertificatesAndCRLRenewThemselves(t *testing.T) {
	dir := initDir(t)
	var c clock
	ends := func() (listener, admin, crl int64) {
		opts := authority.Options{Dir: string(dir)}
		c.install(&opts)
		a, err := authority.Open(t.Context(), confirmed(opts))
		require.NoError(t, err)
		defer a.Close()
		return readCertificate(t, filepath.Join(dir.Listener(), "rsa-2048.pem")).NotAfter.Unix(),
			readCertificate(t, dir.Certificate(pb.Role_ROLE_ADMIN)).NotAfter.Unix(),
			a.Trust().Lists[ca.IssuerID(a.Trust().Issuers[0])].NextUpdate.Unix()
	}
	listener, admin, crl := ends()
	c.advance(3 * day)
	sameListener, sameAdmin, sameCRL := ends()
	assert.Equal(t, []int64{listener, admin, crl}, []int64{sameListener, sameAdmin, sameCRL})

	c.advance(200 * day)
	newListener, newAdmin, newCRL := ends()
	assert.Greater(t, newListener, listener)
	assert.Greater(t, newAdmin, admin)
	assert.Greater(t, newCRL, crl)
}

func TestAConnectionWithoutACertificateIsWatchedUntilItEnds(t *testing.T) {
	a, err := authority.Open(t.Context(), authority.Options{Dir: string(initDir(t))})
	require.NoError(t, err)
	defer a.Close()
	for name, conn := range map[string]*tls.ConnectionState{"no TLS": nil, "no client certificate": {}} {
		peer, err := a.Identify(t.Context(), conn)
		require.NoError(t, err, name)
		require.Nil(t, peer.Certificate, name)
		ended, end := context.WithCancel(t.Context())
		end()
		require.ErrorIs(t, a.AwaitDistrust(ended, conn), context.Canceled, name)
	}
}
