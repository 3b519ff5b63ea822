//go:build linux

package main

import (
	"context"
	"os"
	"time"

	"github.com/jackc/pgx/v5"
	"go.etcd.io/bbolt"

	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/test/support/pgtest"
)

// database is a PostgreSQL server of this run's own.
type database struct {
	*pgtest.Server
	pids []int
	stop func()
}

// startDatabase comes before any other process, so that PostgreSQL is the only child.
func startDatabase(ctx context.Context) *database {
	t := &testContext{ctx: ctx}
	server := pgtest.Start(t)
	server.Set("fsync", "on")
	return &database{server, childProcesses()[os.Getpid()], t.stop}
}

// storedBytes counts the live data of a stopped authority. A file's size would not
// do: it grows in steps, and has free pages that hide growth.
func (s site) storedBytes(ctx context.Context) (size int, err error) {
	if s.storeURL != "" {
		return postgresBytes(ctx, s.storeURL)
	}
	db, err := bbolt.Open(datadir.Dir(s.dir).Store(), 0, &bbolt.Options{ReadOnly: true, Timeout: time.Minute})
	if err != nil {
		return 0, err
	}
	defer db.Close()
	err = db.View(func(tx *bbolt.Tx) error {
		return tx.ForEach(func(_ []byte, bucket *bbolt.Bucket) error {
			stats := bucket.Stats()
			size += stats.BranchInuse + stats.LeafInuse + stats.InlineBucketInuse
			return nil
		})
	})
	return size, err
}

func postgresBytes(ctx context.Context, url string) (int, error) {
	conn, err := pgx.Connect(ctx, url)
	if err != nil {
		return 0, err
	}
	defer conn.Close(ctx)
	rows, _ := conn.Query(ctx, "SELECT relid::regclass::text FROM pg_stat_user_tables")
	tables, err := pgx.CollectRows(rows, pgx.RowTo[string])
	if err != nil {
		return 0, err
	}
	total := 0
	for _, quotedName := range tables {
		var size int
		if err := conn.QueryRow(ctx, "SELECT coalesce(sum(pg_column_size(t.*)), 0) FROM "+quotedName+" t").Scan(&size); err != nil {
			return 0, err
		}
		total += size
	}
	return total, nil
}
