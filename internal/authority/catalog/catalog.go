package catalog

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/state"
)

const (
	idleLimit = 10 * time.Minute
	// After a reading, the catalog rests for so many times what that took, and for shortestRest at least.
	restFactor   = 20
	shortestRest = time.Second
	// readWait is how long a query waits for a reading.
	readWait = 10 * time.Second
	// maxCatchUp is how many changed hosts are applied to the table. For more, a new reading is quicker.
	maxCatchUp = 20_000
	// refreshBatch is how many rows of a new reading go into the table at once.
	refreshBatch = 10_000
)

// Source describes hosts as a listing does.
type Source struct {
	// All sends the entries of all Puppet hosts and Salt keys. Those of one name and kind come together.
	All func(ctx context.Context, send func([]*pb.Entry) error) error
	// Describer returns what gives the entries of one name and kind.
	Describer func(*state.View) func(pb.Kind, string) []*pb.Entry
}

// Catalog is one authority's. It is safe for concurrent use.
type Catalog struct {
	db     *state.DB
	source Source
	// wanted asks for a reading now, and finished tells of the end of one.
	wanted   chan struct{}
	finished flow.Signal
	used     atomic.Int64

	mu sync.Mutex
	// table is nil until it has been read, and failure then says why the last reading failed.
	table   *table
	failure error
}

// New returns a catalog that answers only while Run runs.
func New(db *state.DB, source Source) *Catalog {
	return &Catalog{db: db, source: source, wanted: make(chan struct{}, 1)}
}

// Run reads the hosts whenever that is due, until ctx ends.
func (c *Catalog) Run(ctx context.Context) {
	var again <-chan time.Time
	for {
		select {
		case <-ctx.Done():
			return
		case <-c.wanted:
		case <-again:
		}
		if time.Since(time.Unix(c.used.Load(), 0)) > idleLimit {
			c.put(nil, nil)
			again = nil
			continue
		}
		began := time.Now()
		c.put(c.read(ctx))
		again = time.After(min(max(shortestRest, restFactor*time.Since(began)), idleLimit))
	}
}

func (c *Catalog) put(t *table, failure error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	// Those who asked during this reading have it now.
	select {
	case <-c.wanted:
	default:
	}
	if c.table, c.failure = t, failure; failure != nil {
		c.table = nil
	}
	c.finished.Broadcast()
}

// errDropped ends the reading of a table that a query has found to be beyond catching up.
var errDropped = errors.New("the table was dropped")

// read takes many transactions. What changes meanwhile is in the log after the revision at which it began.
func (c *Catalog) read(ctx context.Context) (t *table, err error) {
	defer errkind.Recover(&err)
	began := time.Now()
	revision, err := state.Read(ctx, c.db, func(v *state.View) uint64 { return v.Head().Revision })
	if err != nil {
		return nil, err
	}
	c.mu.Lock()
	t = c.table
	c.mu.Unlock()
	if t != nil {
		err = c.refresh(ctx, t, revision, began)
	} else {
		t = &table{revision: revision, readAt: began}
		err = c.fill(ctx, t)
	}
	if errors.Is(err, errDropped) {
		return c.read(ctx)
	}
	return t, err
}

func (c *Catalog) fill(ctx context.Context, t *table) error {
	err := c.source.All(ctx, func(entries []*pb.Entry) error {
		t.load(entries)
		return ctx.Err()
	})
	if err == nil {
		// The usual orders are sorted here, and not while a query waits.
		t.order(ordering{})
		t.order(byEnd)
	}
	return err
}

// refresh reads into the table that is in use, since a second one would double the memory.
func (c *Catalog) refresh(ctx context.Context, t *table, revision uint64, began time.Time) error {
	change := func(fn func()) error {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.table != t {
			return errDropped
		}
		// A query may have applied a change that is newer than what was read. The next one applies it again.
		t.revision = min(t.revision, revision)
		fn()
		return ctx.Err()
	}
	if err := change(t.doubt); err != nil {
		return err
	}
	var rows []row
	if err := c.source.All(ctx, func(entries []*pb.Entry) error {
		if rows = append(rows, newRows(entries)...); len(rows) < refreshBatch {
			return ctx.Err()
		}
		return change(func() {
			t.update(rows, nil)
			rows = nil
		})
	}); err != nil {
		return err
	}
	return change(func() {
		t.update(rows, nil)
		t.dropUnconfirmed()
		t.revision, t.readAt = revision, began
	})
}

// Keep says that somebody browses. It never waits: a long query would make the authority seem to hang.
func (c *Catalog) Keep() {
	c.used.Store(time.Now().Unix())
	if !c.mu.TryLock() {
		return
	}
	defer c.mu.Unlock()
	if c.table == nil {
		c.askForReading()
	}
}

func (c *Catalog) askForReading() { flow.Wake(c.wanted) }

// ErrUnread means that the catalog has yet to be read.
var ErrUnread = errkind.Unavailable.Errorf("the authority is indexing its hosts, which takes about a minute for each million; try again shortly")

// with calls fn on a table that has all of the log, if there is one.
func (c *Catalog) with(ctx context.Context, fn func(*table)) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.table != nil {
		if err := c.db.View(ctx, c.catchUp); err != nil {
			return err
		}
	}
	if c.table == nil {
		return ErrUnread
	}
	fn(c.table)
	return nil
}

// await is with for a query that is worth a reading.
func (c *Catalog) await(ctx context.Context, fn func(*table)) error {
	patience := time.After(readWait)
	for {
		finished := c.finished.Next()
		c.used.Store(time.Now().Unix())
		if err := c.with(ctx, fn); err != ErrUnread { //nolint:errorlint // Nothing wraps it.
			return err
		}
		c.askForReading()
		select {
		case <-finished:
		case <-patience:
			return ErrUnread
		case <-ctx.Done():
			return ctx.Err()
		}
		c.mu.Lock()
		failure := c.failure
		c.mu.Unlock()
		if failure != nil {
			return failure
		}
	}
}

// catchUp applies the log, or drops the table if that cannot be done. A change of the chain can bear on every host.
func (c *Catalog) catchUp(v *state.View) error {
	changed, sound := v.ChangedHosts(c.table.revision, maxCatchUp)
	rows, describe := map[state.HostName][]*pb.Entry{}, c.source.Describer(v)
	v.PrefetchHosts(slices.Collect(maps.Keys(changed)))
	for host := range changed {
		rows[host] = describe(host.Kind, host.Name)
	}
	if err := v.Err(); err != nil {
		return err
	}
	if !sound {
		c.table = nil
		c.askForReading()
		return nil
	}
	c.table.replace(rows)
	c.table.revision = v.Head().Revision
	return nil
}
