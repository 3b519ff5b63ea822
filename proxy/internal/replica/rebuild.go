package replica

import (
	"context"
	"errors"
	"os"
	"slices"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/durable"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/internal/state/store"
)

// rebuild copies the authority's state under another name, and puts it in place
// only when it is whole: a mirror of half a copy would remove accepted keys.
func (r *Replica) rebuild(ctx context.Context) error {
	partial := r.partialPath()
	if err := os.RemoveAll(partial); err != nil {
		return err
	}
	if err := r.copyTo(ctx, partial, nil); err != nil {
		return errors.Join(err, os.RemoveAll(partial))
	}
	if err := r.install(partial); err != nil {
		return err
	}
	if err := r.load(ctx); err != nil {
		return err
	}
	r.link.changed.Broadcast()
	return nil
}

func (r *Replica) partialPath() string { return r.path() + ".partial" }

func (r *Replica) install(partial string) error {
	if err := os.Rename(partial, r.path()); err != nil {
		return err
	}
	return durable.SyncDir(r.opts.Dir)
}

// copyTo fails with errOldEpoch if the authority is in one of the epochs that were left.
func (r *Replica) copyTo(ctx context.Context, path string, left []string) (err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if err := durable.CheckSpace(r.opts.Dir, minSpace); err != nil {
		return err
	}
	// Asked first, so that attempts during an outage write nothing.
	snapshot, err := r.opts.Upstream.Snapshot(ctx, &pb.SnapshotRequest{})
	if err != nil {
		return err
	}
	db, err := r.openFile(ctx, path)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, db.Close()) }()

	first, last, err := loadPages(ctx, db, snapshot, left)
	if err != nil {
		return err
	}
	start := store.Position{Revision: first.GetRevision(), Hash: first.GetHash()}
	if err := db.StartAt(ctx, start); err != nil {
		return err
	}
	// The pages were read at different times; the log between them evens that out.
	stream, err := r.watch(ctx, start, false)
	if err != nil {
		return err
	}
	defer stream.close()
	for stream.revision < last.GetRevision() || db.Trust() == nil {
		if _, err := stream.applyNext(ctx, db); err != nil {
			return err
		}
	}
	return nil
}

func loadPages(ctx context.Context, db *state.DB, snapshot pb.FrontendService_SnapshotClient, left []string) (first, last *pb.Position, err error) {
	if err := rpc.EachPage(snapshot, func(page *pb.SnapshotResponse) error {
		if slices.Contains(left, page.GetEpochId()) {
			return errOldEpoch
		}
		if last = page.GetPosition(); first == nil {
			first = last
		}
		return db.Load(ctx, page.GetRecords())
	}); err != nil {
		return nil, nil, err
	}
	return first, last, nil
}
