package state

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/state/store"
	"github.com/fleetpki/fleetpki/internal/state/store/bolt"
)

// ErrDamaged means that a stored record cannot be decoded.
var ErrDamaged = errors.New("damaged record")

// IsDamage reports whether err is about a damaged record or a damaged file.
func IsDamage(err error) bool { return errors.Is(err, ErrDamaged) || errors.Is(err, bolt.ErrDamaged) }

// DB is the state of an authority or of a replica. It is safe for concurrent use.
type DB struct {
	store   *store.Store
	now     func() time.Time
	changed flow.Signal

	trust        atomic.Pointer[Trust]
	trustMu      sync.Mutex // orders reloads
	trustStale   atomic.Bool
	trustChanged flow.Signal
	revoked      flow.Signal

	preparing sync.Mutex
	basis     atomic.Pointer[Trust] // what the holder of TrustLock builds on, in a shared store

	shared       store.Shared
	catchingUp   *flow.Batcher[struct{}, struct{}]
	seenMu       sync.Mutex
	seen         versions
	stopWatching context.CancelFunc
	watching     sync.WaitGroup
}

// Open takes over backend, which it closes on failure. It migrates a store of the earlier format.
func Open(ctx context.Context, backend store.Backend, now func() time.Time) (*DB, error) {
	s, err := store.Open(ctx, backend, migrate)
	if err != nil {
		return nil, err
	}
	db := &DB{store: s, now: now}
	if err := db.reloadTrust(ctx); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	ctx, db.stopWatching = context.WithCancel(context.WithoutCancel(ctx))
	if shared, ok := backend.(store.Shared); ok {
		db.shared = shared
		db.catchingUp = flow.NewBatcher(func([]struct{}) (struct{}, error) { return struct{}{}, db.catchUp(ctx) })
		db.watching.Go(func() { db.watchOthers(ctx) })
	}
	return db, nil
}

// OpenFile opens the embedded store at path, and creates it if there is none.
func OpenFile(ctx context.Context, path string, now func() time.Time) (*DB, error) {
	backend, err := bolt.Open(path)
	if err != nil {
		return nil, err
	}
	return Open(ctx, backend, now)
}

// Close closes the store.
func (db *DB) Close() error {
	db.stopWatching()
	db.watching.Wait()
	return db.store.Close()
}

// ProbeWrite finds out whether a change could be stored.
func (db *DB) ProbeWrite(ctx context.Context) error { return db.store.ProbeWrite(ctx) }

// Changed returns a channel that is closed after the next change to the log or the CRLs.
func (db *DB) Changed() <-chan struct{} { return db.changed.Next() }

// Revoked returns a channel that is closed after the next revocation or change of chain.
func (db *DB) Revoked() <-chan struct{} { return db.revoked.Next() }

// View runs fn on a consistent snapshot. fn must not wait for the network.
func (db *DB) View(ctx context.Context, fn func(*View) error) error {
	return db.store.View(ctx, func(r store.Reader) error {
		v := &View{r: r, known: db.Trust()}
		err := fn(v)
		return cmp.Or(v.err, err)
	})
}

// Viewer is a DB, or a replica around one.
type Viewer interface {
	View(ctx context.Context, fn func(*View) error) error
}

// EachPage reads a range one short transaction at a time. None is open during visit.
func EachPage[T any](ctx context.Context, db Viewer, span Range, read func(*View, Range) []T, name func(T) string, visit func([]T) error) error {
	for {
		page, err := Read(ctx, db, func(v *View) []T { return read(v, span) })
		if err != nil || len(page) == 0 {
			return err
		}
		span.After = name(page[len(page)-1])
		if err := cmp.Or(ctx.Err(), visit(page)); err != nil || len(page) < span.Limit {
			return err
		}
	}
}

// Read returns what fn finds in a consistent snapshot.
func Read[T any](ctx context.Context, db Viewer, fn func(*View) T) (T, error) {
	var found T
	err := db.View(ctx, func(v *View) error {
		found = fn(v)
		return nil
	})
	if err != nil {
		var zero T
		return zero, err
	}
	return found, nil
}

// lookUp reads one record, which on a shared store needs no transaction.
func lookUp[T any, M message[T]](ctx context.Context, db *DB, key string) (M, error) {
	if db.shared == nil {
		return Read(ctx, db, func(v *View) M { return get[T, M](v, key) })
	}
	value, err := db.shared.Get(ctx, key)
	v := &View{err: err}
	record := decode[T, M](v, key, value)
	return record, v.err
}

