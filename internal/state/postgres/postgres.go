package postgres

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/semaphore"

	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/state/store"
)

const (
	readTimeout = 15 * time.Second
	// writeTimeout is longer than the wait for the lock, so that the server ends that.
	writeTimeout = time.Minute
)

// The advisory lock is there because two CREATEs of one table collide, even with IF NOT EXISTS.
// The tables need not wait for the standby, since the first commit that uses them does.
const beginCreating = beginWriting + `; SET LOCAL synchronous_commit = local; SELECT pg_advisory_xact_lock(hashtext('fleetpki'));
CREATE TABLE IF NOT EXISTS fleetpki_confirmed (single boolean PRIMARY KEY DEFAULT true CHECK (single), commits bigint NOT NULL);`

// Values are stored uncompressed: compressing a long CRL takes as long as signing it.
const createStore = `DELETE FROM fleetpki_confirmed;
CREATE TABLE IF NOT EXISTS fleetpki_head (single boolean PRIMARY KEY DEFAULT true CHECK (single), commits bigint NOT NULL);
CREATE TABLE IF NOT EXISTS fleetpki_data (key bytea PRIMARY KEY, value bytea NOT NULL, commit_no bigint NOT NULL);
ALTER TABLE fleetpki_data ALTER value SET STORAGE EXTERNAL;
CREATE UNLOGGED TABLE IF NOT EXISTS fleetpki_notes (author text PRIMARY KEY, note bytea NOT NULL, posted timestamptz NOT NULL);
INSERT INTO fleetpki_head (commits) VALUES (0) ON CONFLICT DO NOTHING;`

// pace holds the timeouts and intervals of a DB.
type pace struct {
	// patience is how long a writer that has the lock may stay silent.
	patience time.Duration
	// standby is how long a caller waits for the standby. After half of it, other writers give up at once.
	standby time.Duration
	// The primary is asked every heartbeat, and is left if it does not answer within silence.
	heartbeat, silence time.Duration
	// survey is how often each host is asked whether it has become the primary.
	survey time.Duration
}

var usualPace = pace{patience: 10 * time.Second, standby: 10 * time.Second, heartbeat: 2 * time.Second, silence: 10 * time.Second, survey: 5 * time.Second}

// DB is a store.Shared.
type DB struct {
	hosts   []*pgxpool.Config
	pace    pace
	author  string
	lookups *flow.Batcher[string, map[string][]byte]

	current atomic.Pointer[session]
	// searching is a lock that can be waited for with a context. It guards failedSearch, and changes of current.
	searching    *semaphore.Weighted
	failedSearch struct {
		began time.Time
		err   error
	}
	// timelines has the highest timeline seen of each cluster.
	timelinesMu sync.Mutex
	timelines   map[string]string

	committed, noted flow.Signal
	open             context.Context
	stop             context.CancelFunc
	background       sync.WaitGroup
}

// Open connects, and creates the tables if there are none.
func Open(ctx context.Context, at *URL) (*DB, error) { return openAtPace(ctx, at, usualPace) }

// With opens a database for one call of use.
func With(ctx context.Context, at *URL, use func(*DB) error) error {
	db, err := Open(ctx, at)
	if err != nil {
		return err
	}
	return errors.Join(use(db), db.Close())
}

func openAtPace(ctx context.Context, at *URL, pace pace) (*DB, error) {
	db := &DB{hosts: at.hosts, pace: pace, author: rand.Text(), searching: semaphore.NewWeighted(1), timelines: map[string]string{}}
	db.open, db.stop = context.WithCancel(context.WithoutCancel(ctx))
	db.lookups = flow.NewBatcher(func(keys []string) (map[string][]byte, error) { return db.lookUp(db.open, keys) })
	_, conn, err := db.acquire(ctx, forWriting, writeTimeout, createTables)
	if err != nil {
		return nil, errors.Join(errkind.Unavailable.Errorf("cannot use %s: %w", at, withAdvice(Cause(err))), db.Close())
	}
	conn.Release()
	return db, nil
}

