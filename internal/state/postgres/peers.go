package postgres

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/fleetpki/fleetpki/internal/state/store"
)

const (
	commitChannel = "fleetpki_commit"
	noteChannel   = "fleetpki_note"
	queryCanceled = "57014"
	relistenDelay = 500 * time.Millisecond
)

// Committed implements store.Shared.
func (db *DB) Committed() <-chan struct{} { return db.committed.Next() }

// Noted implements store.Shared.
func (db *DB) Noted() <-chan struct{} { return db.noted.Next() }

// listen passes notifications on, and watches the primary, until the session ends.
func (db *DB) listen(s *session) {
	conn := s.primary.conn
	err := db.heartbeat(s, `LISTEN `+commitChannel, `LISTEN `+noteChannel)
	// What happened before this session was not heard.
	db.committed.Broadcast()
	db.noted.Broadcast()
	for err == nil {
		if err = db.relay(s.ctx, conn); err == nil {
			err = db.heartbeat(s)
		}
	}
	s.end(err)
	parting, cancel := context.WithTimeout(context.Background(), farewell)
	defer cancel()
	_ = conn.Close(parting)
	// Those who wake look for the next primary, or find out that there is none.
	time.AfterFunc(relistenDelay, db.committed.Broadcast)
}

// heartbeat fails if the server is silent or no longer the primary, and notes how its standby is.
func (db *DB) heartbeat(s *session, first ...string) error {
	ctx, cancel := context.WithTimeout(s.ctx, db.pace.silence)
	defer cancel()
	var said role
	var found standby
	batch := batchOf(first...)
	batch.Queue(`SELECT ` + roleColumns).QueryRow(func(row pgx.Row) error { return row.Scan(said.targets()...) })
	s.queueStandby(batch, &found)
	switch err := s.primary.conn.SendBatch(ctx, batch).Close(); {
	case err == nil:
		s.standby.Store(&found)
		return s.check(said)
	case ctx.Err() != nil:
		return errSilent
	case sqlState(err) == queryCanceled && len(first) == 0:
		return nil // The server that cancelled the query is there.
	default:
		return err
	}
}

// relay passes notifications on until the next heartbeat is due.
func (db *DB) relay(ctx context.Context, conn *pgx.Conn) error {
	round, cancel := context.WithTimeout(ctx, db.pace.heartbeat)
	defer cancel()
	for {
		switch heard, err := conn.WaitForNotification(round); {
		case err != nil && errors.Is(round.Err(), context.DeadlineExceeded):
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

// Versions implements store.Shared.
func (db *DB) Versions(ctx context.Context, prefixes ...string) ([]int64, error) {
	versions := make([]int64, len(prefixes))
	err := db.read(ctx, func(batch *pgx.Batch) {
		for i, prefix := range prefixes {
			batch.Queue(`SELECT coalesce(max(commit_no), 0) FROM fleetpki_data WHERE key >= $1 AND key < $2`, []byte(prefix), beyond(prefix)).
				QueryRow(func(row pgx.Row) error { return row.Scan(&versions[i]) })
		}
	})
	return versions, err
}

// PostNote implements store.Shared. The table is unlogged, so this costs no sync.
func (db *DB) PostNote(ctx context.Context, text []byte) error {
	return db.ask(ctx, func(ctx context.Context, _ *session, conn *pgxpool.Conn) error {
		batch := batchOf(commitLazily)
		batch.Queue(`INSERT INTO fleetpki_notes VALUES ($1, $2, now()) ON CONFLICT (author) DO UPDATE SET note = excluded.note, posted = now()`, db.author, text)
		batch.Queue(`DELETE FROM fleetpki_notes WHERE posted < now() - interval '1 day'`)
		batch.Queue(`SELECT pg_notify($1, $2)`, noteChannel, db.author)
		return conn.SendBatch(ctx, batch).Close()
	})
}

// Notes implements store.Shared.
func (db *DB) Notes(ctx context.Context) (notes []store.Note, err error) {
	err = db.ask(ctx, func(ctx context.Context, _ *session, conn *pgxpool.Conn) (err error) {
		rows, _ := conn.Query(ctx, `SELECT note, extract(epoch FROM now() - posted)::float8 FROM fleetpki_notes WHERE author <> $1`, db.author)
		notes, err = pgx.CollectRows(rows, pgx.RowToStructByPos[store.Note])
		return err
	})
	return notes, err
}
