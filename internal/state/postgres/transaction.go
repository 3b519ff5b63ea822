package postgres

import (
	"cmp"
	"context"
	"iter"
	"slices"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/fleetpki/fleetpki/internal/state/store"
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
	// habits is nil but for a writer.
	habits *habits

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
			opening := batchOf(`BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY`)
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

func (t *transaction) Get(key string) (value []byte) {
	if t.habits != nil {
		defer func() { t.habits.note(key, value) }()
	}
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
	unknown := slices.DeleteFunc(slices.Clone(keys), func(key string) bool {
		_, known := t.cache[key]
		return known
	})
	for some := range slices.Chunk(unknown, maxCachedPairs) {
		t.presumeAbsent(some)
		t.read(selectKeys(some))
	}
}

// presumeAbsent comes before the result of a query for these keys is remembered.
func (t *transaction) presumeAbsent(keys []string) {
	for _, key := range keys {
		t.remember(key, nil)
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

// batchOf begins a batch with statements that take no arguments.
func batchOf(statements ...string) *pgx.Batch {
	batch := &pgx.Batch{}
	for _, statement := range statements {
		batch.Queue(statement)
	}
	return batch
}

// query selects keys with their values.
type query struct {
	sql  string
	args []any
	// maxBytes, unless zero, drops the rows after the one that reaches it.
	maxBytes int
}

type pair struct {
	key   string
	value []byte
}

func selectKeys(keys []string) query {
	if len(keys) == 1 {
		return query{`SELECT key, value FROM fleetpki_data WHERE key = $1`, []any{[]byte(keys[0])}, 0}
	}
	raw := make([][]byte, len(keys))
	for i, key := range keys {
		raw[i] = []byte(key)
	}
	// The LIMIT keeps the planner from a join that scans the table, which it would pick while that is small.
	return query{`SELECT found.* FROM unnest($1::bytea[]) AS wanted, LATERAL (SELECT key, value FROM fleetpki_data WHERE key = wanted LIMIT 1) AS found`, []any{raw}, 0}
}

// selectRange hides its limit from the planner. Without statistics, as after an import, that would
// take a page for the whole range, and sort all the rest of the range for each page.
func selectRange(from string, end []byte, limit int) query {
	return query{`SELECT key, value FROM fleetpki_data WHERE key >= $1 AND key < $2 ORDER BY key LIMIT (SELECT $3::bigint)`, []any{[]byte(from), end, limit}, maxPageBytes}
}

// queue adds the query to a batch, which puts its result in the place of pairs.
func (q query) queue(batch *pgx.Batch, pairs *[]pair) {
	*pairs = nil
	batch.Queue(q.sql, q.args...).Query(func(rows pgx.Rows) error {
		for size := 0; (q.maxBytes == 0 || size < q.maxBytes) && rows.Next(); {
			var key, value []byte
			if err := rows.Scan(&key, &value); err != nil {
				return err
			}
			*pairs, size = append(*pairs, pair{string(key), value}), size+len(value)
		}
		rows.Close()
		return rows.Err()
	})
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

const (
	batchBytes       = 1 << 20
	lockNotAvailable = "55P03"
	// A writer waits for the lock in up to lockRounds rounds, and after each looks at why it is held.
	lockRounds, roundsPerPatience = 20, 5
)

const limitWaits = `SELECT set_config('idle_in_transaction_session_timeout', $1, true), set_config('lock_timeout', $2, true)`

// The server's own timeout misses a writer that hangs in the middle of a message.
const endHungWriter = `SELECT pg_terminate_backend(pid) FROM pg_stat_activity
WHERE backend_xid = (SELECT xmax FROM fleetpki_head) AND wait_event_type = 'Client' AND state_change < now() - $1::interval`

const putPairs = `INSERT INTO fleetpki_data (key, value, commit_no)
SELECT key, value, (SELECT commits + 1 FROM fleetpki_head) FROM unnest($1::bytea[], $2::bytea[]) AS written (key, value)
ON CONFLICT (key) DO UPDATE SET value = excluded.value, commit_no = excluded.commit_no`

const countCommit = `UPDATE fleetpki_head SET commits = commits + 1`

// write runs fn as the only writer. Whether fn commits, refuses or finds nothing to do,
// its result rests on what it read, and so counts only once the standby has that.
func (db *DB) write(ctx context.Context, fn func(*transaction) error) error {
	t := &transaction{ctx: ctx, cache: map[string][]byte{}}
	if t.session, t.conn, t.err = db.acquire(ctx, forWriting, writeTimeout, t.lockHead); t.err != nil {
		return t.err
	}
	defer t.end()
	err := fn(t)
	t.end()
	if t.err == nil {
		t.fail(t.session.awaitConfirmed(ctx, t.commits))
	}
	return cmp.Or(t.err, err)
}

// lockHead begins the transaction. Under READ COMMITTED each statement after the lock sees the last writer's commit.
func (t *transaction) lockHead(ctx context.Context, s *session, conn *pgxpool.Conn) error {
	milliseconds := func(d time.Duration) string { return strconv.FormatInt(d.Milliseconds(), 10) }
	likely := s.habits.begin()
	for round := 1; ; round++ {
		batch := batchOf(beginWriting, commitSynchronously)
		batch.Queue(limitWaits, milliseconds(s.pace.patience), milliseconds(s.pace.patience/roundsPerPatience))
		s.queueStandby(batch, &t.standby)
		batch.Queue(`SELECT FROM fleetpki_head FOR UPDATE`)
		s.queueHead(batch, &t.commits)
		var found []pair
		if len(likely) > 0 {
			selectKeys(likely).queue(batch, &found)
		}
		err := conn.SendBatch(ctx, batch).Close()
		if err == nil {
			t.habits = &s.habits
			t.presumeAbsent(likely)
			for _, p := range found {
				t.remember(p.key, p.value)
			}
		}
		if sqlState(err) != lockNotAvailable || round == lockRounds {
			return err
		}
		if _, err := conn.Exec(ctx, `ROLLBACK`); err != nil {
			return err
		}
		if err := t.standby.err(); err != nil {
			return err
		}
		if s.primary.seesStandbys {
			if _, err := conn.Exec(ctx, endHungWriter, s.pace.patience); err != nil {
				return err
			}
		}
	}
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
// It stores nothing if the standby is known to be unable to confirm it.
func (t *transaction) commit(pairs iter.Seq2[string, []byte], standbyLimit time.Duration) {
	var next writes
	for key, value := range pairs {
		if next.size >= batchBytes {
			t.send(next.batch(), writeTimeout)
			next = writes{}
		}
		if t.fail(t.standby.err()); t.err != nil {
			return
		}
		next.add(key, value)
	}
	if next.size > 0 {
		last := next.batch()
		last.Queue(countCommit)
		t.fail(t.finish(last, t.commits+1, standbyLimit))
	}
}
