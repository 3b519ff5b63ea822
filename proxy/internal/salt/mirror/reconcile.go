package mirror

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/store"
	"github.com/fleetpki/fleetpki/keystore"
)

// outcome is what a round left undone.
type outcome struct {
	// rechecks is the last call of Recheck whose ids the round took.
	rechecks uint64
	// undone are the ids that are back in the queue.
	undone     []string
	failure    error
	unfinished bool
}

func (o *outcome) fail(err error) { o.failure = cmp.Or(o.failure, err) }

// reconcile makes the files of these ids what the replica says. One that fails does not stop the others.
func (m *Mirror) reconcile(ctx context.Context, ids []string, result *outcome) {
	for batch := range slices.Chunk(ids, batchSize) {
		if err := m.reconcileBatch(ctx, batch, result); err != nil {
			result.fail(err)
			m.putBack(result, batch...)
		}
	}
}

func (m *Mirror) putBack(result *outcome, ids ...string) {
	m.decided.keep(ids...)
	result.undone = append(result.undone, ids...)
}

func (m *Mirror) reconcileBatch(ctx context.Context, ids []string, result *outcome) error {
	plans, err := m.plans(ctx, ids)
	if err != nil {
		return err
	}
	// attempt keeps the plans for which a step succeeds.
	attempt := func(step func(*plan) error) {
		plans = slices.DeleteFunc(plans, func(p *plan) bool {
			err := step(p)
			if errors.Is(err, errUnfinished) {
				result.unfinished = true
			} else if err != nil {
				result.fail(err)
			}
			if err != nil {
				m.putBack(result, p.id)
			}
			return err != nil
		})
	}
	attempt(m.readFiles)
	attempt(m.clerk.hold)
	if err := m.writeAhead(ctx, plans); err != nil {
		return err
	}
	m.applyAll(ctx, plans)
	attempt(m.noteApplied)
	// This is needed even if nothing changed, since the last run may have been killed between its writes and its sync.
	if err := m.opts.Master.keys.Sync(); err != nil {
		return err
	}
	// Files that were written are put on record even during a stop.
	return m.ledger.update(context.WithoutCancel(ctx), func(w store.Writer) {
		for _, p := range plans {
			if p.had != p.want {
				writeEntry(w, mirroredTable, p.id, p.want)
			}
			if p.had != p.want || p.begun != (entry{}) {
				writeEntry(w, begunTable, p.id, entry{})
			}
		}
	})
}

