package backup_test

import (
	"archive/zip"
	"bytes"
	"flag"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/authority/signer/custody"
	"github.com/fleetpki/fleetpki/internal/link/client"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/offline"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/backup"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

const fixturePassphrase = "correct horse"

var update = flag.String("update", "", "write the fixtures testdata/`NAME`.backup and testdata/NAME.zip with this build")

// Each fixture is a backup and a zipped data directory of one small fleet. They
// are opened at the time of their making, so that they never expire.
func TestEveryFixtureOpens(t *testing.T) {
	if *update != "" {
		writeFixtures(t, filepath.Join("testdata", *update))
	}
	paths, err := filepath.Glob("testdata/*.backup")
	require.NoError(t, err)
	require.NotEmpty(t, paths)
	passphrase := func() (string, error) { return fixturePassphrase, nil }
	for _, path := range paths {
		file, err := os.ReadFile(path)
		require.NoError(t, err)
		contents, err := backup.Read(bytes.NewReader(file), passphrase, func([]*pb.StoreEntry) error { return nil })
		require.NoError(t, err, path)
		then := func() time.Time { return contents.Header.GetTime().AsTime().Add(time.Hour) }

		restored := filepath.Join(t.TempDir(), "restored")
		synctest.Test(t, func(t *testing.T) {
			time.Sleep(time.Until(then()))
			_, err := offline.Restore(t.Context(), offline.RestoreOptions{File: path, Dir: restored, Passphrase: passphrase, MustVouch: true})
			require.NoError(t, err, path)
		})
		checkFleet(t, restored, then)

		archive, err := zip.OpenReader(strings.TrimSuffix(path, ".backup") + ".zip")
		require.NoError(t, err)
		unpacked := t.TempDir()
		require.NoError(t, os.CopyFS(unpacked, archive))
		require.NoError(t, archive.Close())
		checkFleet(t, unpacked, then)
	}
}

func checkFleet(t *testing.T, dir string, now func() time.Time) {
	t.Helper()
	a, err := authority.Open(t.Context(), authority.Options{Dir: dir, Now: now})
	require.NoError(t, err)
	defer func() { require.NoError(t, a.Close()) }()
	admin := commit.User(&pb.Login{Name: "tester"}, "")
	for name, want := range map[string]pb.State{"web1": pb.State_STATE_SIGNED, "web2": pb.State_STATE_REVOKED, "web3": pb.State_STATE_REQUESTED} {
		host, err := a.Host(t.Context(), name)
		require.NoError(t, err)
		require.Equal(t, want, state.HostState(host), name)
	}
	decision, err := a.Revoke(t.Context(), admin, fleettest.Names("web1", "minion1"), 0)
	require.NoError(t, err)
	require.Len(t, decision.GetOutcomes(), 2)
	for _, outcome := range decision.GetOutcomes() {
		require.Equal(t, pb.Result_RESULT_CHANGED, outcome.GetResult(), "%v", outcome)
	}
	status, err := a.Status(t.Context(), admin)
	require.NoError(t, err)
	require.EqualValues(t, 4, status.GetIssuers()[0].GetRevoked(), "two hosts, and the server certificates that were replaced")
	require.Len(t, status.GetFrontends(), 1)
	verdict, err := a.Verify(t.Context(), admin, nil)
	require.NoError(t, err)
	require.Empty(t, verdict.GetFault())
}

func writeFixtures(t *testing.T, stem string) {
	t.Helper()
	a := fleettest.StartAuthority(t)
	a.Enrol("web1")
	a.Enrol("web2")
	a.Puppet().Submit("web3", fleettest.CSR(t, "web3", fleettest.NewKey(t)))
	_, err := a.Admin.Revoke(t.Context(), &pb.RevokeRequest{Selection: fleettest.Names("web2")})
	require.NoError(t, err)
	frontend, _ := a.Join(&pb.Grant{Role: pb.Role_ROLE_FRONTEND, Name: "fe1"})
	_, err = pb.NewFrontendServiceClient(frontend).Offer(t.Context(), &pb.OfferRequest{Keys: []*pb.OfferedKey{{Id: []byte("minion1"), Text: []byte(fleettest.SaltKey(t, 1))}}})
	require.NoError(t, err)
	_, err = a.Admin.Accept(t.Context(), &pb.AcceptRequest{Selection: fleettest.Names("minion1")})
	require.NoError(t, err)

	conn, err := client.Open(a.Dir, pb.Role_ROLE_ADMIN, nil)
	require.NoError(t, err)
	require.NoError(t, os.MkdirAll(filepath.Dir(stem), 0o755))
	_, err = backup.Take(t.Context(), pb.NewBackupServiceClient(conn), stem+".backup", backup.Options{
		Passphrase: fixturePassphrase, WorkFactor: 4,
		Keys: func(*pb.BackupHeader) (map[string][]byte, error) { return custody.ReadArchive(datadir.Dir(a.Dir)) },
	})
	require.NoError(t, err)
	require.NoError(t, conn.Close())
	a.Stop()

	file, err := os.Create(stem + ".zip")
	require.NoError(t, err)
	archive := zip.NewWriter(file)
	require.NoError(t, archive.AddFS(os.DirFS(a.Dir)))
	require.NoError(t, archive.Close())
	require.NoError(t, file.Close())
}
