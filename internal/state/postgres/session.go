package postgres

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/state/store"
)

const (
	// acquireAttempts allows for a broken connection, and then for a session that ends.
	acquireAttempts = 3
	// farewell is how long Close waits for connections to end in good order.
	farewell = time.Second
)

// session is all connections to one primary. They end together, so that nothing
// is read from one server and written to another.
type session struct {
	primary *candidate
	ctx     context.Context
	// end closes every socket, which also fails the calls that wait on a silent server.
	end context.CancelCauseFunc
	// The writer has a connection of its own, so that no flood of reads keeps it waiting.
	// So has the confirmer, for which readers wait while they hold theirs.
	readers, writer, confirmer *pgxpool.Pool

	author string
	pace   pace
	habits habits

	// confirmed is the last commit that the standby is known to have.
	confirmedMu sync.Mutex
	confirmed   int64
	advanced    flow.Signal
	confirming  *flow.Batcher[int64, struct{}]
	standby     atomic.Pointer[standby]
}

func (db *DB) beginSession(primary *candidate) (*session, error) {
	s := &session{primary: primary, author: db.author, pace: db.pace}
	s.ctx, s.end = context.WithCancelCause(context.Background())
	s.confirming = flow.NewBatcher(func(wanted []int64) (struct{}, error) { return struct{}{}, s.confirm(wanted) })
	many := primary.host.Copy()
	many.ConnConfig.OnNotice = noteWarning
	many.ConnConfig.DialFunc = s.tie(many.ConnConfig.DialFunc)
	// The host's name may have other addresses too.
	address := primary.conn.PgConn().Conn().RemoteAddr()
	many.ConnConfig.LookupFunc = func(context.Context, string) ([]string, error) { return []string{address.String()}, nil }
	single := many.Copy()
	single.MinConns, single.MinIdleConns, single.MaxConns = 0, 0, 1
	var errs [3]error
	s.readers, errs[0] = pgxpool.NewWithConfig(s.ctx, many)
	s.writer, errs[1] = pgxpool.NewWithConfig(s.ctx, single)
	s.confirmer, errs[2] = pgxpool.NewWithConfig(s.ctx, single.Copy())
	if err := errors.Join(errs[:]...); err != nil {
		s.end(err)
		return nil, errors.Join(err, primary.conn.Close(s.ctx))
	}
	db.current.Store(s)
	db.background.Go(func() {
		db.listen(s)
		s.closePools()
	})
	for _, host := range db.hosts {
		db.background.Go(func() { db.survey(s, host) })
	}
	return s, nil
}

func (s *session) lasts() bool { return s != nil && s.ctx.Err() == nil }

func (s *session) closePools() {
	s.readers.Close()
	s.writer.Close()
	s.confirmer.Close()
}

// tie makes connections end with the session. After that it dials nothing, which keeps
// pgx from cancelling a commit's wait for the standby when its connection breaks.
func (s *session) tie(dial pgconn.DialFunc) pgconn.DialFunc {
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		if !s.lasts() {
			return nil, context.Cause(s.ctx)
		}
		conn, err := dial(ctx, network, address)
		if err != nil {
			return nil, err
		}
		return tiedConn{conn, context.AfterFunc(s.ctx, func() { _ = conn.Close() })}, nil
	}
}

type tiedConn struct {
	net.Conn
	untie func() bool
}

func (c tiedConn) Close() error {
	c.untie()
	return c.Conn.Close()
}

// check ends the session unless its server is still the same, and still the primary.
func (s *session) check(said role) error {
	err := said.err()
	if err == nil && !said.started.Equal(s.primary.started) {
		err = errReplaced
	}
	if err != nil {
		s.end(err)
	}
	return err
}

// explain puts the reason for which the session ended in the place of an error that followed from it.
func (s *session) explain(err error) error {
	if err == nil {
		return nil
	}
	return cmp.Or(context.Cause(s.ctx), err)
}

func forReading(s *session) *pgxpool.Pool { return s.readers }
func forWriting(s *session) *pgxpool.Pool { return s.writer }

// firstStep is the first use of a connection. It must be safe to repeat.
type firstStep func(context.Context, *session, *pgxpool.Conn) error

// acquire returns a connection on which first has succeeded. It tries again on a new
// one, since a pool learns that its server has restarted or moved only by failing.
func (db *DB) acquire(ctx context.Context, pool func(*session) *pgxpool.Pool, limit time.Duration, first firstStep) (*session, *pgxpool.Conn, error) {
	limited, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	var failure error
	for attempt := 1; ; attempt++ {
		s, err := db.session(limited)
		if err != nil {
			if limited.Err() != nil {
				// Why the last server was left tells more than that the time is up.
				err = cmp.Or(failure, err)
			}
			return nil, nil, unavailable(ctx, err)
		}
		conn, err := pool(s).Acquire(limited)
		lost := false
		if err == nil {
			if err = first(limited, s, conn); err == nil {
				return s, conn, nil
			}
			lost = conn.Conn().IsClosed()
			conn.Release()
		} else if serverLeft(err) {
			s.end(err)
		}
		if failure = s.explain(err); attempt == acquireAttempts || limited.Err() != nil || !lost && s.lasts() {
			return nil, nil, unavailable(ctx, failure)
		}
		pool(s).Reset()
	}
}

// serverLeft reports a new connection that found no server, or one that is shutting down or starting.
func serverLeft(err error) bool {
	_, connecting := errors.AsType[*pgconn.ConnectError](err)
	return connecting && (sqlState(err) == "" || strings.HasPrefix(sqlState(err), "57"))
}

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
			for errors.Is(errs[i], errNotPrimary) && found[i] == nil && flow.Sleep(asking, rivalWait) {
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

// session returns the session in use, or begins one. Those who wait during one search share the next.
func (db *DB) session(ctx context.Context) (*session, error) {
	if s := db.current.Load(); s.lasts() {
		return s, nil
	}
	asked := time.Now()
	if err := db.searching.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer db.searching.Release(1)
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
	for flow.Sleep(s.ctx, db.pace.survey) {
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
