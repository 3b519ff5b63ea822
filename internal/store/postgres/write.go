package postgres

import (
	"context"
	"errors"
	"fmt"
	"iter"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

const (
	batchBytes       = 1 << 20
	lockNotAvailable = "55P03"
)

// Under READ COMMITTED each statement after the lock sees the last writer's commit.
const lockHeadRow = `BEGIN ISOLATION LEVEL READ COMMITTED READ WRITE;
SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') <> 'remote_apply';
SET LOCAL idle_in_transaction_session_timeout = %d;
SET LOCAL lock_timeout = %d;
SELECT FROM fleetpki_head FOR UPDATE`

// The server's own timeout misses a writer that hangs in the middle of a message.
const endHungWriter = `SELECT pg_terminate_backend(pid) FROM pg_stat_activity
WHERE backend_xid = (SELECT xmax FROM fleetpki_head) AND wait_event_type = 'Client' AND state_change < now() - $1::interval`

const putPairs = `INSERT INTO fleetpki_data (key, value, version)
SELECT key, value, (SELECT commits + 1 FROM fleetpki_head) FROM unnest($1::bytea[], $2::bytea[]) AS written (key, value)
ON CONFLICT (key) DO UPDATE SET value = excluded.value, version = excluded.version`

var errNoHead = errors.New("the row of fleetpki_head was deleted; put it back with INSERT INTO fleetpki_head (commits) SELECT max(version) FROM fleetpki_data")

// lockHead begins a transaction as the only writer.
func (db *DB) lockHead(ctx context.Context, conn *pgxpool.Conn) error {
	lock := fmt.Sprintf(lockHeadRow, db.patience.Milliseconds(), 2*db.patience.Milliseconds())
	locked, err := conn.Exec(ctx, lock)
	if sqlState(err) == lockNotAvailable {
		if _, err := conn.Exec(ctx, `ROLLBACK`); err != nil {
			return err
		}
		if _, err := conn.Exec(ctx, endHungWriter, db.patience); err != nil {
			return err
		}
		locked, err = conn.Exec(ctx, lock)
	}
	if err == nil && locked.RowsAffected() != 1 {
		return errNoHead
	}
	return err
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
func (t *transaction) commit(author string, pairs iter.Seq2[string, []byte]) error {
	var next writes
	for key, value := range pairs {
		if next.size >= batchBytes {
			if err := t.send(next.batch()); err != nil {
				return err
			}
			next = writes{}
		}
		next.add(key, value)
	}
	if next.size == 0 {
		return nil
	}
	last := next.batch()
	last.Queue(`UPDATE fleetpki_head SET commits = commits + 1 RETURNING pg_notify($1, $2)`, commitChannel, author)
	last.Queue(`COMMIT`)
	return t.send(last)
}

func (t *transaction) send(batch *pgx.Batch) error {
	ctx, cancel := context.WithTimeout(t.ctx, writeTimeout)
	defer cancel()
	return unavailable(t.ctx, t.conn.SendBatch(ctx, batch).Close())
}