// Change runs fn as one transaction and, if fn recorded any event or record,
// appends one log entry in actor's name. It returns once that is on disk, with
// the revision that includes it. If fn fails, nothing is written.
func (db *DB) Change(ctx context.Context, actor *pb.Actor, fn func(*Tx) error) (revision uint64, err error) {
	err = db.update(ctx, func(tx *Tx) error {
		if err := fn(tx); err != nil {
			return err
		}
		if len(tx.events) > 0 || len(tx.records) > 0 {
			tx.indexCompromised(tx.records)
			tx.appendEntry(&pb.Change{Time: timestamppb.New(tx.now), Actor: actor, Events: tx.events, Records: tx.records})
		}
		revision = tx.Head().Revision
		return nil
	})
	return revision, err
}

func (db *DB) update(ctx context.Context, fn func(*Tx) error) error {
	tx := &Tx{basis: db.basis.Load()}
	completed := false
	err := db.store.Update(ctx, func(w store.Writer) error {
		tx.r, tx.w, tx.now, tx.known = w, w, db.now(), db.Trust()
		err := fn(tx)
		err = cmp.Or(tx.err, err)
		completed = err == nil
		return err
	})
	if !completed {
		return err
	}
	// A failed commit may have been stored all the same, so waiters hear of it too.
	if tx.touchedTrust || db.trustStale.Load() {
		reload := db.reloadTrust
		if db.shared != nil {
			// CatchUp also notes the versions, so that the next reader does not load the same CRLs again.
			reload = db.CatchUp
		}
		err = errors.Join(err, reload(context.WithoutCancel(ctx)))
	}
	if tx.touchedTrust || tx.revokedSomething {
		db.revoked.Broadcast()
	}
	if tx.touchedTrust || tx.advanced {
		db.changed.Broadcast()
	}
	return err
}

// View reads records. A record that is absent comes back nil. So does one that
// cannot be decoded, and the transaction then fails, so callers check no errors.
type View struct {
	r       store.Reader
	err     error
	decoded map[uint64]*pb.Change // by revision
	// known is the Trust in memory, if any, whose pages of CRLs need not be read again.
	known *Trust
}

// EmptyView returns a view of a store that holds nothing.
func EmptyView() *View { return &View{r: noRecords{}} }

type noRecords struct{}

func (noRecords) Get(string) []byte                          { return nil }
func (noRecords) Scan(_, _ string) iter.Seq2[string, []byte] { return maps.All(map[string][]byte{}) }

// Head returns the position of the last change.
func (v *View) Head() store.Position { return store.Head(v.r) }

func (v *View) fail(err error) { v.err = cmp.Or(v.err, err) }

type message[T any] interface {
	*T
	proto.Message
}

func get[T any, M message[T]](v *View, key string) M {
	return decode[T, M](v, key, v.r.Get(key))
}

func decode[T any, M message[T]](v *View, key string, value []byte) M {
	if value == nil {
		return nil
	}
	m := M(new(T))
	if err := proto.Unmarshal(value, m); err != nil {
		v.fail(fmt.Errorf("%w %q: %w", ErrDamaged, key, err))
		return nil
	}
	return m
}

// Tx reads and writes records.
type Tx struct {
	View
	w    store.Writer
	now  time.Time
	lead time.Duration
	// basis is the Trust that the change was prepared on. It is set only in a shared
	// store, where another authority could have changed the chain or the CRLs since.
	basis *Trust

	events  []*pb.Event
	records []*pb.Record

	advanced, touchedTrust, revokedSomething bool
}

// Now returns the time of the change.
func (tx *Tx) Now() time.Time { return tx.now }

// Log says what the change means.
func (tx *Tx) Log(event *pb.Event) { tx.events = append(tx.events, event) }

// Events returns what has been logged so far.
func (tx *Tx) Events() []*pb.Event { return tx.events }

// record writes a public record, and keeps it for the log entry.
func (tx *Tx) record(r *pb.Record) {
	tx.apply(r)
	tx.records = append(tx.records, r)
}

func (tx *Tx) apply(record *pb.Record) {
	switch r := record.GetValue().(type) {
	case *pb.Record_Chain:
		tx.touchTrust()
		tx.put(chainKey, r.Chain)
	case *pb.Record_Host:
		tx.applyHost(r.Host)
	case *pb.Record_Issuance:
		tx.applyIssuance(r.Issuance)
	case *pb.Record_Minion:
		tx.applyMinion(r.Minion)
	case *pb.Record_Master:
		tx.applyMaster(r.Master)
	case *pb.Record_MasterSigning:
		tx.put(masterSigningKey, r.MasterSigning)
	case *pb.Record_Epoch:
		tx.applyEpoch(r.Epoch)
	case *pb.Record_Waiver:
		tx.put(waiverKey(r.Waiver.GetEpochId(), r.Waiver.GetLossId()), r.Waiver)
	default:
		tx.fail(errors.New("the authority sent a kind of record that this release does not know; upgrade this frontend"))
	}
}

