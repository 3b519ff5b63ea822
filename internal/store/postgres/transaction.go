package postgres

import (
	"cmp"
	"context"
	"iter"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

const (
	// Most scans end early, so the first page is small.
	firstPage, largestPage = 16, 2048
	// A page aims at pageBytes by the sizes in the page before, and is cut if its values are far larger.
	pageBytes, maxPageBytes = 1 << 20, 4 << 20
	cacheBytes              = 8 << 20
	// maxCachedPairs keeps long scans, whose keys nobody asks for again, out of the cache.
	maxCachedPairs = 256
	// cacheOverhead is roughly what a map spends on an entry.
	cacheOverhead = 64
)

// transaction is a store.Reader. After its first failure it reads nothing.
type transaction struct {
	ctx context.Context
	// A view has no connection until its first read, which takes one from pool.
	pool   *pgxpool.Pool
	conn   *pgxpool.Conn
	cache  map[string][]byte
	cached int
	// expected is the size of the next scan's first page, if that is known.
	expected int
	err      error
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
	if t.conn == nil {
		return
	}
	defer t.conn.Release()
	if t.conn.Conn().PgConn().TxStatus() != 'I' {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(t.ctx), readTimeout)
		defer cancel()
		// If this fails the pool closes the connection, to the same effect.
		_, _ = t.conn.Exec(ctx, `ROLLBACK`)
	}
}

// read runs a query, and caches what it finds.
func (t *transaction) read(q query) (pairs []pair, size int) {
	switch {
	case t.err != nil:
	case t.conn == nil:
		t.conn, t.err = acquire(t.ctx, t.pool, readTimeout, func(ctx context.Context, conn *pgxpool.Conn) (err error) {
			opening := &pgx.Batch{}
			opening.Queue(`BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY`)
			pairs, err = q.run(ctx, conn, opening)
			return err
		})
	default:
		ctx, cancel := context.WithTimeout(t.ctx, readTimeout)
		defer cancel()
		pairs, t.err = q.run(ctx, t.conn, &pgx.Batch{})
		t.err = unavailable(t.ctx, t.err)
	}
	if t.err != nil {
		return nil, 0
	}
	for _, p := range pairs {
		if len(pairs) <= maxCachedPairs {
			t.remember(p.key, p.value)
		}
		size += len(p.value)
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
	if found, _ := t.read(selectKeys([]string{key})); len(found) > 0 {
		return found[0].value
	}
	t.remember(key, nil)
	return nil
}

// Prefetch implements store.Prefetcher.
func (t *transaction) Prefetch(keys []string) {
	for some := range slices.Chunk(keys, maxCachedPairs) {
		t.read(selectKeys(some))
	}
}

// Expect implements store.Prefetcher.
func (t *transaction) Expect(keys int) { t.expected = min(keys, largestPage) }

func (t *transaction) Scan(prefix, after string) iter.Seq2[string, []byte] {
	first := cmp.Or(t.expected, firstPage)
	t.expected = 0
	return func(yield func(string, []byte) bool) {
		from, end := max(prefix, after+"\x00"), beyond(prefix)
		for limit := first; ; {
			page, size := t.read(selectRange(from, end, limit))
			for _, p := range page {
				if !yield(p.key, p.value) {
					return
				}
			}
			if len(page) < limit && size < maxPageBytes {
				return
			}
			from = page[len(page)-1].key + "\x00"
			limit = min(8*limit, largestPage, 1+len(page)*pageBytes/(size+1))
		}
	}
}
