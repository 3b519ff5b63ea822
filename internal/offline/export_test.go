package offline_test

import (
	"os"
	"path/filepath"
	"testing"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/offline"
	"github.com/fleetpki/fleetpki/internal/offline/cadir"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

func TestExportImportsToTheSameList(t *testing.T) {
	dir, out, again := t.TempDir(), filepath.Join(t.TempDir(), "ca"), t.TempDir()
	fleettest.ImportChecked(t, offline.PuppetImportOptions{Dir: dir, Source: cadirFixture})
	a := fleettest.ServeAuthority(t, dir)
	for _, name := range []string{"ours", "ours-revoked", "ours-waiting"} {
		a.Puppet().Submit(name, fleettest.CSR(t, name, fleettest.NewKey(t)))
	}
	_, err := a.Admin.Sign(t.Context(), &pb.SignRequest{Selection: fleettest.Names("ours", "ours-revoked")})
	require.NoError(t, err)
	_, err = a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("ours-revoked")})
	require.NoError(t, err)

	opts := offline.PuppetExportOptions{Dir: dir, Destination: out}
	result, err := offline.ExportPuppet(t.Context(), a.Admin, opts)
	require.NoError(t, err)
	require.Equal(t, offline.PuppetExport{Signed: 9, Revoked: 3, Requested: 3, Serials: 14}, result)
	require.NoFileExists(t, filepath.Join(out, cadir.RootKeyFile))
	serial, err := os.ReadFile(filepath.Join(out, cadir.SerialFile))
	require.NoError(t, err)
	require.Equal(t, "1000C", string(serial))
	_, err = offline.ExportPuppet(t.Context(), a.Admin, opts)
	require.ErrorContains(t, err, "overwrites nothing")

	a.Stop()
	require.False(t, fleettest.ImportChecked(t, offline.PuppetImportOptions{Dir: dir, Source: out}).Changed)
	a.Start()
	fleettest.ImportChecked(t, offline.PuppetImportOptions{Dir: again, Source: out})
	want, got := fleettest.Hosts(t, a), fleettest.Hosts(t, fleettest.ServeAuthority(t, again))
	require.Len(t, got, len(want))
	for name, entry := range want {
		// A CA directory does not say where a request came from, and may keep whole seconds only.
		entry.Source, entry.Since.Nanos, got[name].Since.Nanos = "", 0, 0
		require.True(t, proto.Equal(entry, got[name]), "want %v, got %v", entry, got[name])
	}
}

func TestRefusedExportLeavesNothing(t *testing.T) {
	a, parent := fleettest.StartAuthority(t), t.TempDir()
	opts := offline.PuppetExportOptions{Dir: a.Dir, Destination: filepath.Join(parent, "ca")}
	_, err := offline.ExportPuppet(t.Context(), a.Admin, opts)
	require.ErrorContains(t, err, "only with RSA")

	limited, limitedDir := a.Join(&pb.Grant{Role: pb.Role_ROLE_ADMIN, Name: "web-team", Patterns: []string{"web*"}})
	_, err = offline.ExportPuppet(t.Context(), pb.NewAdminServiceClient(limited), opts)
	require.Equal(t, errkind.Forbidden, errkind.Of(err))
	require.ErrorContains(t, offline.CheckKeyIsLocal(limitedDir), "never crosses the network")

	left, err := os.ReadDir(parent)
	require.NoError(t, err)
	require.Empty(t, left)
}
