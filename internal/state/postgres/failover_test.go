package postgres

import (
	"context"
	"net/url"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state/store"
	"github.com/fleetpki/fleetpki/test/support/pgtest"
	"github.com/fleetpki/fleetpki/test/support/storetest"
)

const waitsForStandby = `FROM pg_stat_activity WHERE wait_event = 'SyncRep'`

// ordinary gives a database to a user without privileges, whose settings would skip the wait for the standby and hide its warning.
func ordinary(t *testing.T, server *pgtest.Server, location string) string {
	t.Helper()
	parsed, err := url.Parse(location)
	require.NoError(t, err)
	name := strings.TrimPrefix(parsed.Path, "/")
	server.Exec("CREATE ROLE " + name + " LOGIN PASSWORD '" + pgtest.Password + "'; ALTER DATABASE " + name + " OWNER TO " + name +
		"; ALTER ROLE " + name + " SET synchronous_commit = local; ALTER ROLE " + name + " SET client_min_messages = error")
	return strings.Replace(location, pgtest.User+"@", name+"@", 1)
}

func eventually(t *testing.T, step func() error) {
	t.Helper()
	require.EventuallyWithT(t, func(t *assert.CollectT) { assert.NoError(t, step()) }, time.Minute, 20*time.Millisecond)
}

func hasty(p *pace) { p.standby, p.heartbeat = 200*time.Millisecond, 50*time.Millisecond }

// eachRead returns the results of all ways to learn of the key k.
func eachRead(ctx context.Context, db *DB) map[string]error {
	results := map[string]error{}
	_, results["get"] = db.Get(ctx, "k")
	_, results["versions"] = db.Versions(ctx, "k")
	_, results["commits"] = db.Commits(ctx)
	results["view"] = db.View(ctx, func(r store.Reader) error {
		r.Get("k")
		return nil
	})
	results["nothing to do"] = db.Update(ctx, func(store.Writer) error { return nil })
	results["refusal"] = db.Update(ctx, func(store.Writer) error { return ErrNotEmpty })
	return results
}

func TestNothingIsToldThatTheStandbyCouldLack(t *testing.T) {
	t.Parallel()
	primary, standby := pgtest.StartPair(t)
	start := func(t *testing.T) (*DB, string) {
		at := ordinary(t, primary, primary.NewDatabase())
		db := open(t, at)
		eventually(t, func() error { return db.Update(t.Context(), storetest.Put("k", "old", "meta/format", "2")) })
		return db, at
	}

	for name, interrupt := range map[string]func(){
		"the wait is cancelled":     func() { primary.Exec(`SELECT pg_cancel_backend(pid) ` + waitsForStandby) },
		"the backend is terminated": func() { primary.Exec(`SELECT pg_terminate_backend(pid) ` + waitsForStandby) },
		"the primary crashes":       primary.Restart,
	} {
		t.Run(name, func(t *testing.T) {
			db, at := start(t)
			standby.Freeze()
			defer standby.Thaw()
			result := make(chan error)
			go func() { result <- db.Update(t.Context(), storetest.Put("k", "new")) }()
			primary.Await(`EXISTS (SELECT ` + waitsForStandby + `)`)
			// The commit has been flushed, so even a crash leaves it visible.
			interrupt()
			require.Equal(t, errkind.Unavailable, errkind.Of(<-result))

			// This one stands for another authority, and for the same one after a restart.
			other := openWith(t, at, hasty)
			for read, err := range eachRead(t.Context(), other) {
				require.ErrorContains(t, err, "synchronous standby", read)
				assert.Equal(t, errkind.Unavailable, errkind.Of(err), read)
			}
			standby.Thaw()
			eventually(t, func() error { return eachRead(t.Context(), other)["view"] })
			assert.Equal(t, "new", storetest.Contents(t, other, "")["k"])
		})
	}

	t.Run("a standby that stalls stops writes only", func(t *testing.T) {
		db, at := start(t)
		impatient := openWith(t, at, hasty)
		standby.Freeze()
		defer standby.Thaw()
		for _, value := range []string{"late", "refused"} {
			require.ErrorIs(t, impatient.Update(t.Context(), storetest.Put("k", value)), errStandbyStalls)
		}
		require.NoError(t, impatient.PostNote(t.Context(), []byte("alive")))
		require.Eventually(t, func() bool { return impatient.Fault() != nil }, time.Minute, 20*time.Millisecond)
		require.NoError(t, impatient.Close())
		restarted, err := store.Open(t.Context(), openWith(t, at, hasty), nil)
		require.NoError(t, err)
		defer restarted.Close()
		assert.Equal(t, "old", storetest.Contents(t, restarted, "")["k"])
		standby.Thaw()
		primary.Await(`NOT EXISTS (SELECT ` + waitsForStandby + `)`)
		eventually(t, func() error { return db.Update(t.Context(), func(store.Writer) error { return nil }) })
		assert.Equal(t, "late", storetest.Contents(t, db, "")["k"])
	})

	t.Run("nothing is stored while the standby is away", func(t *testing.T) {
		db, at := start(t)
		standby.Stop()
		primary.Await(`NOT EXISTS (SELECT FROM pg_stat_replication)`)
		require.ErrorIs(t, db.Update(t.Context(), storetest.Put("k", "refused")), errStandbyAway)
		restarted := openWith(t, at, hasty)
		assert.Equal(t, "old", storetest.Contents(t, restarted, "")["k"])
		require.Eventually(t, func() bool { return restarted.Fault() != nil }, time.Minute, 20*time.Millisecond)

		primary.Set("synchronous_standby_names", "")
		eventually(t, func() error { return db.Update(t.Context(), storetest.Put("k", "alone")) })
		eventually(t, restarted.Fault)
	})
}