func createTables(ctx context.Context, _ *session, conn *pgxpool.Conn) error {
	var hasStore, hasRecord bool
	err := conn.QueryRow(ctx, `SELECT to_regclass('fleetpki_head') IS NOT NULL, to_regclass('fleetpki_confirmed') IS NOT NULL`).Scan(&hasStore, &hasRecord)
	switch {
	case err != nil:
	case !hasStore:
		_, err = conn.Exec(ctx, beginCreating+createStore+`COMMIT`)
	case !hasRecord:
		_, err = conn.Exec(ctx, beginCreating+`COMMIT`)
	}
	return err
}

// The release with format 1 names this column whenever it writes, or looks for another authority's change.
const renameVersion = `DO $$ BEGIN
IF EXISTS (SELECT FROM pg_attribute WHERE attrelid = 'fleetpki_data'::regclass AND attname = 'version') THEN
ALTER TABLE fleetpki_data RENAME version TO commit_no;
END IF;
END $$`

// FenceEarlierRelease implements store.Shared.
func (db *DB) FenceEarlierRelease(ctx context.Context) error {
	return db.write(ctx, func(t *transaction) error {
		t.fail(t.finish(batchOf(renameVersion, countCommit), t.commits+1, writeTimeout))
		return nil
	})
}

// Close implements store.Backend.
func (db *DB) Close() error {
	db.stop()
	_ = db.searching.Acquire(context.Background(), 1) // Only its context could make it fail.
	s := db.current.Load()
	db.searching.Release(1)
	if s != nil {
		defer time.AfterFunc(farewell, func() { s.end(store.ErrClosed) }).Stop()
		s.closePools()
		s.end(store.ErrClosed)
	}
	db.background.Wait()
	return nil
}

// View implements store.Backend.
func (db *DB) View(ctx context.Context, fn func(store.Reader) error) error {
	if db.open.Err() != nil || ctx.Err() != nil {
		return unavailable(ctx, store.ErrClosed)
	}
	t := &transaction{ctx: ctx, db: db, cache: map[string][]byte{}}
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
	var pairs []pair
	if err := db.read(ctx, func(batch *pgx.Batch) { selectKeys(keys).queue(batch, &pairs) }); err != nil {
		return nil, err
	}
	values := make(map[string][]byte, len(pairs))
	for _, p := range pairs {
		values[p.key] = p.value
	}
	return values, nil
}

// ask runs statements that need no transaction and may be repeated.
func (db *DB) ask(ctx context.Context, fn firstStep) error {
	_, conn, err := db.acquire(ctx, forReading, readTimeout, fn)
	if err == nil {
		conn.Release()
	}
	return err
}

// read is ask for queries of the store, whose results the standby must have.
func (db *DB) read(ctx context.Context, queue func(*pgx.Batch)) error {
	return db.ask(ctx, func(ctx context.Context, s *session, conn *pgxpool.Conn) error {
		batch := &pgx.Batch{}
		queue(batch)
		return s.read(ctx, conn, batch)
	})
}

// Update implements store.Backend.
func (db *DB) Update(ctx context.Context, fn func(store.Writer) error) error {
	return db.write(ctx, func(t *transaction) error {
		buffer := store.NewBuffer(t)
		err := fn(buffer)
		if err = cmp.Or(buffer.Err(), err); err == nil {
			t.commit(buffer.Writes(), db.pace.standby)
		}
		return err
	})
}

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
		t.send(batchOf(`DELETE FROM fleetpki_data`), writeTimeout)
		return nil
	})
}

func (db *DB) fill(ctx context.Context, from store.Backend, prepare func(*transaction) error) error {
	return db.write(ctx, func(t *transaction) error {
		if err := prepare(t); err != nil {
			return err
		}
		// The notes say how far frontends had got in the log that is being replaced, which would mislead.
		t.send(batchOf(`DELETE FROM fleetpki_notes`, renameVersion), writeTimeout)
		return from.View(ctx, func(r store.Reader) error {
			t.commit(r.Scan("", ""), writeTimeout)
			return nil
		})
	})
}

const (
	fixStandby = "bring that standby back, or take it out of synchronous_standby_names on the primary and never promote it"
	fixPrimary = "start the primary, or promote a standby that the URL lists"
)

