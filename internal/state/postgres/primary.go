package postgres

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/fleetpki/fleetpki/internal/state/store"
)

// rivalWait is how long the other hosts have to answer once one has said that it is the primary.
const rivalWait = time.Second

// role is what a server says of itself in roleColumns.
type role struct {
	// started tells servers apart, since one address may lead to another after a failover.
	started         time.Time
	standby, fenced bool
}

const roleColumns = `pg_postmaster_start_time(), pg_is_in_recovery(), current_setting('default_transaction_read_only')::boolean`

func (r *role) targets(more ...any) []any {
	return append([]any{&r.started, &r.standby, &r.fenced}, more...)
}

func (r *role) err() error {
	switch {
	case r.standby:
		return errNotPrimary
	case r.fenced:
		return errFenced
	default:
		return nil
	}
}

// candidate is a server that takes writes. Each promotion begins a higher timeline
// of its cluster, so of two such servers the one on the lower has been replaced.
type candidate struct {
	host    *pgxpool.Config
	conn    *pgx.Conn
	started time.Time
	// timeline has eight hex digits. Both are empty where the server does not tell.
	cluster, timeline string
	// seesStandbys is false where this user may not read the views that show them.
	seesStandbys bool
}

const (
	selectRole     = `SELECT ` + roleColumns + `, has_table_privilege('pg_stat_activity', 'SELECT') AND has_table_privilege('pg_stat_replication', 'SELECT')`
	selectTimeline = `SELECT system_identifier::text, left(pg_walfile_name(pg_current_wal_lsn()), 8) FROM pg_control_system()`
)

// probe connects to a host, and notes its timeline. It fails unless the host takes writes.
func (db *DB) probe(ctx context.Context, host *pgxpool.Config) (*candidate, error) {
	conn, err := pgx.ConnectConfig(ctx, host.ConnConfig)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, db.pace.silence)
	defer cancel()
	c := &candidate{host: host, conn: conn}
	var said role
	if err = conn.QueryRow(ctx, selectRole).Scan(said.targets(&c.seesStandbys)...); err == nil {
		c.started, err = said.started, said.err()
	}
	if err == nil {
		// Some hosted services refuse these functions, and fence an old primary themselves.
		if err = conn.QueryRow(ctx, selectTimeline).Scan(&c.cluster, &c.timeline); !conn.IsClosed() && sqlState(err) != "" {
			err = nil
		}
	}
	if err != nil {
		_ = conn.Close(ctx)
		return nil, fmt.Errorf("%s:%d: %w", host.ConnConfig.Host, host.ConnConfig.Port, err)
	}
	db.timelinesMu.Lock()
	defer db.timelinesMu.Unlock()
	db.timelines[c.cluster] = max(db.timelines[c.cluster], c.timeline)
	return c, nil
}

func (db *DB) superseded(c *candidate) bool {
	db.timelinesMu.Lock()
	defer db.timelinesMu.Unlock()
	return c.timeline < db.timelines[c.cluster]
}

// findPrimary asks all hosts at once, so that a silent one holds up no other.
func (db *DB) findPrimary(ctx context.Context) (primary *candidate, err error) {
	asking, cancel := context.WithCancel(ctx)
	defer cancel()
	found, errs := make([]*candidate, len(db.hosts)), make([]error, len(db.hosts))
	var firstAnswers, probes sync.WaitGroup
	firstAnswers.Add(len(db.hosts))
	for i, host := range db.hosts {
		probes.Go(func() {
			found[i], errs[i] = db.probe(asking, host)
			firstAnswers.Done()
			// A standby may be promoted while a long connect_timeout runs at another host.
			for errors.Is(errs[i], errNotPrimary) && found[i] == nil && pause(asking, rivalWait) {
				found[i], _ = db.probe(asking, host)
			}
			if found[i] != nil && !db.superseded(found[i]) {
				time.AfterFunc(rivalWait, cancel)
			}
		})
	}
	firstAnswers.Wait()
	cancel()
	probes.Wait()
	for i, c := range found {
		switch {
		case c == nil:
		case primary == nil && !db.superseded(c):
			primary = c
		default:
			errs[i] = errSuperseded
			_ = c.conn.Close(ctx)
		}
	}
	if primary == nil {
		return nil, errors.Join(errs...)
	}
	return primary, nil
}

// pause reports whether the time passed before ctx ended.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

// session returns the session in use, or begins one. Those who wait during one search share the next.
func (db *DB) session(ctx context.Context) (*session, error) {
	if s := db.current.Load(); s.lasts() {
		return s, nil
	}
	asked := time.Now()
	select {
	case db.searching <- struct{}{}:
		defer func() { <-db.searching }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	switch s := db.current.Load(); {
	case s.lasts():
		return s, nil
	case db.open.Err() != nil:
		return nil, store.ErrClosed
	case db.failedSearch.began.After(asked):
		return nil, db.failedSearch.err
	}
	search, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(db.open, cancel)()
	began := time.Now()
	primary, err := db.findPrimary(search)
	if err == nil {
		return db.beginSession(primary)
	}
	if ctx.Err() == nil {
		db.failedSearch.began, db.failedSearch.err = began, err
	}
	return nil, err
}

// survey ends a session if a new connection to host shows what its own cannot: that a standby
// was promoted while the primary still runs, or that the database or the user was fenced.
func (db *DB) survey(s *session, host *pgxpool.Config) {
	for pause(s.ctx, db.pace.survey) {
		switch c, err := db.probe(s.ctx, host); {
		case err == nil:
			_ = c.conn.Close(s.ctx)
			if db.superseded(s.primary) {
				s.end(errSuperseded)
			}
		case host == s.primary.host && errors.Is(err, errFenced):
			s.end(errFenced)
		}
	}
}
