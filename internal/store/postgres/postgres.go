// Package postgres is the store that several authorities share. It holds the
// same keys and values as the embedded one, and writers lock one head row.
package postgres

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/fleetpki/fleetpki/internal/errkind"
	"github.com/fleetpki/fleetpki/internal/gather"
	"github.com/fleetpki/fleetpki/internal/notify"
	"github.com/fleetpki/fleetpki/internal/store"
)

const (
	readTimeout = 15 * time.Second
	// writeTimeout is longer than the wait for the lock, so that the server ends that.
	writeTimeout = time.Minute
)

// The advisory lock is there because two CREATEs of one table collide, even with IF NOT EXISTS.
// Values are stored uncompressed: compressing a long CRL takes as long as signing it.
const createTables = `BEGIN ISOLATION LEVEL READ COMMITTED;
SELECT pg_advisory_xact_lock(hashtext('fleetpki'));
CREATE TABLE IF NOT EXISTS fleetpki_head (single boolean PRIMARY KEY DEFAULT true CHECK (single), commits bigint NOT NULL);
CREATE TABLE IF NOT EXISTS fleetpki_data (key bytea PRIMARY KEY, value bytea NOT NULL, version bigint NOT NULL);
ALTER TABLE fleetpki_data ALTER value SET STORAGE EXTERNAL;
CREATE UNLOGGED TABLE IF NOT EXISTS fleetpki_notes (author text PRIMARY KEY, note bytea NOT NULL, posted timestamptz NOT NULL);
INSERT INTO fleetpki_head (commits) VALUES (0) ON CONFLICT DO NOTHING;
COMMIT`

// DB is a store.Shared.
type DB struct {
	// The writer has a connection of its own, so that no flood of reads keeps it waiting.
	readers, writer *pgxpool.Pool
	// patience is how long a writer that has the lock may stay silent.
	patience time.Duration
	author   string
	lookups  *gather.Group[string, map[string][]byte]

	committed, noted notify.Signal
	closed           <-chan struct{}
	stop             context.CancelFunc
	listening        sync.WaitGroup
}

// Open connects, and creates the tables if there are none.
func Open(ctx context.Context, at *Location) (_ *DB, err error) {
	db := &DB{patience: 10 * time.Second, author: rand.Text()}
	background, stop := context.WithCancel(context.WithoutCancel(ctx))
	db.closed, db.stop = background.Done(), stop
	db.lookups = gather.New(func(keys []string) (map[string][]byte, error) { return db.lookUp(background, keys) })
	if db.readers, err = pgxpool.NewWithConfig(background, at.config.Copy()); err != nil {
		return nil, err
	}
	single := at.config.Copy()
	single.MinConns, single.MinIdleConns, single.MaxConns = 0, 0, 1
	if db.writer, err = pgxpool.NewWithConfig(background, single); err != nil {
		db.readers.Close()
		return nil, err
	}
	if err := db.prepare(ctx); err != nil {
		return nil, errors.Join(errkind.Unavailable.Errorf("cannot use %s: %w; %s", at, err, advice(err)), db.Close())
	}
	db.listening.Go(func() { db.listen(background) })
	return db, nil
}

func (db *DB) prepare(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	var exists bool
	if err := db.writer.QueryRow(ctx, `SELECT to_regclass('fleetpki_head') IS NOT NULL`).Scan(&exists); err != nil || exists {
		return err
	}
	_, err := db.writer.Exec(ctx, createTables)
	return err
}

func sqlState(err error) string {
	if refusal, ok := errors.AsType[*pgconn.PgError](err); ok {
		return refusal.Code
	}
	return ""
}

func advice(err error) string {
	if _, unverified := errors.AsType[*tls.CertificateVerificationError](err); unverified || strings.Contains(err.Error(), "server refused TLS") {
		return "give the server a certificate for the URL's host, and name its CA's file with sslrootcert= in the URL; on a network that you trust, sslmode=prefer there verifies nothing"
	}
	switch sqlState(err) {
	case "28P01", "28000":
		return "check the user and pg_hba.conf, and give the password in PGPASSWORD, or in the file that passfile= in the URL names, which this user must be able to read"
	case "3D000":
		return "create the database first, with `createdb --owner USER NAME`"
	case "42501", "3F000":
		return "make this user the owner of the database"
	default:
		return "see that PostgreSQL runs there, and is the primary"
	}
}

// outage keeps the database's address and user out of its text, which strangers may be shown.
type outage struct{ cause error }

func (o outage) Unwrap() error { return o.cause }

func (o outage) Error() string {
	reason := "no connection"
	if _, connecting := errors.AsType[*pgconn.ConnectError](o.cause); !connecting && sqlState(o.cause) != "" {
		reason = o.cause.Error()
	}
	return fmt.Sprintf("the authority cannot use its database (%s); try again shortly", reason)
}

// Cause returns all that is known of an error of this package, for the log.
func Cause(err error) error {
	if o, ok := errors.AsType[outage](err); ok {
		return o.cause
	}
	return err
}

func unavailable(ctx context.Context, err error) error {
	if err == nil {
		return nil
	}
	return cmp.Or(ctx.Err(), errkind.Unavailable.Wrap(outage{err}))
}

// Close implements store.Backend.
func (db *DB) Close() error {
	db.stop()
	db.listening.Wait()
	db.readers.Close()
	db.writer.Close()
	return nil
}

// View implements store.Backend.
func (db *DB) View(ctx context.Context, fn func(store.Reader) error) error {
	select {
	case <-db.closed:
		return unavailable(ctx, store.ErrClosed)
	case <-ctx.Done():
		return ctx.Err()
	default:
	}
	t := &transaction{ctx: ctx, pool: db.readers, cache: map[string][]byte{}}
	defer t.end()
	err := fn(t)
	return cmp.Or(t.err, err)
}

// Get implements store.Shared. Those who ask during one query share the next.
func (db *DB) Get(ctx context.Context, key string) ([]byte, error) {
	values, err := db.lookups.Do(ctx, key)
	return values[key], err
}

func (db *DB) lookUp(ctx context.Context, keys []string) (map[string][]byte, error) {
	values := make(map[string][]byte, len(keys))
	err := db.ask(ctx, func(ctx context.Context, conn *pgxpool.Conn) error {
		pairs, err := selectKeys(keys).run(ctx, conn, &pgx.Batch{})
		for _, p := range pairs {
			values[p.key] = p.value
		}
		return err
	})
	return values, err
}

// Update implements store.Backend.
func (db *DB) Update(ctx context.Context, fn func(store.Writer) error) error {
	t, err := begin(ctx, db.writer, writeTimeout, db.lockHead)
	if err != nil {
		return err
	}
	defer t.end()
	buffer := store.NewBuffer(t)
	err = fn(buffer)
	if err = cmp.Or(t.err, buffer.Err(), err); err != nil {
		return err
	}
	return t.commit(db.author, buffer.Writes())
}