var (
	errStandbyAway   = errkind.WithFix(fixStandby, "PostgreSQL's synchronous standby is not connected, so no change can be confirmed")
	errStandbyStalls = errkind.WithFix(fixStandby, "PostgreSQL's synchronous standby has not confirmed the last change, which may still take effect")
	errWaitCancelled = errkind.WithFix(fixStandby, "the wait for PostgreSQL's synchronous standby was cancelled, so the last change is not confirmed, and may still take effect")
	errSlowCommit    = errkind.WithFix("check PostgreSQL's disk and log", "PostgreSQL has not finished the last commit, which may still take effect")

	errFenced     = errkind.WithFix("turn that off, or promote a standby that the URL lists", "PostgreSQL's primary is fenced by default_transaction_read_only")
	errSuperseded = errkind.WithFix("start the server that was promoted; if that is lost for good, restart the authority",
		"PostgreSQL's old primary answers, but a standby was promoted in its place")
	errNotPrimary = errkind.WithFix(fixPrimary, "no PostgreSQL primary answers, only a standby")
	errSilent     = errkind.WithFix(fixPrimary, "PostgreSQL's primary has stopped answering")
	errReplaced   = errkind.WithFix("try again", "PostgreSQL was restarted or replaced during the call")

	errNoHead = errkind.WithFix("put it back with INSERT INTO fleetpki_head (commits) SELECT max(commit_no) FROM fleetpki_data", "the row of fleetpki_head was deleted")
)

// diagnoses name no address and no user, and have their own fix. Where the hosts of a URL fail in different ways, the first here tells most.
var diagnoses = []error{
	errStandbyAway, errStandbyStalls, errWaitCancelled, errSlowCommit, errFenced, errSuperseded, errNotPrimary, errSilent, errReplaced, errNoHead,
}

func diagnosis(err error) error {
	if i := slices.IndexFunc(diagnoses, func(known error) bool { return errors.Is(err, known) }); i >= 0 {
		return diagnoses[i]
	}
	return nil
}

func sqlState(err error) string {
	if refusal, ok := errors.AsType[*pgconn.PgError](err); ok {
		return refusal.Code
	}
	return ""
}

// withAdvice adds the fix to an error of Open, which only an admin sees.
func withAdvice(err error) error {
	var advice string
	_, unverified := errors.AsType[*tls.CertificateVerificationError](err)
	switch state := sqlState(err); {
	case unverified || strings.Contains(err.Error(), "server refused TLS"):
		advice = "give the server a certificate for the URL's host, and name its CA's file with sslrootcert= in the URL; on a network that you trust, sslmode=prefer there verifies nothing"
	case state == "28P01", state == "28000":
		advice = "check the user and pg_hba.conf, and give the password in PGPASSWORD, or in the file that passfile= in the URL names, which this user must be able to read"
	case state == "3D000":
		advice = "create the database first, with `createdb --owner USER NAME`"
	case state == "42501", state == "3F000":
		advice = "make this user the owner of the database"
	case state == "42704", state == "22023", state == "55P02", state == "42601", state == "42602":
		advice = "correct that parameter in the URL or in PGOPTIONS, or leave it out"
	case strings.Contains(err.Error(), "protocol version not supported"):
		advice = "have ssl_min_protocol_version and ssl_max_protocol_version in the URL allow a version that the server does"
	case diagnosis(err) != nil:
		return err
	default:
		advice = "see that PostgreSQL runs there, and is the primary"
	}
	return fmt.Errorf("%w; %s", err, advice)
}

// outage keeps the database's address and user out of its text, which unauthenticated clients may be shown.
type outage struct{ cause error }

func (o outage) Unwrap() error { return o.cause }

func (o outage) Error() string {
	if known := diagnosis(o.cause); known != nil {
		return "the authority cannot use its database: " + known.Error()
	}
	reason := "no connection"
	if _, connecting := errors.AsType[*pgconn.ConnectError](o.cause); !connecting && sqlState(o.cause) != "" {
		reason = o.cause.Error()
	}
	return fmt.Sprintf("the authority cannot use its database (%s); try again shortly", reason)
}

// IsOutage reports whether err is a failure of the database, which may pass.
func IsOutage(err error) bool { return errors.As(err, &outage{}) }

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
