package authority_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"slices"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/state/store"
	"github.com/fleetpki/fleetpki/test/support/pgtest"
)

var long = flag.Bool("long", false, "fail the commits of every use case on PostgreSQL, and not only of a few")

// failCommits has the server itself fail the COMMIT of a transaction that wrote the key "fault".
// With a warning the commit is stored, just as when its wait for a standby is cancelled.
const failCommits = `CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
IF NEW.value = 'false' THEN RAISE EXCEPTION 'lost'; END IF;
DELETE FROM fleetpki_data WHERE key = 'fault';
RAISE WARNING 'stored';
RETURN NULL; END $$;
CREATE CONSTRAINT TRIGGER fail AFTER INSERT ON fleetpki_data INITIALLY DEFERRED FOR EACH ROW WHEN (NEW.key = 'fault') EXECUTE FUNCTION fail()`

// faultyDatabase is a faultyBackend whose faults come from PostgreSQL.
type faultyDatabase struct {
	store.Shared
	plan *faultyBackend
}

func (d faultyDatabase) Update(ctx context.Context, fn func(store.Writer) error) error {
	if d.plan.commits++; d.plan.commits != d.plan.fault.commit {
		return d.Shared.Update(ctx, fn)
	}
	err := d.Shared.Update(ctx, func(w store.Writer) error {
		w.Put("fault", fmt.Append(nil, d.plan.fault.stored))
		return fn(w)
	})
	if err != nil {
		return errors.Join(err, errCommit)
	}
	return nil
}

func TestEachCommitFailsBothWaysOnPostgreSQL(t *testing.T) {
	t.Parallel()
	database := pgtest.Start(t).NewDatabase()
	conn, err := pgx.Connect(t.Context(), database)
	require.NoError(t, err)
	defer conn.Close(t.Context())
	cases, runs := everyWrite(t), 0
	if !*long {
		cases = slices.DeleteFunc(cases, func(c writeCase) bool {
			return !slices.Contains([]string{"enrol by token", "revoke", "revoke a minion", "activate"}, c.name)
		})
	}
	require.NotEmpty(t, cases)
	failEachCommit(t, cases, func(t *testing.T, pristine string) *rig {
		// A schema for each run is much cheaper than a database.
		runs++
		schema := fmt.Sprint("run", runs)
		_, err := conn.Exec(t.Context(), "CREATE SCHEMA "+schema+"; SET search_path = "+schema)
		require.NoError(t, err)
		r := newRig(t, pristine, location(t, database+"&search_path="+schema))
		_, err = conn.Exec(t.Context(), failCommits)
		require.NoError(t, err)
		return r
	})
}
