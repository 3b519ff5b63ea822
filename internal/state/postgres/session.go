package postgres

import (
	"cmp"
	"context"
	"errors"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/fleetpki/fleetpki/internal/base/flow"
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
