package replica

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
	"github.com/fleetpki/fleetpki/internal/link/datadir"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/store"
	"github.com/fleetpki/fleetpki/internal/state/store/bolt"
	"github.com/fleetpki/fleetpki/proxy/internal/worker"
)

const fileName = "replica.db"

var errAbsent = errkind.Unavailable.Errorf("this frontend has yet to copy the authority's state; try again shortly")

// Options say where a replica lives and what it follows.
type Options struct {
	worker.Env
	Reporter Reporter
	Now      func() time.Time
}

// Reporter supplies what the frontend tells the authority about itself.
type Reporter interface {
	Report() *pb.Report
	// Changed returns a channel that is closed when Report may have changed.
	Changed() <-chan struct{}
}

// Update tells an observer that the replica has moved on.
type Update struct {
	Revision uint64
	Changes  []*pb.Change
	// Reset means that Changes is incomplete, so anything may be different.
	Reset bool
}

// ByPerson reports whether an admin or a user of the salt-api made a change, and no rule, token or host.
func ByPerson(change *pb.Change) bool {
	role := change.GetActor().GetRole()
	return role == pb.Role_ROLE_ADMIN || role == pb.Role_ROLE_USER
}

// Touches reports whether the update may have changed a record for which match holds. A reset may have changed any.
func (u Update) Touches(match func(*pb.Record) bool) bool {
	return u.Reset || slices.ContainsFunc(u.Changes, func(change *pb.Change) bool { return slices.ContainsFunc(change.GetRecords(), match) })
}

// Replica is safe for concurrent use. It outlives its database file, which it
// replaces when that turns out to be damaged.
type Replica struct {
	opts       Options
	observers  []func(Update)
	link       *link
	damage     chan error
	checkpoint checkpoint // only Open and Run use it

	trust    atomic.Pointer[state.Trust]
	revision atomic.Uint64
	// writeFailure is set from a write that failed until the replica has caught up.
	writeFailure atomic.Pointer[pb.Problem]

	holdover atomic.Pointer[holdover]
	// servedFrom is what trust was made of, and changing is set during a change of epoch.
	servedFrom trustSource
	changing   atomic.Bool
	released   lastRelease // only Open and Run use it
	// triggers counts the updates that call for a hand-over.
	triggers   atomic.Uint64
	handedOver atomic.Pointer[handedOver]
	published  flow.Signal

	mu sync.RWMutex
	db *state.DB // nil until there is a whole copy; only Run replaces it
}

// Open opens the stored replica if there is a sound one, and needs no network.
func Open(ctx context.Context, opts Options) (*Replica, error) {
	r := &Replica{opts: opts, link: &link{logger: opts.Logger, dir: opts.Dir, started: time.Now()}, damage: make(chan error, 1)}
	if err := r.loadHoldover(); err != nil {
		return nil, err
	}
	if _, err := os.Lstat(r.path()); errors.Is(err, fs.ErrNotExist) {
		// Removing the replica is how an operator has a frontend forget.
		return r, os.RemoveAll(r.checkpointPath())
	}
	err := r.readCheckpoint()
	if err == nil {
		err = r.load(ctx)
	}
	if state.IsDamage(err) {
		err = r.setAside(err)
	}
	if err != nil {
		return nil, err
	}
	r.probeDisk(ctx)
	return r, nil
}

func (r *Replica) path() string { return filepath.Join(r.opts.Dir, fileName) }

func (r *Replica) openFile(ctx context.Context, path string) (*state.DB, error) {
	backend, err := bolt.Open(path)
	if err == nil {
		backend, err = withChecksum(ctx, backend)
	}
	if err != nil {
		return nil, err
	}
	db, err := state.Open(ctx, backend, r.opts.Now)
	if errors.Is(err, store.ErrFormat) {
		// Even a file in another release's format can simply be copied again.
		return nil, fmt.Errorf("%w: %w", bolt.ErrDamaged, err)
	}
	return db, err
}

// load starts to serve from the replica's file.
func (r *Replica) load(ctx context.Context) error {
	db, head, err := r.openWhole(ctx)
	if err != nil {
		return err
	}
	r.mu.Lock()
	r.db = db
	r.mu.Unlock()
	r.publish(ctx, Update{Revision: head, Reset: true})
	return nil
}

func (r *Replica) openWhole(ctx context.Context) (_ *state.DB, revision uint64, err error) {
	db, err := r.openFile(ctx, r.path())
	if err != nil {
		return nil, 0, err
	}
	head, err := state.Read(ctx, db, (*state.View).Head)
	if err == nil && db.Trust() == nil {
		err = fmt.Errorf("%w: it holds no whole CA chain", bolt.ErrDamaged)
	}
	if err == nil && (checkpoint{db.Trust().Generation, head.Revision}).before(r.checkpoint) {
		err = errBehindCheckpoint
	}
	if err != nil {
		return nil, 0, errors.Join(err, db.Close())
	}
	return db, head.Revision, nil
}

