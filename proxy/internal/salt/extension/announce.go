package extension

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
	"golang.org/x/time/rate"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/base/flow"
	"github.com/fleetpki/fleetpki/internal/salt/saltwire"
	"github.com/fleetpki/fleetpki/proxy/internal/worker"
)

const (
	maxOrder, maxBacklog = 500, 100_000
	// maxAge keeps reactors from acting on old news, when a master or its frontend has long been away.
	maxAge = 24 * time.Hour
	// echoTime is how long after Salt's own event the authority may decide on what that told of.
	echoTime, maxEchoes = 2 * time.Minute, 20_000
)

// acts are the words of salt/key. Of several for one id in one change the first wins, so that a
// key which takes the place of another is not announced as the id's end.
var (
	acts     = []string{"accept", "reject", "delete"}
	actIndex = map[pb.Action]int{pb.Action_ACTION_ACCEPTED: 0, pb.Action_ACTION_REJECTED: 1, pb.Action_ACTION_REVOKED: 1, pb.Action_ACTION_CLEANED: 2}
)

type decision struct {
	ID       string    `json:"id"`
	Act      string    `json:"act"`
	Revision uint64    `json:"revision"`
	Time     time.Time `json:"time"`
	// ByMaster means that a master asked for it.
	ByMaster bool `json:"by_master,omitempty"`
}

// decisionsIn leaves out imports, which record what was decided long ago.
func (e *Extension) decisionsIn(change *pb.Change, revision uint64) (decisions []decision) {
	place := map[string]int{}
	for _, event := range change.GetEvents() {
		id := event.GetName()
		act, decided := actIndex[event.GetAction()]
		if !decided || event.GetKind() != pb.Kind_KIND_SALT || !e.opts.Scope.Has(id) {
			continue
		}
		if i, seen := place[id]; !seen {
			place[id] = len(decisions)
			decisions = append(decisions, decision{id, acts[act], revision, change.GetTime().AsTime(), change.GetActor().GetRole() == pb.Role_ROLE_FRONTEND})
		} else if act < slices.Index(acts, decisions[i].Act) {
			decisions[i].Act = acts[act]
		}
	}
	return decisions
}

// backlog holds the decisions that the engine has yet to fire. The replica keeps no log,
// so those that have to wait are kept in a file, from which the next run takes them.
type backlog struct {
	path   string
	logger *slog.Logger

	mu sync.Mutex
	// sending is with the engine, and waiting comes after that.
	sending, waiting []decision
	// dirty means that the file has something else, and closed that nobody is left to write it later.
	dirty, closed bool
}

func openBacklog(env worker.Env) *backlog {
	b := &backlog{path: filepath.Join(env.Dir, "salt-events.json"), logger: env.Logger}
	text, err := os.ReadFile(b.path)
	if err == nil {
		err = json.Unmarshal(text, &b.waiting)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		b.logger.Warn("cannot read the salt/key events that were due, so they are not fired", "file", b.path, "cause", err)
		b.waiting, b.dirty = nil, true
	}
	return b
}

func (b *backlog) add(decisions []decision) {
	b.mu.Lock()
	b.waiting, b.dirty = append(b.waiting, decisions...), true
	if excess := len(b.waiting) - maxBacklog; excess > 0 {
		b.logger.Warn("too many salt/key events are due, so the oldest are not fired", "dropped", excess)
		b.waiting = b.waiting[excess:]
	}
	closed := b.closed
	b.mu.Unlock()
	if closed {
		b.save(true)
	}
}

// restart is for a new copy of the log, which may end before the old one did.
func (b *backlog) restart(revision uint64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for i := range b.waiting {
		b.waiting[i].Revision = min(b.waiting[i].Revision, revision)
	}
}

// next returns the same decisions until done is called. It takes only those that
// the key files reflect, since a reactor may send the minion a job.
func (b *backlog) next(filed uint64, needless func(decision) bool) []decision {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.sending) > 0 {
		return b.sending
	}
	for len(b.sending) < maxOrder && len(b.waiting) > 0 && b.waiting[0].Revision <= filed {
		if d := b.waiting[0]; time.Since(d.Time) < maxAge && !needless(d) {
			b.sending = append(b.sending, d)
		}
		b.waiting, b.dirty = b.waiting[1:], true
	}
	return b.sending
}

func (b *backlog) done() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.sending, b.dirty = nil, true
}

func (b *backlog) save(closing bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.closed = b.closed || closing; !b.dirty {
		return
	}
	var err error
	if due := slices.Concat(b.sending, b.waiting); len(due) > 0 {
		text, _ := json.Marshal(due) // It has nothing that cannot be encoded.
		err = durable.WriteFile(b.path, text, 0o600)
	} else if err = os.Remove(b.path); errors.Is(err, fs.ErrNotExist) {
		err = nil
	}
	if b.dirty = false; err != nil {
		b.logger.Warn("cannot note which salt/key events are due, so a restart may lose or repeat some", "cause", err)
	}
}

func (e *Extension) announceDecisions(ctx context.Context) {
	defer e.backlog.save(true)
	saving := rate.Sometimes{Interval: checkEvery}
	for ctx.Err() == nil {
		filed, changed := e.opts.Changed(), e.changed.Next()
		fired, err := e.announce(ctx)
		saving.Do(func() { e.backlog.save(false) })
		if err != nil && !errors.Is(err, errEngineGone) {
			flow.Sleep(ctx, retryFailed)
		} else if !fired {
			select {
			case <-e.due:
			case <-filed:
			case <-changed:
			case <-time.After(checkEvery):
			case <-ctx.Done():
			}
		}
	}
}

func (e *Extension) announce(ctx context.Context) (fired bool, err error) {
	g := e.current().engine()
	if g == nil {
		return false, nil
	}
	batch := e.backlog.next(e.opts.Mirror.Filed(), e.echoes.fired)
	if len(batch) == 0 {
		return false, nil
	}
	_, err = g.carryOut(ctx, order{Do: "announce", Decisions: batch})
	if e.noteFailure(ctx, announcing, "fire salt/key", err); err == nil {
		e.backlog.done()
	}
	return err == nil, err
}

// echoes finds the decisions whose event this master has had already. Stock salt-key and
// saltutil.revoke_auth fire theirs before the authority is asked. Those look like the engine's,
// so it counts: one up for each event on the bus, and one down for each decision.
type echoes struct {
	mu       sync.Mutex
	balances *simplelru.LRU[[2]string, balance]
}

type balance struct {
	count int
	at    time.Time
}

func newEchoes() *echoes {
	balances, _ := simplelru.NewLRU[[2]string, balance](maxEchoes, nil) // It fails only for a size below one.
	return &echoes{balances: balances}
}

// change replaces a count.
func (s *echoes) change(id, act string, next func(count int) int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	key := [2]string{id, act}
	old, _ := s.balances.Get(key)
	if time.Since(old.at) > echoTime {
		old.count = 0
	}
	s.balances.Add(key, balance{next(old.count), time.Now()})
}

// fired reports whether a decision needs no event. If it does, that is expected on the bus.
func (s *echoes) fired(d decision) (already bool) {
	s.change(d.ID, d.Act, func(count int) int {
		if already = d.ByMaster && count > 0; already {
			return 0
		}
		return min(count, 0) - 1
	})
	return already
}

// Hear notes each salt/key on the master's bus.
func (e *Extension) Hear(event saltwire.Event) {
	if event.Act != "" {
		e.echoes.change(cmp.Or(event.Accepted, event.Removed), event.Act, func(count int) int { return count + 1 })
	}
}
