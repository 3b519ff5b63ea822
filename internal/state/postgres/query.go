package postgres

import (
	"github.com/jackc/pgx/v5"

	"github.com/fleetpki/fleetpki/internal/state/store"
)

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

func selectRange(from string, end []byte, limit int) query {
	return query{`SELECT key, value FROM fleetpki_data WHERE key >= $1 AND key < $2 ORDER BY key LIMIT $3`, []any{[]byte(from), end, limit}, maxPageBytes}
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