func (r *Replica) setAside(cause error) error {
	_ = r.Close() // A damaged file may well fail to close.
	moved, err := durable.SetAside(r.path(), datadir.Dir(r.opts.Dir).SetAside())
	if err != nil {
		return fmt.Errorf("the replica is unusable (%s): %w", cause.Error(), err)
	}
	// No reader is left, so what waits is a complaint about the same file.
	if len(r.damage) > 0 {
		cause = errors.Join(cause, <-r.damage)
	}
	r.opts.Logger.Warn("the replica is damaged, so it was set aside and will be copied from the authority again", "cause", cause, "moved_to", moved)
	return nil
}

// Close closes the file. Run must have returned.
func (r *Replica) Close() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	db := r.db
	if r.db = nil; db == nil {
		return nil
	}
	return db.Close()
}

// Observe has fn told of each update, once it can be read. It must be called
// before Run, and fn must not block.
func (r *Replica) Observe(fn func(Update)) { r.observers = append(r.observers, fn) }

func (r *Replica) publish(ctx context.Context, update Update) {
	r.raiseCheckpoint(update)
	r.keepRetiredCRLs()
	r.release(ctx, update)
	// Either may begin an epoch, or bring back the CA of a CRL that could not be sent.
	if update.Touches(func(record *pb.Record) bool { return record.GetEpoch() != nil || record.GetChain() != nil }) {
		r.triggers.Add(1)
	}
	r.trust.Store(r.servedTrust())
	r.revision.Store(update.Revision)
	for _, observe := range r.observers {
		observe(update)
	}
	r.published.Broadcast()
}

// Revision returns the last change in the replica.
func (r *Replica) Revision() uint64 { return r.revision.Load() }

// Trust returns the chain and CRLs, or nil if there have been none. They stay
// while a damaged replica is being replaced.
func (r *Replica) Trust() *state.Trust { return r.trust.Load() }

// Present reports whether there is a whole copy to read, and so a Trust.
func (r *Replica) Present() bool {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return r.db != nil && r.Trust() != nil
}

// use lends the database to fn, which must only read. It fails with Unavailable
// while there is none, and has one replaced in which fn meets damage.
func (r *Replica) use(fn func(*state.DB) error) error {
	r.mu.RLock()
	defer r.mu.RUnlock()
	if r.db == nil {
		return errAbsent
	}
	err := fn(r.db)
	if !state.IsDamage(err) {
		return err
	}
	select {
	case r.damage <- err:
	default:
	}
	return errAbsent
}

// View runs fn on a consistent snapshot, through use. A Salt key whose
// revocation a restore lost reads as rejected.
func (r *Replica) View(ctx context.Context, fn func(*state.View) error) error {
	return r.use(func(db *state.DB) error {
		// Taken first: an entry leaves the deny list only after the replica has the record that replaces it.
		denied := r.holdover.Load().denied
		return db.View(ctx, func(v *state.View) error {
			denied.Cover(v)
			return fn(v)
		})
	})
}

const (
	checkpointFileName = "replica.mark"
	checkpointFormat   = "crls %d revision %d\n"
)

// errBehindCheckpoint is damage in a stored copy, and a conflict in one just taken from the authority.
var errBehindCheckpoint = errkind.Conflict.Errorf("%w: it is older than what this frontend has served", bolt.ErrDamaged)

// checkpoint is how far a frontend has served. It is kept outside the replica, an older
// copy of which is sound in itself, and would let revoked hosts back in.
type checkpoint struct{ generation, revision uint64 }

// before goes by the CRLs first, since their generation grows even across a restore.
func (m checkpoint) before(other checkpoint) bool {
	return cmp.Or(cmp.Compare(m.generation, other.generation), cmp.Compare(m.revision, other.revision)) < 0
}

func (r *Replica) checkpointPath() string { return filepath.Join(r.opts.Dir, checkpointFileName) }

func (r *Replica) readCheckpoint() error {
	text, err := textfile.ReadRegular(r.checkpointPath())
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	var m checkpoint
	if _, err := fmt.Sscanf(string(text), checkpointFormat, &m.generation, &m.revision); err != nil {
		return fmt.Errorf("%s is %w, so the replica's age is unknown", r.checkpointPath(), bolt.ErrDamaged)
	}
	r.checkpoint = m
	return nil
}

// raiseCheckpoint comes before an update is served. Enrolments alone cost no further sync.
func (r *Replica) raiseCheckpoint(update Update) {
	next := checkpoint{r.db.Trust().Generation, update.Revision}
	matters := next.generation != r.checkpoint.generation || update.Touches(func(record *pb.Record) bool { return record.GetMinion() != nil })
	if !matters || !r.checkpoint.before(next) {
		return
	}
	// A revocation is enforced even so.
	if err := durable.Overwrite(r.checkpointPath(), fmt.Appendf(nil, checkpointFormat, next.generation, next.revision), 0o600); err != nil {
		r.opts.Logger.Warn("cannot note how far the replica has come, so an older copy of it might go unnoticed", "cause", err)
		return
	}
	r.checkpoint = next
}
