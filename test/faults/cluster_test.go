//go:build faults && linux

package faults

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/test/support/pgtest"
)

// cluster is a PostgreSQL primary with a synchronous standby. The spare does not run. It becomes the
// standby at a failover, so that the old primary can linger while the new one takes commits.
type cluster struct {
	primary, standby, spare *pgtest.Server
	// url lists all three.
	url string
}

func startCluster(t *testing.T) *cluster {
	t.Helper()
	c := &cluster{spare: pgtest.Start(t)}
	c.spare.Stop()
	c.primary, c.standby = pgtest.StartPair(t)
	c.url = c.primary.NewDatabase(c.standby, c.spare)
	return c
}

// failOver promotes the standby. The old primary stays as it is until stopOld is called.
func (c *cluster) failOver() (stopOld func()) {
	c.primary, c.standby, c.spare = c.standby, c.spare, c.primary
	c.primary.Promote()
	c.standby.Follow(c.primary)
	return c.spare.Stop
}

// losePrimary takes with it all that the standby, which is down, had not received.
func (c *cluster) losePrimary() {
	c.primary.Stop()
	c.standby.Restart()
	c.failOver()
}

// interruptCommits calls a function of PostgreSQL on the sessions that wait for the standby.
// It goes on for a while after the first, so that it also meets callers who try again.
func (c *cluster) interruptCommits(function string) {
	interrupt := "SELECT count(" + function + "(pid)) FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
	c.primary.Await("(" + interrupt + ") > 0")
	for range 10 {
		time.Sleep(50 * time.Millisecond)
		c.primary.Exec(interrupt)
	}
}

// Every writer updates the head row, and this trigger is deferred, so it runs inside COMMIT. It fails
// half of the commits while a session holds the advisory lock (1, 1), and holds all up for (1, 2).
const commitTrigger = `CREATE SEQUENCE failed_commits;
SELECT nextval('failed_commits');
CREATE FUNCTION disturb_commit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
	PERFORM pg_advisory_xact_lock_shared(1, 2);
	IF NOT pg_try_advisory_xact_lock_shared(1, 1) AND random() < 0.5 THEN
		RAISE disk_full USING MESSAGE = 'the test fails commit ' || nextval('failed_commits');
	END IF;
	RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER disturb_commit AFTER UPDATE ON fleetpki_head INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION disturb_commit()`

// plantTrigger needs the tables that an authority makes.
func (c *cluster) plantTrigger(t *testing.T) {
	t.Helper()
	_, hangUp := c.session(t, commitTrigger)
	hangUp()
}

// failCommits has half of all commits fail until end is called, and returns once some have.
func (c *cluster) failCommits(t *testing.T) (end func()) {
	t.Helper()
	conn, hangUp := c.session(t, "SELECT pg_advisory_lock(1, 1)")
	failed := func() (n int) {
		require.NoError(t, conn.QueryRow(t.Context(), "SELECT last_value FROM failed_commits").Scan(&n))
		return n
	}
	before := failed()
	eventually(t, func() error {
		if n := failed() - before; n < 5 {
			return fmt.Errorf("only %d commits have failed", n)
		}
		return nil
	})
	return hangUp
}

// strandCommit stops the standby in the middle of a commit, which only the primary then has.
// Left to chance that would be rare, since no commit is begun once the standby is known to be away.
func (c *cluster) strandCommit(t *testing.T) {
	t.Helper()
	_, hangUp := c.session(t, "SELECT pg_advisory_lock(1, 2)")
	c.primary.Await("EXISTS (SELECT FROM pg_stat_activity WHERE wait_event = 'advisory')")
	c.standby.Stop()
	hangUp()
	c.primary.Await("EXISTS (SELECT FROM pg_stat_activity WHERE wait_event = 'SyncRep')")
}

// session runs SQL in the fleet's database on the primary, and stays connected.
func (c *cluster) session(t *testing.T, sql string) (conn *pgx.Conn, hangUp func()) {
	t.Helper()
	conn, err := pgx.Connect(t.Context(), c.url+"&target_session_attrs=read-write&synchronous_commit=on")
	require.NoError(t, err)
	hangUp = func() { _ = conn.Close(context.WithoutCancel(t.Context())) }
	t.Cleanup(hangUp)
	_, err = conn.Exec(t.Context(), sql)
	require.NoError(t, err)
	return conn, hangUp
}
