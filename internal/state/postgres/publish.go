package postgres

import (
	"context"
	"errors"

	"github.com/jackc/pgx/v5"

	"github.com/fleetpki/fleetpki/internal/state/store"
)

var (
	// ErrNotEmpty means that a database holds a store already.
	ErrNotEmpty = errors.New("already holds a CA")
	// ErrChanged means that a database was written to since it was copied.
	ErrChanged = errors.New("was changed meanwhile")
)

// Empty reports whether the database holds no store.
func (db *DB) Empty(ctx context.Context) (empty bool, err error) {
	err = db.View(ctx, func(r store.Reader) error {
		empty = isEmpty(r)
		return nil
	})
	return empty, err
}

func isEmpty(r store.Reader) bool {
	for range r.Scan("", "") {
		return false
	}
	return true
}

// Commits counts the commits so far.
func (db *DB) Commits(ctx context.Context) (n int64, err error) {
	err = db.read(ctx, func(batch *pgx.Batch) {
		batch.Queue(`SELECT commits FROM fleetpki_head`).QueryRow(func(row pgx.Row) error { return row.Scan(&n) })
	})
	return n, err
}

// Publish copies a whole store into an empty database, in one transaction.
func (db *DB) Publish(ctx context.Context, from store.Backend) error {
	return db.fill(ctx, from, func(t *transaction) error {
		if !isEmpty(t) {
			return ErrNotEmpty
		}
		return nil
	})
}

// Replace is Publish for a store that began as a copy of this database, which must still be at that many commits.
func (db *DB) Replace(ctx context.Context, from store.Backend, commits int64) error {
	return db.fill(ctx, from, func(t *transaction) error {
		if t.commits != commits {
			return ErrChanged
		}
		batch := &pgx.Batch{}
		batch.Queue(`DELETE FROM fleetpki_data`)
		t.send(batch, writeTimeout)
		return nil
	})
}

func (db *DB) fill(ctx context.Context, from store.Backend, makeRoom func(*transaction) error) error {
	return db.write(ctx, func(t *transaction) error {
		if err := makeRoom(t); err != nil {
			return err
		}
		// What frontends reported of another history says nothing of this one.
		batch := &pgx.Batch{}
		batch.Queue(`DELETE FROM fleetpki_notes`)
		t.send(batch, writeTimeout)
		return from.View(ctx, func(r store.Reader) error {
			t.commit(r.Scan("", ""), writeTimeout)
			return nil
		})
	})
}
