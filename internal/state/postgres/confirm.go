package postgres

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
)

// A commit can be visible on the primary although the synchronous standby lacks it: its wait
// was cancelled, its backend was terminated, or the server restarted. The only proof that a user
// without privileges can get is a COMMIT that returns without a warning, and that vouches for
// every commit before it too. Whoever has such proof records it in fleetpki_confirmed. Whoever
// has read beyond that record commits an empty transaction before using what was read.

// recordWait is how long a reader waits for the author of a commit to record its confirmation.
const recordWait = 25 * time.Millisecond

const (
	// These override what the server, the database, the user or the URL has set.
	commitSynchronously = `SELECT set_config('client_min_messages', 'warning', true),
set_config('synchronous_commit', CASE current_setting('synchronous_commit') WHEN 'remote_apply' THEN 'remote_apply' ELSE 'on' END, true)`
	commitLazily = `SELECT set_config('synchronous_commit', 'off', true)`
	beginWriting = `BEGIN ISOLATION LEVEL READ COMMITTED READ WRITE`

	hasStandby = `current_setting('synchronous_standby_names') <> ''`
	selectHead = `SELECT ` + roleColumns + `, head.commits, CASE WHEN ` + hasStandby + `
THEN coalesce((SELECT commits FROM fleetpki_confirmed WHERE commits <= head.commits), 0) ELSE head.commits END FROM fleetpki_head AS head`

	// A user without pg_monitor sees that standbys are connected, but not their priority.
	selectStandby = `SELECT ` + hasStandby + `,
` + hasStandby + ` AND NOT EXISTS (SELECT FROM pg_stat_replication WHERE sync_priority IS DISTINCT FROM 0),
` + hasStandby + ` AND EXISTS (SELECT FROM pg_stat_activity
WHERE wait_event = 'SyncRep' AND datname = current_database() AND usename = session_user AND query_start < now() - $1::interval)`

	warnedKey = "warned"
)

// standby is what the primary shows of its synchronous standbys.
type standby struct{ configured, away, stalls bool }

func (st *standby) err() error {
	switch {
	case st == nil:
		return nil
	case st.away:
		return errStandbyAway
	case st.stalls:
		return errStandbyStalls
	default:
		return nil
	}
}

func (s *session) queueStandby(batch *pgx.Batch, st *standby) {
	sql, args := selectStandby, []any{s.pace.standby / 2}
	if !s.primary.seesStandbys {
		sql, args = `SELECT `+hasStandby+`, false, false`, nil
	}
	batch.Queue(sql, args...).QueryRow(func(row pgx.Row) error { return row.Scan(&st.configured, &st.away, &st.stalls) })
}

// queueHead asks for the last commit that the statements before it can have seen.
func (s *session) queueHead(batch *pgx.Batch, commits *int64) {
	batch.Queue(selectHead).QueryRow(func(row pgx.Row) error {
		var said role
		var confirmed int64
		err := row.Scan(said.targets(commits, &confirmed)...)
		if errors.Is(err, pgx.ErrNoRows) {
			return errNoHead
		}
		if err == nil {
			err = s.check(said)
		}
		if err == nil {
			s.advance(confirmed)
		}
		return err
	})
}

func (s *session) advance(commits int64) {
	s.confirmedMu.Lock()
	defer s.confirmedMu.Unlock()
	if commits > s.confirmed {
		s.confirmed = commits
		s.advanced.Broadcast()
	}
}

func (s *session) isConfirmed(commits int64) bool {
	s.confirmedMu.Lock()
	defer s.confirmedMu.Unlock()
	return commits <= s.confirmed
}

// read sends a batch of queries, and returns once the standby has all that they saw.
func (s *session) read(ctx context.Context, conn *pgxpool.Conn, batch *pgx.Batch) error {
	var commits int64
	s.queueHead(batch, &commits)
	if err := conn.SendBatch(ctx, batch).Close(); err != nil {
		return err
	}
	return s.awaitConfirmed(ctx, commits)
}

func (s *session) awaitConfirmed(ctx context.Context, commits int64) error {
	if s.isConfirmed(commits) {
		return nil
	}
	overdue := time.After(recordWait)
	for advanced := s.advanced.Next(); !s.isConfirmed(commits); advanced = s.advanced.Next() {
		select {
		case <-advanced:
		case <-overdue:
			_, err := s.confirming.Do(ctx, commits)
			if errors.Is(err, context.DeadlineExceeded) {
				return errStandbyStalls
			}
			return err
		}
	}
	return nil
}

