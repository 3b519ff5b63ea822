package postgres

import (
	"context"
	"iter"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/fleetpki/fleetpki/internal/store"
)

const (
	// Most scans end early, so the first page is small.
	firstPage, largestPage = 16, 2048
	pageBytes              = 1 << 20
	cacheBytes             = 8 << 20
	// cacheOverhead is roughly what a map spends on an entry.
	cacheOverhead = 64
)

// transaction is a store.Reader. After its first failure it reads nothing.
type transaction struct {
	ctx    context.Context
	conn   *pgxpool.Conn
	cache  map[string][]byte
	cached int
	err    error
}

// acquire returns a connection on which first has succeeded. It tries twice,
// since a pool learns that its server has restarted only by failing.
func acquire(ctx context.Context, pool *pgxpool.Pool, limit time.Duration, first func(context.Context, *pgxpool.Conn) error) (*pgxpool.Conn, error) {
	limited, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	for again := true; ; again = false {
		conn, err := pool.Acquire(limited)
		if err != nil {
			return nil, unavailable(ctx, err)
		}
		if err = first(limited, conn); err == nil {
			return conn, nil
		}
		lost := conn.Conn().IsClosed() && limited.Err() == nil
		conn.Release()
		if !lost || !again {
			return nil, unavailable(ctx, err)
		}
		pool.Reset()
	}
}

func begin(ctx context.Context, pool *pgxpool.Pool, limit time.Duration, start func(context.Context, *pgxpool.Conn) error) (*transaction, error) {
	conn, err := acquire(ctx, pool, limit, start)
	if err != nil {
		return nil, err
	}
	return &transaction{ctx: ctx, conn: conn, cache: map[string][]byte{}}, nil
}

// end rolls back what was not committed.
func (t *transaction) end() {
	defer t.conn.Release()
	if t.conn.Conn().PgConn().TxStatus() != 'I' {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(t.ctx), readTimeout)
		defer cancel()
		// If this fails the pool closes the connection, to the same effect.
		_, _ = t.conn.Exec(ctx, `ROLLBACK`)
	}
}

type pair struct{ Key, Value []byte }

// read runs a query for pairs, and caches them.
func (t *transaction) read(sql string, args ...any) (pairs []pair, size int) {
	if t.err != nil {
		return nil, 0
	}
	ctx, cancel := context.WithTimeout(t.ctx, readTimeout)
	defer cancel()
	rows, _ := t.conn.Query(ctx, sql, args...) // CollectRows returns its error.
	pairs, err := pgx.CollectRows(rows, pgx.RowToStructByPos[pair])
	if t.err = unavailable(t.ctx, err); t.err != nil {
		return nil, 0
	}
	for _, p := range pairs {
		t.remember(string(p.Key), p.Value)
		size += len(p.Value)
	}
	return pairs, size
}

func (t *transaction) remember(key string, value []byte) {
	if t.cached > cacheBytes {
		clear(t.cache)
		t.cached = 0
	}
	t.cache[key] = value
	t.cached += len(key) + len(value) + cacheOverhead
}

func (t *transaction) Get(key string) []byte {
	if value, known := t.cache[key]; known {
		return value
	}
	if found, _ := t.read(`SELECT key, value FROM fleetpki_data WHERE key = $1`, []byte(key)); len(found) > 0 {
		return found[0].Value
	}
	t.remember(key, nil)
	return nil
}

func (t *transaction) Scan(prefix, after string) iter.Seq2[string, []byte] {
	return func(yield func(string, []byte) bool) {
		from, end := max(prefix, after+"\x00"), beyond(prefix)
		for limit := firstPage; ; {
			page, size := t.read(`SELECT key, value FROM fleetpki_data WHERE key >= $1 AND key < $2 ORDER BY key LIMIT $3`, []byte(from), end, limit)
			for _, p := range page {
				if !yield(string(p.Key), p.Value) {
					return
				}
			}
			if len(page) < limit {
				return
			}
			from = string(page[limit-1].Key) + "\x00"
			limit = min(8*limit, largestPage, 1+limit*pageBytes/(size+1))
		}
	}
}

// beyond returns a bound above the keys that have a prefix, and above no later key.
func beyond(prefix string) []byte {
	bound := []byte(prefix)
	for i := len(bound) - 1; i >= 0; i-- {
		if bound[i] < 0xff {
			bound[i]++
			return bound[:i+1]
		}
	}
	for len(bound) <= store.MaxKeySize {
		bound = append(bound, 0xff)
	}
	return bound
}
