package admission

import (
	"context"
	"fmt"
	"strings"
	"sync"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/commit"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

// maxKeysPerFrontend lets a whole batch of offers queue, and leaves half of the queue to other masters.
const maxKeysPerFrontend = maxAsking / 2

// ErrProgramBusy means that the queue has no place for a key.
var ErrProgramBusy = errkind.Exhausted.Errorf("the policy program is busy with other keys; try again shortly")

// saltQuestions are the Salt keys that are with the policy program. A master offers hundreds in one
// call, which could not wait for them all: each is stored as pending, and accepted when its answer comes.
// The queue is apart from Puppet's, whose requests have callers that wait.
type saltQuestions struct {
	queue policyQueue
	// open holds each *Question by its questionKey, so that a minion which keeps knocking has one.
	open sync.Map

	// working ends when the gate is closed.
	working context.Context
	stop    context.CancelFunc
	running sync.WaitGroup
}

type questionKey struct{ id, identity string }

// Question is a Salt key's place in the policy program's queue.
type Question struct {
	gate   *Gate
	caller commit.Caller
	config *Config
	id     string
	key    keystore.Key
	repeat bool

	leave    func()
	asked    sync.Once
	answered chan struct{}
}

// QueueKey finds a place for a key that is about to be recorded, or fails if there is none. The caller must
// call Ask after its commit, whatever came of that. The question is nil if the program has no say on the key.
func (g *Gate) QueueKey(ctx context.Context, caller commit.Caller, lists SaltLists, id string, key keystore.Key) (*Question, error) {
	if !lists.asksProgram(id) {
		return nil, nil
	}
	claims, err := state.Read(ctx, g.commit.DB, func(v *state.View) keystore.Claims { return state.Claims(v.Minion(id)) })
	if err != nil || len(claims) > 0 && !waitsAlone(claims, key) {
		return nil, err
	}
	if earlier, ok := g.salt.open.Load(questionKey{id, key.Identity}); ok {
		return earlier.(*Question), nil
	}
	q := &Question{gate: g, caller: caller, config: lists.config, id: id, key: key, repeat: len(claims) > 0, answered: make(chan struct{})}
	var ok bool
	if q.leave, ok = g.salt.queue.enter(caller.Frontend, maxKeysPerFrontend, q.repeat); !ok {
		return nil, ErrProgramBusy
	}
	return q, nil
}

func waitsAlone(claims keystore.Claims, key keystore.Key) bool {
	return len(claims) == 1 && claims[0].Identity == key.Identity && claims[0].State == keystore.Pending
}

// Ask has the program decide on the key, and returns at once.
func (q *Question) Ask() {
	if q == nil {
		return
	}
	q.asked.Do(func() {
		all, key := &q.gate.salt, questionKey{q.id, q.key.Identity}
		all.open.Store(key, q)
		all.running.Go(func() {
			defer close(q.answered)
			defer all.open.CompareAndDelete(key, q)
			defer q.leave()
			if err := q.settle(all.working); err != nil && all.working.Err() == nil {
				q.gate.commit.QuotaLog().Error("could not decide on a Salt key, which waits until its minion asks again", "name", q.id, "error", err)
			}
		})
	})
}

// Await returns once the answer is carried out, or in time for the caller's reply. It gives up the caller's slot.
func (q *Question) Await(ctx context.Context, slot *Slot) {
	slot.Release()
	ctx, cancel := beforeReply(ctx)
	defer cancel()
	select {
	case <-q.answered:
	case <-ctx.Done():
	}
}

func (q *Question) settle(ctx context.Context) error {
	g := q.gate
	waits, err := state.Read(ctx, g.commit.DB, func(v *state.View) bool { return waitsAlone(state.Claims(v.Minion(q.id)), q.key) })
	if err != nil || !waits {
		return err
	}
	// A "--" before it would move the id from where a script looks for it.
	verdict := ca.Verdict{Reason: "an id that begins with a dash could pass for an option, so the policy program is not asked; accept it by hand"}
	if !strings.HasPrefix(q.id, "-") {
		verdict = q.config.saltProgram.RunProgram(ctx, q.id, []byte(q.key.Text))
	}
	g.logOutput(q.id, verdict)
	if !verdict.Sign && q.repeat {
		return nil // Its first refusal is on record.
	}
	// A reload or a new line of the autoreject list may have come meanwhile, and so may a rival or an admin.
	if config := g.config(); config.SaltAutosign != q.config.SaltAutosign || !config.SaltLists().asksProgram(q.id) {
		return nil
	}
	_, err = g.commit.Change(ctx, q.caller, func(tx *state.Tx) error {
		if claims := state.Claims(tx.Minion(q.id)); waitsAlone(claims, q.key) {
			if d := g.AcceptKey(tx, q.id, claims, q.key.Identity, Autosign{verdict.Sign, verdict.Reason}); d.Outcome != Admit && !q.repeat {
				tx.PutRefusal(q.caller.Actor(), commit.Refusal(pb.Kind_KIND_SALT, q.id, fmt.Errorf("not autosigned: %w", d.Reason)))
			}
		}
		return nil
	})
	return err
}

// Close kills the policy programs that decide on Salt keys. Those keys go on waiting.
func (g *Gate) Close() {
	g.salt.stop()
	g.salt.running.Wait()
}