func (m *Mirror) plans(ctx context.Context, ids []string) ([]*plan, error) {
	plans := make([]*plan, len(ids))
	err := m.opts.Replica.View(ctx, func(v *state.View) error {
		for i, id := range ids {
			claims := state.Claims(v.Minion(id))
			blocked := m.opts.Blocked != nil && m.opts.Blocked(id)
			if _, accepted := claims.Accepted(); accepted && blocked {
				claims, _ = claims.Revoke("") // It cannot fail with an accepted key.
			}
			claim, _ := claims.Mirror()
			if m.opts.Scope.Has(id) {
				plans[i] = &plan{id: id, claims: claims, want: entryOf(claim), blocked: blocked, revision: v.Head().Revision}
			} else {
				plans[i] = &plan{id: id, outside: true, elsewhere: entryOf(claim)}
			}
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return plans, m.ledger.view(ctx, func(r store.Reader) {
		for _, p := range plans {
			p.had, p.begun = readEntry(r, mirroredTable, p.id), readEntry(r, begunTable, p.id)
		}
	})
}

var errUnfinished = errors.New("the master may still be writing the file, or the authority deciding on it")

func (m *Mirror) readFiles(p *plan) error {
	for _, state := range decidedStates {
		f, err := m.opts.Master.read(state, p.id)
		if err != nil {
			return err
		}
		if f == nil {
			continue
		}
		// No decision ever waits for the master.
		if p.had == p.want && p.want.state != keystore.Rejected && m.unfinished(f) {
			return errUnfinished
		}
		p.files = append(p.files, f)
	}
	return nil
}

// writeAhead stores what must follow from the plans before any file is
// touched, because afterwards the disk no longer shows it.
func (m *Mirror) writeAhead(ctx context.Context, plans []*plan) error {
	local := false
	err := m.ledger.update(ctx, func(w store.Writer) {
		for _, p := range plans {
			// If the frontend is killed after writing the file, and the key is then cleaned,
			// only this entry tells the file from one that was accepted locally.
			if p.had != p.want && p.want != (entry{}) && !p.begunOnDisk() {
				writeEntry(w, begunTable, p.id, p.want)
			}
			if p.cutsOff() {
				m.cutoff.schedule(w, p.id)
			}
			if text, ok := p.acceptedLocally(); ok {
				w.Put(localTable+p.id, []byte(text))
				local = true
			}
		}
	})
	if local {
		m.offered.addAll()
	}
	return err
}

func (m *Mirror) applyAll(ctx context.Context, plans []*plan) {
	var writers errgroup.Group
	writers.SetLimit(durable.ParallelWrites)
	for _, p := range plans {
		writers.Go(func() error {
			if p.failure = ctx.Err(); p.failure == nil {
				p.failure = m.changeFiles(ctx, p)
			}
			return nil
		})
	}
	_ = writers.Wait() // Each plan holds its own failure.
}

func (m *Mirror) noteApplied(p *plan) error {
	err := p.failure
	// Of attempts that keep failing, only the one that removed the key rotates.
	if p.cutsOff() && (err == nil || m.opts.Master.isGone(p.file(keystore.Accepted))) {
		m.cutoff.keyLeft(m.applied)
	}
	if p.want != p.had {
		m.problems.Forget(unusableCheck, keyOf(p.id))
	}
	if cause := p.unusable(); cause != nil && err == nil {
		m.problems.Note(unusableCheck, keyOf(p.id),
			fmt.Errorf("the accepted key of %q has been set aside, since the authority cannot take it: %w", p.id, cause), m.timing.fade)
	} else if what := p.drift(); what != "" && err == nil {
		if p.refusal != "" {
			what += " (" + p.refusal + ")"
		}
		m.drifted(p.id, what)
	} else if err == nil && p.outside && len(p.files) > 0 && p.had == (entry{}) && m.Ready() {
		// In the first round, these are the keys that the master had before it was given a scope.
		m.drifted(p.id, "was written locally, and has been removed, since it is outside --salt-keys")
	}
	return err
}

func keyOf(id string) string { return fmt.Sprintf("the Salt key of %q", id) }

// drifted reports a local change that was undone.
func (m *Mirror) drifted(id, what string) {
	m.problems.Note(driftCheck, keyOf(id), fmt.Errorf("drift on the Salt master: the key of %q %s", id, what), m.timing.fade)
}

func (m *Mirror) changeFiles(ctx context.Context, p *plan) error {
	writeErr := m.write(ctx, p)
	if writeErr != nil && !p.cutsOff() {
		return writeErr
	}
	// A withdrawn key leaves even if the disk is too full for what replaces it.
	err := writeErr
	for _, f := range p.files {
		if f.state != p.want.state || writeErr != nil && !m.opts.Master.isGone(f) {
			err = cmp.Or(err, m.clear(ctx, p, f))
		}
	}
	return err
}

func (m *Mirror) clear(ctx context.Context, p *plan, f *keyFile) error {
	if p.ours(f) {
		return m.opts.Master.keys.Remove(f.state, f.id)
	}
	return m.setAside(ctx, f)
}

func (m *Mirror) write(ctx context.Context, p *plan) error {
	claim, ok := p.claims.Mirror()
	if !ok {
		return nil
	}
	if f := p.file(claim.State); f != nil && !p.ours(f) {
		if err := m.setAside(ctx, f); err != nil {
			return err
		}
	}
	if f := p.file(claim.State); f != nil && p.had == p.want && f.is(p.want) && !m.needsMending(f, claim.Text) {
		return nil
	}
	changed, err := m.opts.Master.keys.Write(claim.State, p.id, claim.Text)
	if err != nil || !changed {
		return err
	}
	return m.clearOffers(ctx, p)
}

// needsMending is for a file that was read as ours, and may only have the wrong mode or owner. One that has gone
// since is left to the next round. To write it now would undo a deletion, with no request and no report.
func (m *Mirror) needsMending(f *keyFile, text string) bool {
	if m.opts.Master.keys.Holds(f.state, f.id, text) {
		return false
	}
	if !durable.Exists(m.opts.Master.path(f)) {
		m.decided.add(f.id)
		return false
	}
	return true
}

// clearOffers removes what a decision has made obsolete, since on newer masters
// a pending file hides the accepted one. A key that is news is left to be offered.
func (m *Mirror) clearOffers(ctx context.Context, p *plan) error {
	for _, state := range offeredStates {
		f, err := m.opts.Master.read(state, p.id)
		if err != nil {
			return err
		}
		if f == nil || m.unfinished(f) {
			continue
		}
		if key, keyErr := f.key(); keyErr != nil {
			err = m.setAside(ctx, f)
		} else if holds(p.claims, key) {
			err = m.opts.Master.removeIfUnchanged(f)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// holds reports whether offering key would change nothing in claims.
func holds(claims keystore.Claims, key keystore.Key) bool {
	next, err := claims.Offer(key)
	return err == nil && slices.Equal(next, claims)
}

// sweep reconciles every id that the replica, the ledger or the disk knows, a batch
// at a time, and returns how many there were.
func (m *Mirror) sweep(ctx context.Context, result *outcome) (visited int) {
	visit := func(ids []string) {
		visited += len(ids)
		m.reconcile(ctx, ids, result)
		// A revocation does not wait for the end of a long sweep.
		if urgent := m.decided.takeIDs(); len(urgent) > 0 {
			m.reconcile(ctx, urgent, result)
			_ = m.enforce(ctx) // It is reported, and tried again after the sweep.
		}
	}
	visitUndecided := func(ids []string) error {
		err := m.opts.Replica.View(ctx, func(v *state.View) error {
			ids = slices.DeleteFunc(ids, func(id string) bool {
				_, mirrored := state.Claims(v.Minion(id)).Mirror()
				return mirrored && m.opts.Scope.Has(id)
			})
			return nil
		})
		if err == nil {
			visit(ids)
		}
		return err
	}
	// What has to go comes first, because it is what lets the wrong minions in.
	for _, err := range []error{
		m.ledger.eachPage(ctx, mirroredTable, visitUndecided),
		m.opts.Master.eachFile(decidedStates, visitUndecided),
		m.eachDecided(ctx, visit),
	} {
		if err != nil {
			result.fail(err)
			m.decided.keepAll()
		}
	}
	return visited
}

func (m *Mirror) eachDecided(ctx context.Context, visit func([]string)) error {
	decided := state.Range{States: []pb.State{pb.State_STATE_ACCEPTED, pb.State_STATE_REJECTED}, Limit: batchSize}
	return state.EachPage(ctx, m.opts.Replica, decided, (*state.View).Minions, (*pb.Minion).GetId, func(minions []*pb.Minion) error {
		var ids []string
		for _, minion := range minions {
			if m.opts.Scope.Has(minion.GetId()) {
				ids = append(ids, minion.GetId())
			}
		}
		visit(ids)
		return nil
	})
}

// eachFile visits the names in some key directories, in batches without repeats.
func (m *Master) eachFile(states []keystore.State, visit func([]string) error) error {
	for _, state := range states {
		var ids []string
		for id, err := range m.keys.IDs(state) {
			if err != nil {
				return err
			}
			if ids = append(ids, id); len(ids) < batchSize {
				continue
			}
			if err := visit(ids); err != nil {
				return err
			}
			ids = nil
		}
		if err := visit(ids); err != nil {
			return err
		}
	}
	return nil
}
