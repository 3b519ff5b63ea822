package saltmirror

import (
	"context"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/keystore"
)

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
				return mirrored
			})
			return nil
		})
		if err == nil {
			visit(ids)
		}
		return err
	}
	// What has to go comes first, because it is what admits the wrong minions.
	for _, err := range []error{
		m.eachMarked(ctx, visitUndecided),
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
	page := state.Range{States: []pb.State{pb.State_STATE_ACCEPTED, pb.State_STATE_REJECTED}, Limit: batchSize}
	for {
		var ids []string
		err := m.opts.Replica.View(ctx, func(v *state.View) error {
			for _, minion := range v.Minions(page) {
				ids = append(ids, minion.GetId())
			}
			return nil
		})
		if err != nil || len(ids) == 0 {
			return err
		}
		page.After = ids[len(ids)-1]
		visit(ids)
	}
}

func (m *Mirror) eachMarked(ctx context.Context, visit func([]string) error) error {
	for after := ""; ; {
		ids, err := m.ledger.page(ctx, mirroredTable, after)
		if err != nil || len(ids) == 0 {
			return err
		}
		after = ids[len(ids)-1]
		if err := visit(ids); err != nil {
			return err
		}
	}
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