func (tx *Tx) put(key string, m proto.Message) {
	value, err := proto.Marshal(m)
	if err != nil {
		tx.fail(fmt.Errorf("encode %q: %w", key, err))
		return
	}
	tx.w.Put(key, value)
}

// pollInterval bounds the delay of a change whose notification was lost.
const pollInterval = 2 * time.Second

// ErrOvertaken means that the chain or a CRL changed while its successor was being made.
var ErrOvertaken = errkind.Unavailable.Errorf("another authority has just changed the CA or its CRL; try again")

// versions tell which parts of a shared store have changed.
type versions struct{ head, revocations, chain, crls int64 }

// Shared returns the store if other authorities may write to it, and else nil.
func (db *DB) Shared() store.Shared { return db.shared }

// CurrentTrust is Trust with all that any authority acknowledged before the call.
func (db *DB) CurrentTrust(ctx context.Context) (*Trust, error) {
	if err := db.CatchUp(ctx); err != nil {
		return nil, err
	}
	return db.Trust(), nil
}

// CatchUp brings Trust up to what other authorities committed before the call,
// and wakes those who wait for a change.
func (db *DB) CatchUp(ctx context.Context) error {
	if db.shared == nil {
		return nil
	}
	_, err := db.catchingUp.Do(ctx, struct{}{})
	return err
}

func (db *DB) catchUp(ctx context.Context) error {
	found, err := db.shared.Versions(ctx, store.HeadKey, revokedAtPrefix, chainKey, crlsKey)
	if err != nil {
		return err
	}
	now := versions{found[0], found[1], found[2], found[3]}
	db.seenMu.Lock()
	defer db.seenMu.Unlock()
	newTrust := now.chain != db.seen.chain || now.crls != db.seen.crls
	if newTrust {
		if err := db.reloadTrust(ctx); err != nil {
			return err
		}
	}
	if newTrust || now.revocations != db.seen.revocations {
		db.revoked.Broadcast()
	}
	if now != db.seen {
		db.changed.Broadcast()
	}
	db.seen = now
	return nil
}

func (db *DB) watchOthers(ctx context.Context) {
	for ctx.Err() == nil {
		committed := db.shared.Committed()
		if db.CatchUp(ctx) != nil {
			// Streams then fail on their next read, and go to an authority that has its database.
			db.revoked.Broadcast()
			db.changed.Broadcast()
		}
		select {
		case <-committed:
		case <-time.After(pollInterval):
		case <-ctx.Done():
		}
	}
}

// TrustLock is for whoever prepares a change of the chain or its CRLs. It keeps
// out the rest of this process. If another authority changes the chain
// meanwhile, or stores a later CRL, the change fails with ErrOvertaken.
func (db *DB) TrustLock() sync.Locker { return trustLock{db} }

type trustLock struct{ db *DB }

func (l trustLock) Lock() {
	l.db.preparing.Lock()
	if l.db.shared != nil {
		// After a failure the basis may be old, which the commit then finds.
		_ = l.db.CatchUp(context.Background())
		l.db.basis.Store(l.db.Trust())
	}
}

func (l trustLock) Unlock() {
	l.db.basis.Store(nil)
	l.db.preparing.Unlock()
}

// touchTrust comes before each write to the chain or the CRLs.
func (tx *Tx) touchTrust() {
	if tx.basis != nil && !tx.touchedTrust && !tx.basis.hasChain(tx.Chain()) {
		tx.fail(ErrOvertaken)
	}
	tx.touchedTrust = true
}

// checkLater fails the transaction unless each CRL is later than the one that
// it replaces, and reaches as far into the log. Both sets have been cut into pages.
func (tx *Tx) checkLater(stored, next []*pb.CRL) {
	for _, crl := range next {
		held := findCRL(stored, crl.GetIssuerId())
		if held == nil || bytes.Equal(held.GetDer(), crl.GetDer()) && proto.Equal(held.GetPages(), crl.GetPages()) {
			continue
		}
		old, oldErr := outlineOf(held)
		list, err := outlineOf(crl)
		// The list of an outside CA has no revision.
		behind := crl.GetRevision() != 0 && crl.GetRevision() < held.GetRevision()
		if behind || oldErr == nil && err == nil && ca.CompareCRLs(list, old) <= 0 {
			tx.fail(ErrOvertaken)
		}
	}
}
