package authority_test

import (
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
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func initDir(t *testing.T, opts authority.InitOptions) datadir.Dir {
	t.Helper()
	opts.Dir, opts.KeyType = t.TempDir(), ca.ECP256
	_, err := authority.Init(t.Context(), opts)
	require.NoError(t, err)
	return datadir.Dir(opts.Dir)
}

func readCertificate(t *testing.T, path string) *x509.Certificate {
	t.Helper()
	certs, err := keyfile.ReadCertificates(path)
	require.NoError(t, err)
	return certs[0]
}

func TestNoCAIsMadeByAccident(t *testing.T) {
	absent := filepath.Join(t.TempDir(), "typo")
	_, err := authority.Open(t.Context(), authority.Options{Dir: absent})
	require.ErrorContains(t, err, "fleetpki init")
	assert.NoDirExists(t, absent)

	dir := initDir(t, authority.InitOptions{})
	rootKey, err := os.ReadFile(dir.RootKey())
	require.NoError(t, err)
	again := authority.InitOptions{Dir: string(dir), KeyType: ca.ECP256}
	_, err = authority.Init(t.Context(), again)
	require.ErrorContains(t, err, "already holds a CA")

	require.NoError(t, os.Remove(dir.Store()))
	_, err = authority.Init(t.Context(), again)
	require.ErrorContains(t, err, "is missing; move the data directory away, and make it again from a backup with `fleetpki restore`")
	after, err := os.ReadFile(dir.RootKey())
	require.NoError(t, err)
	assert.Equal(t, rootKey, after)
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
			dir := initDir(t, authority.InitOptions{})
			require.NoError(t, tt.spoil(dir))
			_, err := authority.Open(t.Context(), authority.Options{Dir: string(dir)})
			require.ErrorContains(t, err, tt.want)
		})
	}
}

func TestServesWithTheRootKeyOffline(t *testing.T) {
	dir := initDir(t, authority.InitOptions{Names: []string{"Puppet.example.test"}})
	require.NoError(t, os.Remove(dir.RootKey()))
	a := fleettest.ServeAuthority(t, string(dir))
	cert := a.Enrol("web1").Leaf
	outcomes(t)(a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("web1")}))
	assert.True(t, a.Puppet().Lists(cert))
	assert.Len(t, a.Puppet().CRLs(), 2)
	assert.Contains(t, readCertificate(t, filepath.Join(dir.Listener(), "ec-p256.pem")).DNSNames, "puppet.example.test")
}

func TestSingleRoot(t *testing.T) {
	a := fleettest.ServeAuthority(t, string(initDir(t, authority.InitOptions{SingleRoot: true})))
	cert := a.Enrol("web1").Leaf
	outcomes(t)(a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("web1")}))
	assert.Len(t, a.Puppet().CRLs(), 1)
	assert.True(t, a.Puppet().Lists(cert))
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
	dir := initDir(t, authority.InitOptions{})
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
