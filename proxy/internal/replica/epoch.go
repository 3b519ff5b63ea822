package replica

import (
	"context"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/durable"
	"github.com/fleetpki/fleetpki/internal/state"
)

var errOldEpoch = errors.New("the authority is in no new epoch")

// changeEpoch replaces the replica with a copy of an authority that was
// restored. For a log that merely went backwards it returns conflict.
func (r *Replica) changeEpoch(ctx context.Context, conflict error) error {
	epoch, err := state.Read(ctx, r.db, (*state.View).Epoch)
	if err != nil {
		return err
	}
	left := slices.Concat(r.holdover.Load().GetLeftEpochIds(), epoch.GetEarlierIds(), []string{"", epoch.GetId()})
	slices.Sort(left)
	left = slices.Compact(left)

	r.changing.Store(true)
	defer r.changing.Store(false)
	partial := r.partialPath()
	if err := os.RemoveAll(partial); err != nil {
		return err
	}
	if err = r.copyTo(ctx, partial, left); err == nil {
		err = r.holdOver(ctx, partial, left)
	}
	if err == nil {
		return r.swap(ctx, partial)
	}
	if errors.Is(err, errOldEpoch) {
		err = conflict
	}
	return errors.Join(err, os.RemoveAll(partial))
}

// holdOver stores what the replica knows and the copy at path lacks.
func (r *Replica) holdOver(ctx context.Context, path string, left []string) (err error) {
	restored, err := r.openFile(ctx, path)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, restored.Close()) }()
	losses := map[string]*pb.Loss{}
	if err := restored.View(ctx, func(next *state.View) error {
		for _, loss := range r.holdover.Load().GetLosses() {
			carried := &pb.Loss{Issuance: loss.GetIssuance(), Certificate: loss.GetCertificate(), MinionId: loss.GetMinionId(), Key: loss.GetKey(), OnRecord: next.Knows(loss)}
			losses[state.LossID(loss)] = carried
		}
		return r.db.View(ctx, func(old *state.View) error {
			for _, loss := range old.Losses(next, r.opts.Now()) {
				losses[state.LossID(loss)] = loss
			}
			return nil
		})
	}); err != nil {
		return err
	}
	kept := &pb.Holdover{LeftEpochIds: left}
	for _, id := range slices.Sorted(maps.Keys(losses)) {
		kept.Losses = append(kept.Losses, losses[id])
	}
	for id, list := range r.Trust().Lists {
		kept.Crls = append(kept.Crls, &pb.CRL{IssuerId: id, Der: list.Raw})
	}
	return r.saveHoldover(kept)
}

// swap keeps the old replica, which may be the only account of the lost changes. Readers wait meanwhile.
func (r *Replica) swap(ctx context.Context, partial string) error {
	r.mu.Lock()
	_ = r.db.Close() // All that it holds is on disk.
	r.db = nil
	var head uint64
	moved, err := durable.SetAside(r.path(), filepath.Join(r.opts.Dir, asideDirName))
	if err == nil {
		err = r.install(partial)
	}
	if err == nil {
		r.db, head, err = r.openWhole(ctx)
	}
	r.mu.Unlock()
	if err != nil {
		return err
	}
	r.publish(ctx, Update{Revision: head, Reset: true})
	r.opts.Logger.Warn("the authority was restored from a backup; following it, and enforcing the revocations that it lacks until `fleetpki settle`",
		"unsettled", len(r.holdover.Load().GetLosses()), "old_replica", moved)
	r.link.changed.Broadcast()
	return nil
}
