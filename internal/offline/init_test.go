package offline_test

import (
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

func initDir(t *testing.T, opts offline.InitOptions) datadir.Dir {
	t.Helper()
	opts.Dir, opts.KeyType = t.TempDir(), ca.ECP256
	_, err := offline.Init(t.Context(), opts)
	require.NoError(t, err)
	return datadir.Dir(opts.Dir)
}

func TestNoCAIsMadeByAccident(t *testing.T) {
	absent := filepath.Join(t.TempDir(), "typo")
	_, err := authority.Open(t.Context(), authority.Options{Dir: absent})
	require.ErrorContains(t, err, "fleetpki init")
	assert.NoDirExists(t, absent)

	dir := initDir(t, offline.InitOptions{})
	rootKey, err := os.ReadFile(dir.RootKey())
	require.NoError(t, err)
	again := offline.InitOptions{Dir: string(dir), KeyType: ca.ECP256}
	_, err = offline.Init(t.Context(), again)
	require.ErrorContains(t, err, "already holds a CA")

	require.NoError(t, os.Remove(dir.Store()))
	_, err = offline.Init(t.Context(), again)
	require.ErrorContains(t, err, "is missing; move the data directory away, and make it again from a backup with `fleetpki restore`")
	after, err := os.ReadFile(dir.RootKey())
	require.NoError(t, err)
	assert.Equal(t, rootKey, after)
}

func TestServesWithTheRootKeyOffline(t *testing.T) {
	dir := initDir(t, offline.InitOptions{Names: []string{"Puppet.example.test"}})
	require.NoError(t, os.Remove(dir.RootKey()))
	a := fleettest.ServeAuthority(t, string(dir))
	cert := a.Enrol("web1").Leaf
	_, err := a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("web1")})
	require.NoError(t, err)
	assert.True(t, a.Puppet().Lists(cert))
	assert.Len(t, a.Puppet().CRLs(), 2)
	listener, err := keyfile.ReadCertificates(filepath.Join(dir.Listener(), "ec-p256.pem"))
	require.NoError(t, err)
	assert.Contains(t, listener[0].DNSNames, "puppet.example.test")
}

func TestSingleRoot(t *testing.T) {
	a := fleettest.ServeAuthority(t, string(initDir(t, offline.InitOptions{SingleRoot: true})))
	cert := a.Enrol("web1").Leaf
	_, err := a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("web1")})
	require.NoError(t, err)
	assert.Len(t, a.Puppet().CRLs(), 1)
	assert.True(t, a.Puppet().Lists(cert))
}
