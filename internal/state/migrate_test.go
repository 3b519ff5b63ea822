package state_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/backup"
	"github.com/fleetpki/fleetpki/internal/state/postgres"
	"github.com/fleetpki/fleetpki/internal/state/store"
	"github.com/fleetpki/fleetpki/internal/state/store/bolt"
	"github.com/fleetpki/fleetpki/test/support/pgtest"
	"github.com/fleetpki/fleetpki/test/support/storetest"
)

// The release with format 1 made testdata/format1.backup on this day. It imported a Puppet Server's CA in which
// two serials have two names and one has none, enrolled one name three times, revoked web02, and imported Salt keys.
func fixtureDay() time.Time { return time.Date(2026, time.December, 31, 18, 0, 0, 0, time.UTC) }

func loadFormat1(t *testing.T, open storetest.Database) {
	t.Helper()
	file, err := os.Open("testdata/format1.backup")
	require.NoError(t, err)
	defer file.Close()
	backend, err := open()
	require.NoError(t, err)
	_, err = backup.Read(file, nil, func(entries []*pb.StoreEntry) error {
		return backend.Update(t.Context(), func(w store.Writer) error {
			for _, entry := range entries {
				w.Put(string(entry.GetKey()), entry.GetValue())
			}
			return nil
		})
	})
	require.NoError(t, errors.Join(err, backend.Close()))
}

var errKilled = errors.New("killed")

// dying stores so many updates, after which its process is gone.
type dying struct {
	store.Backend
	updates int
}

func (d *dying) Update(ctx context.Context, fn func(store.Writer) error) error {
	if d.updates--; d.updates < 0 {
		return errKilled
	}
	return d.Backend.Update(ctx, fn)
}

type dyingShared struct {
	store.Shared
	dying *dying
}

func (d dyingShared) Update(ctx context.Context, fn func(store.Writer) error) error {
	return d.dying.Update(ctx, fn)
}

// migrateInPieces kills each attempt one commit later than the last.
func migrateInPieces(t *testing.T, open storetest.Database) (db *state.DB, kills int) {
	t.Helper()
	for ; ; kills++ {
		backend, err := open()
		require.NoError(t, err)
		if kills > 1 {
			assert.Equal(t, map[string]string{"meta/format": "1-to-2"}, storetest.Contents(t, backend, "meta/format"), "the earlier release must refuse it")
		}
		d := &dying{backend, kills}
		if shared, ok := backend.(store.Shared); ok {
			backend = dyingShared{shared, d}
		} else {
			backend = d
		}
		if db, err = state.Open(t.Context(), backend, fixtureDay); !errors.Is(err, errKilled) {
			require.NoError(t, err)
			t.Cleanup(func() { require.NoError(t, db.Close()) })
			return db, kills
		}
	}
}

func testMigration(t *testing.T, open storetest.Database) {
	t.Helper()
	db, kills := migrateInPieces(t, open)
	assert.Equal(t, 4, kills)
	verdict, err := db.Verify(t.Context(), t.TempDir(), nil)
	require.NoError(t, err)
	assert.Empty(t, verdict.GetFault(), "the indexes are those that the log gives")
	require.NoError(t, db.View(t.Context(), func(v *state.View) error {
		const agent, reused = pb.Role_ROLE_AGENT, "reused.example.test"
		assert.Len(t, v.IssuedTo(agent, reused), 3)
		assert.Len(t, v.UnrevokedCertificates(agent, reused), 1)
		assert.Len(t, v.IssuedTo(agent, "twin02.example.test"), 1)
		assert.Empty(t, v.UnrevokedCertificates(agent, "twin02.example.test"))
		assert.Equal(t, []string{"auditor", "local"}, v.Holders(pb.Role_ROLE_ADMIN))
		var actions []pb.Action
		for _, item := range v.History(reused, 2) {
			actions = append(actions, item.GetEvent().GetAction())
		}
		assert.Equal(t, []pb.Action{pb.Action_ACTION_REVOKED, pb.Action_ACTION_CLEANED, pb.Action_ACTION_REQUESTED, pb.Action_ACTION_SIGNED}, actions)
		return nil
	}))
}

func boltAt(t *testing.T) storetest.Database {
	t.Helper()
	path := filepath.Join(t.TempDir(), "db")
	return func() (store.Backend, error) { return bolt.Open(path) }
}

func TestAStoreOfFormat1MigratesThroughKills(t *testing.T) {
	t.Parallel()
	open := boltAt(t)
	loadFormat1(t, open)
	testMigration(t, open)
}

func TestADatabaseOfFormat1MigratesAndShutsOutTheEarlierRelease(t *testing.T) {
	t.Parallel()
	url := pgtest.Start(t).NewDatabase()
	at, err := postgres.Parse(url)
	require.NoError(t, err)
	open := func() (store.Backend, error) { return postgres.Open(t.Context(), at) }
	loadFormat1(t, open)
	earlier, err := pgx.Connect(t.Context(), url)
	require.NoError(t, err)
	defer earlier.Close(t.Context())
	const itsQuery = `SELECT max(version) FROM fleetpki_data`
	_, err = earlier.Exec(t.Context(), `ALTER TABLE fleetpki_data RENAME commit_no TO version; `+itsQuery)
	require.NoError(t, err)

	testMigration(t, open)
	_, err = earlier.Exec(t.Context(), itsQuery)
	require.ErrorContains(t, err, `column "version" does not exist`)
}

func TestAMigratedReplicaDropsWhatWasPrunedMeanwhile(t *testing.T) {
	t.Parallel()
	record, err := proto.Marshal(&pb.Issuance{IssuerId: "ca", Serial: []byte{1}, Grant: &pb.Grant{Role: pb.Role_ROLE_AGENT, Name: "web1"}, Pruned: true})
	require.NoError(t, err)
	backend, err := boltAt(t)()
	require.NoError(t, err)
	require.NoError(t, backend.Update(t.Context(), storetest.Put("meta/format", "1", "issuance/ca/01", string(record), "holder/1/web1\x00ca/01", "\x01")))
	db, err := state.Open(t.Context(), backend, time.Now)
	require.NoError(t, err)
	defer db.Close()
	assert.Equal(t, map[string]string{"meta/format": "2"}, storetest.Contents(t, backend, ""))
}

func TestALongMigrationLosesNothingBetweenItsSteps(t *testing.T) {
	t.Parallel()
	open, names := boltAt(t), 10_001
	backend, err := open()
	require.NoError(t, err)
	require.NoError(t, backend.Update(t.Context(), func(w store.Writer) error {
		for n := range names {
			w.Put(fmt.Sprintf("history/h%05d\x00%016x", n, n+1), []byte{1})
		}
		w.Put("meta/format", []byte("1"))
		return nil
	}))
	require.NoError(t, backend.Close())

	db, _ := migrateInPieces(t, open)
	require.NoError(t, db.Close())
	backend, err = open()
	require.NoError(t, err)
	defer backend.Close()
	assert.Empty(t, storetest.Contents(t, backend, "history/"))
	assert.Len(t, storetest.Contents(t, backend, "trail/"), names)
}