// confirm commits a transaction that changes nothing, unless the wanted commits are confirmed by then.
func (s *session) confirm(wanted []int64) error {
	ctx, cancel := context.WithTimeout(s.ctx, readTimeout)
	defer cancel()
	conn, err := s.confirmer.Acquire(ctx)
	if err != nil {
		return err
	}
	t := &transaction{ctx: ctx, session: s, conn: conn}
	defer t.end()
	batch := batchOf(beginWriting, commitSynchronously)
	s.queueStandby(batch, &t.standby)
	s.queueHead(batch, &t.commits)
	if err := conn.SendBatch(ctx, batch).Close(); err != nil || s.isConfirmed(slices.Max(wanted)) {
		return err
	}
	if err := t.standby.err(); err != nil {
		return err
	}
	// Only a transaction that wrote to PostgreSQL's log waits for the standby. This lock is logged, and keeps nobody waiting.
	batch = batchOf(`INSERT INTO fleetpki_confirmed (commits) VALUES (0) ON CONFLICT DO NOTHING`, `SELECT FROM fleetpki_confirmed FOR KEY SHARE`)
	return t.finish(batch, t.commits, s.pace.standby)
}

// finish commits after the last batch, and waits up to limit for the standby. A commit that takes
// longer is left waiting: that keeps it invisible, so readers go on with what was confirmed before.
func (t *transaction) finish(last *pgx.Batch, commits int64, limit time.Duration) error {
	late := errStandbyStalls
	if !t.standby.configured {
		late, limit = errSlowCommit, writeTimeout
	}
	s, conn, done := t.session, t.conn.Conn(), make(chan error, 1)
	go func() { done <- s.commit(conn, last, commits, t.standby.configured) }()
	select {
	case err := <-done:
		return err
	case <-time.After(limit):
	case <-t.ctx.Done():
	}
	t.conn.Hijack()
	t.conn = nil
	go func() {
		<-done
		_ = conn.Close(s.ctx)
	}()
	return cmp.Or(t.ctx.Err(), late)
}

// commit has no deadline, since pgx would cancel the wait for the standby. The session's end breaks it off.
func (s *session) commit(conn *pgx.Conn, last *pgx.Batch, commits int64, waits bool) error {
	ctx := context.WithoutCancel(s.ctx)
	delete(conn.PgConn().CustomData(), warnedKey)
	if !waits {
		s.queueRecord(last, commits)
	}
	last.Queue(`COMMIT`)
	err := conn.SendBatch(ctx, last).Close()
	// The warning has no code of its own, and its text depends on the server's language.
	if warning, warned := conn.PgConn().CustomData()[warnedKey].(error); warned && sqlState(err) == "" {
		return errors.Join(errWaitCancelled, warning)
	}
	if err != nil {
		return err
	}
	if s.advance(commits); !waits {
		return nil
	}
	// A NOTIFY in the commit itself would hold up every other NOTIFY for as long as the standby takes.
	record := batchOf(beginWriting, commitLazily)
	s.queueRecord(record, commits)
	record.Queue(`COMMIT`)
	ctx, cancel := context.WithTimeout(ctx, s.pace.patience/2)
	defer cancel()
	// Without the record, the others confirm the commit for themselves.
	_ = conn.SendBatch(ctx, record).Close()
	return nil
}

// queueRecord tells the others of a commit that is confirmed, or that has no standby to wait for.
func (s *session) queueRecord(batch *pgx.Batch, commits int64) {
	batch.Queue(`INSERT INTO fleetpki_confirmed (commits) VALUES ($1) ON CONFLICT (single) DO UPDATE SET commits = excluded.commits`, commits)
	batch.Queue(`SELECT pg_notify($1, $2)`, commitChannel, s.author)
}

func noteWarning(conn *pgconn.PgConn, notice *pgconn.Notice) {
	if notice.SeverityUnlocalized == "WARNING" {
		conn.CustomData()[warnedKey] = (*pgconn.PgError)(notice)
	}
}

// Fault implements store.Shared.
func (db *DB) Fault() error {
	if s := db.current.Load(); s.lasts() {
		return s.standby.Load().err()
	}
	return nil
}
