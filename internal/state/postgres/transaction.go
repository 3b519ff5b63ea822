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
	// A view has no connection until its first read, which takes one from db.
	db      *DB
	session *session
	conn    *pgxpool.Conn
	// commits and standby are what a writer found when it began.
	commits int64
	standby standby

	cache  map[string][]byte
	cached int
	// expected is the size of the next scan's first page, if that is known.
	expected int
	err      error
}

// end rolls back what was not committed.
func (t *transaction) end() {
	if t.conn == nil {
		return
	}
	conn := t.conn
	t.conn = nil
	defer conn.Release()
	if conn.Conn().PgConn().TxStatus() != 'I' {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(t.ctx), readTimeout)
		defer cancel()
		// If this fails the pool closes the connection, to the same effect.
		_, _ = conn.Exec(ctx, `ROLLBACK`)
	}
}

// send runs a batch, unless the transaction has failed.
func (t *transaction) send(batch *pgx.Batch, limit time.Duration) {
	if t.err == nil {
		ctx, cancel := context.WithTimeout(t.ctx, limit)
		defer cancel()
		t.fail(t.conn.SendBatch(ctx, batch).Close())
	}
}

func (t *transaction) fail(err error) {
	t.err = cmp.Or(t.err, unavailable(t.ctx, t.session.explain(err)))
}

// read runs a query, and caches what it finds.
func (t *transaction) read(q query) (pairs []pair, size int) {
	switch {
	case t.err != nil:
	case t.conn == nil:
		t.session, t.conn, t.err = t.db.acquire(t.ctx, forReading, readTimeout, func(ctx context.Context, s *session, conn *pgxpool.Conn) error {
			opening := &pgx.Batch{}
			opening.Queue(`BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY`)
			q.queue(opening, &pairs)
			err := s.read(ctx, conn, opening)
			if diagnosis(err) != nil {
				// Otherwise the pool would close a sound connection for each read while the standby is away.
				_, _ = conn.Exec(ctx, `ROLLBACK`)
			}
			return err
		})
	default:
		batch := &pgx.Batch{}
		q.queue(batch, &pairs)
		t.send(batch, readTimeout)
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
