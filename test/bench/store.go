//go:build linux

package main

import (
	"context"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"go.etcd.io/bbolt"

	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/state/store"
	"github.com/fleetpki/fleetpki/internal/state/store/bolt"
	"github.com/fleetpki/fleetpki/test/support/pgtest"
)

// database is a PostgreSQL server of this run's own.
type database struct {
	*pgtest.Server
	pids []int
	stop func()
}

// startDatabase must come while no other process runs, so that PostgreSQL is the only child.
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

// diskBytes is the room that the store takes.
func (s site) diskBytes(ctx context.Context) (size int, err error) {
	if s.storeURL == "" {
		info, err := os.Stat(datadir.Dir(s.dir).Store())
		if err != nil {
			return 0, err
		}
		return int(info.Size()), nil
	}
	conn, err := pgx.Connect(ctx, s.storeURL)
	if err != nil {
		return 0, err
	}
	defer conn.Close(ctx)
	err = conn.QueryRow(ctx, "SELECT pg_database_size(current_database())").Scan(&size)
	return size, err
}

// logBytes counts the keys and values of the audit log, in the file of a stopped authority.
func (s site) logBytes(ctx context.Context) (size int, err error) {
	prefix := strings.TrimRight(store.LogKey(0), "0")
	err = bolt.With(datadir.Dir(s.dir).Store(), func(db store.Backend) error {
		return db.View(ctx, func(r store.Reader) error {
			for key, value := range r.Scan(prefix, "") {
				size += len(key) + len(value)
			}
			return nil
		})
	})
	if err == nil && size == 0 {
		err = fmt.Errorf("the store has no log under %q", prefix)
	}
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
