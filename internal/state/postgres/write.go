package postgres

import (
	"cmp"
	"context"
	"iter"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

const (
	batchBytes       = 1 << 20
	lockNotAvailable = "55P03"
	// A writer waits for the lock in up to lockRounds rounds, and after each looks at why it is held.
	lockRounds, roundsPerPatience = 20, 5
)

const limitWaits = `SELECT set_config('idle_in_transaction_session_timeout', $1, true), set_config('lock_timeout', $2, true)`

// The server's own timeout misses a writer that hangs in the middle of a message.
const endHungWriter = `SELECT pg_terminate_backend(pid) FROM pg_stat_activity
WHERE backend_xid = (SELECT xmax FROM fleetpki_head) AND wait_event_type = 'Client' AND state_change < now() - $1::interval`

const putPairs = `INSERT INTO fleetpki_data (key, value, version)
SELECT key, value, (SELECT commits + 1 FROM fleetpki_head) FROM unnest($1::bytea[], $2::bytea[]) AS written (key, value)
ON CONFLICT (key) DO UPDATE SET value = excluded.value, version = excluded.version`

// write runs fn as the only writer. Whether fn commits, refuses or finds nothing to do,
// its result rests on what it read, and so counts only once the standby has that.
func (db *DB) write(ctx context.Context, fn func(*transaction) error) error {
	t := &transaction{ctx: ctx, cache: map[string][]byte{}}
	if t.session, t.conn, t.err = db.acquire(ctx, forWriting, writeTimeout, t.lockHead); t.err != nil {
		return t.err
	}
	defer t.end()
	err := fn(t)
	t.end()
	if t.err == nil {
		t.fail(t.session.awaitConfirmed(ctx, t.commits))
	}
	return cmp.Or(t.err, err)
}

// lockHead begins the transaction. Under READ COMMITTED each statement after the lock sees the last writer's commit.
func (t *transaction) lockHead(ctx context.Context, s *session, conn *pgxpool.Conn) error {
	milliseconds := func(d time.Duration) string { return strconv.FormatInt(d.Milliseconds(), 10) }
	for round := 1; ; round++ {
		batch := &pgx.Batch{}
		batch.Queue(beginWriting)
		batch.Queue(commitSynchronously)
		batch.Queue(limitWaits, milliseconds(s.pace.patience), milliseconds(s.pace.patience/roundsPerPatience))
		s.queueStandby(batch, &t.standby)
		batch.Queue(`SELECT FROM fleetpki_head FOR UPDATE`)
		s.queueHead(batch, &t.commits)
		err := conn.SendBatch(ctx, batch).Close()
		if sqlState(err) != lockNotAvailable || round == lockRounds {
			return err
		}
		if _, err := conn.Exec(ctx, `ROLLBACK`); err != nil {
			return err
		}
		if err := t.standby.err(); err != nil {
			return err
		}
		if s.primary.seesStandbys {
			if _, err := conn.Exec(ctx, endHungWriter, s.pace.patience); err != nil {
				return err
			}
		}
	}
}

// writes are the next batch of a transaction.
type writes struct {
	keys, values, deleted [][]byte
	size                  int
}

func (w *writes) add(key string, value []byte) {
	if w.size += len(key) + len(value); value == nil {
		w.deleted = append(w.deleted, []byte(key))
	} else {
		w.keys, w.values = append(w.keys, []byte(key)), append(w.values, value)
	}
}

func (w *writes) batch() *pgx.Batch {
	batch := &pgx.Batch{}
	if len(w.keys) > 0 {
		batch.Queue(putPairs, w.keys, w.values)
	}
	if len(w.deleted) > 0 {
		batch.Queue(`DELETE FROM fleetpki_data WHERE key = ANY($1)`, w.deleted)
	}
	return batch
}

// commit sends all but the largest transactions in one round trip, and an empty one not at all.
// It stores nothing if the standby is known to be unable to confirm it.
func (t *transaction) commit(pairs iter.Seq2[string, []byte], standbyLimit time.Duration) {
	var next writes
	for key, value := range pairs {
		if next.size >= batchBytes {
			t.send(next.batch(), writeTimeout)
			next = writes{}
		}
		if t.fail(t.standby.err()); t.err != nil {
			return
		}
		next.add(key, value)
	}
	if next.size > 0 {
		last := next.batch()
		last.Queue(`UPDATE fleetpki_head SET commits = commits + 1`)
		t.fail(t.finish(last, t.commits+1, standbyLimit))
	}
}