func TestReadersAndTheWriterFollowThePrimary(t *testing.T) {
	t.Parallel()
	primary, standby := pgtest.StartPair(t)
	at := ordinary(t, primary, primary.NewDatabase(standby)) + "&connect_timeout=600"

	var searching sync.WaitGroup
	defer searching.Wait()
	freeze := func(old *pgtest.Server, db *DB) {
		old.Freeze()
		// This write gives up on the silent server, and looks for another before there is one.
		searching.Go(func() { _ = db.Update(t.Context(), func(store.Writer) error { return nil }) })
		require.Eventually(t, func() bool {
			idle := db.searching.TryAcquire(1)
			if idle {
				db.searching.Release(1)
			}
			return !idle
		}, time.Minute, 20*time.Millisecond)
	}

	// Each kind of failover has a DB that can notice it in one way only.
	const never = time.Hour
	for _, tt := range []struct {
		name   string
		pace   func(*pace)
		before func(old *pgtest.Server, db *DB)
	}{
		{name: "fenced", before: func(old *pgtest.Server, _ *DB) { old.Fence() }, pace: func(p *pace) { p.heartbeat, p.survey = never, never }},
		{name: "silent", before: freeze, pace: func(p *pace) { p.heartbeat, p.silence, p.survey = 50*time.Millisecond, 2*time.Second, never }},
		{name: "still running", before: func(*pgtest.Server, *DB) {}, pace: func(p *pace) { p.heartbeat, p.survey = never, 200*time.Millisecond }},
	} {
		db := openWith(t, at, tt.pace)
		eventually(t, func() error { return db.Update(t.Context(), storetest.Put("k", "before")) })
		require.Equal(t, "before", storetest.Contents(t, db, "")["k"])
		tt.before(primary, db)
		standby.Promote()
		standby.Set("synchronous_standby_names", "")
		// A new start finds the promoted server, wherever the URL lists it.
		eventually(t, func() error {
			started, err := Open(t.Context(), parse(t, at))
			if err != nil {
				return err
			}
			defer started.Close()
			return started.Update(t.Context(), storetest.Put("k", tt.name))
		})
		require.EventuallyWithT(t, func(c *assert.CollectT) {
			value, err := db.Get(t.Context(), "k")
			assert.NoError(c, err)
			assert.Equal(c, tt.name, string(value))
		}, time.Minute, 20*time.Millisecond, tt.name)
		eventually(t, func() error { return db.Update(t.Context(), storetest.Put("k", "after")) })

		primary, standby = standby, primary
		if tt.name == "still running" {
			primary.Stop()
			_, err := db.Get(t.Context(), "k")
			require.ErrorIs(t, err, errSuperseded, "there is no way back to the old primary")
			break
		}
		require.NoError(t, db.Close())
		primary.Set("synchronous_standby_names", "*")
		standby.Follow(primary)
	}
}

func testFence(t *testing.T, server *pgtest.Server) {
	at := ordinary(t, server, server.NewDatabase())
	db := openWith(t, at, func(p *pace) { p.survey = 100 * time.Millisecond })
	require.NoError(t, db.Update(t.Context(), storetest.Put("k", "1")))
	server.Fence()
	require.ErrorIs(t, db.Update(t.Context(), storetest.Put("k", "2")), errFenced)
	for read, err := range eachRead(t.Context(), db) {
		require.ErrorIs(t, err, errFenced, read)
	}
	server.Unfence()
	assert.Equal(t, "1", storetest.Contents(t, db, "")["k"])

	// This fence shows only on new connections.
	server.Exec("ALTER ROLE " + db.hosts[0].ConnConfig.User + " SET default_transaction_read_only = on")
	require.EventuallyWithT(t, func(c *assert.CollectT) {
		assert.ErrorIs(c, eachRead(t.Context(), db)["get"], errFenced)
	}, time.Minute, 20*time.Millisecond)
}
