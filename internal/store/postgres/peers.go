package postgres

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/fleetpki/fleetpki/internal/store"
)

const (
	commitChannel = "fleetpki_commit"
	noteChannel   = "fleetpki_note"
	relistenDelay = 500 * time.Millisecond
)

// Committed implements store.Shared.
func (db *DB) Committed() <-chan struct{} { return db.committed.Next() }

// Noted implements store.Shared.
func (db *DB) Noted() <-chan struct{} { return db.noted.Next() }

func (db *DB) listen(ctx context.Context) {
	for ctx.Err() == nil {
		if conn, err := pgx.ConnectConfig(ctx, db.readers.Config().ConnConfig); err == nil {
			db.relay(ctx, conn)
			_ = conn.Close(ctx)
			// Those who wake find out whether the database is gone.
			db.committed.Broadcast()
		}
		select {
		case <-time.After(relistenDelay):
		case <-ctx.Done():
		}
	}
}

// relay passes notifications on until the connection fails. After a silence it
// subscribes again, which shows whether the server is still there.
func (db *DB) relay(ctx context.Context, conn *pgx.Conn) {
	for {
		round, cancel := context.WithTimeout(ctx, readTimeout)
		_, err := conn.Exec(round, `LISTEN `+commitChannel+`; LISTEN `+noteChannel)
		if err == nil {
			db.committed.Broadcast()
			db.noted.Broadcast()
			err = db.relayRound(round, conn)
		}
		cancel()
		if err != nil {
			return
		}
	}
}

func (db *DB) relayRound(round context.Context, conn *pgx.Conn) error {
	for {
		switch heard, err := conn.WaitForNotification(round); {
		case errors.Is(round.Err(), context.DeadlineExceeded):
			return nil
		case err != nil:
			return err
		case heard.Payload == db.author:
		case heard.Channel == commitChannel:
			db.committed.Broadcast()
		default:
			db.noted.Broadcast()
		}
	}
}

// ask runs statements that need no transaction and may be repeated.
func (db *DB) ask(ctx context.Context, fn func(context.Context, *pgxpool.Conn) error) error {
	conn, err := acquire(ctx, db.readers, readTimeout, fn)
	if err == nil {
		conn.Release()
	}
	return err
}

// Versions implements store.Shared.
func (db *DB) Versions(ctx context.Context, prefixes ...string) ([]int64, error) {
	versions := make([]int64, len(prefixes))
	err := db.ask(ctx, func(ctx context.Context, conn *pgxpool.Conn) error {
		batch := &pgx.Batch{}
		for i, prefix := range prefixes {
			batch.Queue(`SELECT coalesce(max(version), 0) FROM fleetpki_data WHERE key >= $1 AND key < $2`, []byte(prefix), beyond(prefix)).
				QueryRow(func(row pgx.Row) error { return row.Scan(&versions[i]) })
		}
		return conn.SendBatch(ctx, batch).Close()
	})
	return versions, err
}

// PostNote implements store.Shared. The table is unlogged, so this costs no sync.
func (db *DB) PostNote(ctx context.Context, text []byte) error {
	return db.ask(ctx, func(ctx context.Context, conn *pgxpool.Conn) error {
		batch := &pgx.Batch{}
		batch.Queue(`INSERT INTO fleetpki_notes VALUES ($1, $2, now()) ON CONFLICT (author) DO UPDATE SET note = excluded.note, posted = now()`, db.author, text)
		batch.Queue(`DELETE FROM fleetpki_notes WHERE posted < now() - interval '1 day'`)
		batch.Queue(`SELECT pg_notify($1, $2)`, noteChannel, db.author)
		return conn.SendBatch(ctx, batch).Close()
	})
}

// Notes implements store.Shared.
func (db *DB) Notes(ctx context.Context) (notes []store.Note, err error) {
	err = db.ask(ctx, func(ctx context.Context, conn *pgxpool.Conn) (err error) {
		rows, _ := conn.Query(ctx, `SELECT note, extract(epoch FROM now() - posted)::float8 FROM fleetpki_notes WHERE author <> $1`, db.author)
		notes, err = pgx.CollectRows(rows, pgx.RowToStructByPos[store.Note])
		return err
	})
	return notes, err
}
