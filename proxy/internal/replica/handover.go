package replica

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/link/rpc"
	"github.com/fleetpki/fleetpki/internal/state"
	"github.com/fleetpki/fleetpki/proxy/internal/retry"
)

// partSize keeps a message well under what the authority takes.
const partSize = 1 << 20

// handedOver is how the latest attempt ended, and at which count of occasions it began.
type handedOver struct {
	occasion uint64
	err      error
}

// callsForHandOver reports whether an update may begin an epoch, or bring back the CA of a CRL that could not be sent.
func callsForHandOver(update Update) bool {
	return update.Reset || slices.ContainsFunc(update.Changes, func(change *pb.Change) bool {
		return slices.ContainsFunc(change.GetRecords(), func(record *pb.Record) bool { return record.GetEpoch() != nil || record.GetChain() != nil })
	})
}

// owesHandOver reports whether the authority has yet to hear the holdover, and why if an attempt failed.
func (r *Replica) owesHandOver() (bool, error) {
	last := r.handedOver.Load()
	if last == nil || last.occasion != r.occasions.Load() {
		return true, nil
	}
	return last.err != nil, last.err
}

// keepHandingOver runs beside a stream, so that an authority which cannot take the holdover is still followed.
func (r *Replica) keepHandingOver(ctx context.Context, db *state.DB) {
	backoff := retry.Backoff{Max: refusedDelay}
	for {
		changed := r.published.Next()
		var again <-chan time.Time
		if owes, before := r.owesHandOver(); owes {
			occasion := r.occasions.Load()
			err := r.handOver(ctx, db)
			if ctx.Err() != nil {
				return
			}
			if err != nil {
				changed, again = nil, time.After(backoff.Next())
			}
			if err != nil && before == nil {
				r.opts.Logger.Error("cannot hand over what the restore lost; trying again", "cause", err)
			}
			r.handedOver.Store(&handedOver{occasion, err})
			r.opts.OnChange()
		}
		select {
		case <-changed:
		case <-again:
		case <-ctx.Done():
			return
		}
	}
}

// handOver calls even with nothing to say, which a restored authority waits to hear.
func (r *Replica) handOver(ctx context.Context, db *state.DB) error {
	h := r.holdover.Load()
	epoch, err := state.Read(ctx, db, (*state.View).Epoch)
	if err != nil || epoch == nil {
		return err
	}
	crls := slices.DeleteFunc(slices.Clone(h.GetCrls()), func(crl *pb.CRL) bool { return db.Trust().Chain.Find(crl.GetIssuerId()) == nil })
	if err = r.send(ctx, split(&pb.HandOverRequest{EpochId: epoch.GetId()}, crls, h.GetLosses())); err == nil {
		r.opts.Logger.Info("handed over what it remembers from before the restore", "losses", len(h.GetLosses()))
	}
	return err
}

// keepHandingOverCRLs stands in while nothing can be written, until it has succeeded once.
// The other losses can only be found by comparing the replica with a stored copy of the new epoch.
func (r *Replica) keepHandingOverCRLs(ctx context.Context) {
	if owes, _ := r.owesHandOver(); !r.changing.Load() && (!owes || len(r.holdover.Load().GetCrls()) == 0) {
		return
	}
	for backoff := (retry.Backoff{Max: refusedDelay}); ; {
		err := r.handOverCRLs(ctx)
		if err == nil || ctx.Err() != nil {
			return
		}
		r.opts.Logger.Error("cannot hand over its CRLs from before the restore; trying again", "cause", err)
		retry.Sleep(ctx, backoff.Next())
	}
}

func (r *Replica) handOverCRLs(ctx context.Context) error {
	epochID, err := r.upstreamEpoch(ctx)
	if err != nil || epochID == "" {
		return err
	}
	crls := slices.Clone(r.holdover.Load().GetCrls())
	if r.Present() {
		for _, list := range r.db.Trust().Lists {
			crls = append(crls, &pb.CRL{Der: list.Raw})
		}
	}
	// The authority passes over what its own CAs have not signed.
	retired, _ := fs.Glob(os.DirFS(r.opts.Dir), filepath.Base(r.retiredCRLPath("*")))
	for _, name := range retired {
		if der, _ := os.ReadFile(filepath.Join(r.opts.Dir, name)); len(der) > 0 {
			crls = append(crls, &pb.CRL{Der: der})
		}
	}
	return r.send(ctx, split(&pb.HandOverRequest{EpochId: epochID, CrlsOnly: true}, crls, nil))
}

// upstreamEpoch returns the id of the authority's latest restore, which each page of a snapshot has.
func (r *Replica) upstreamEpoch(ctx context.Context) (string, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	snapshot, err := r.opts.Upstream.Snapshot(ctx, &pb.SnapshotRequest{})
	if err != nil {
		return "", err
	}
	page, err := snapshot.Recv()
	return page.GetEpochId(), err
}

func (r *Replica) send(ctx context.Context, parts []*pb.HandOverRequest) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	call, err := r.opts.Upstream.HandOver(ctx)
	if err != nil {
		return err
	}
	for _, part := range parts {
		// EOF means that the authority has ended the call, and its answer says why.
		if err := call.Send(part); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return err
		}
	}
	_, err = call.CloseAndRecv()
	return err
}

func split(first *pb.HandOverRequest, crls []*pb.CRL, losses []*pb.Loss) []*pb.HandOverRequest {
	parts := []*pb.HandOverRequest{first}
	for _, crl := range crls {
		for part := range slices.Chunk(crl.GetDer(), partSize) {
			parts = append(parts, &pb.HandOverRequest{CrlPart: part})
		}
		parts[len(parts)-1].CrlComplete = true
	}
	size := partSize
	for _, loss := range losses {
		if size += proto.Size(loss); size > partSize || len(parts[len(parts)-1].GetLosses()) == rpc.MaxTargets {
			parts, size = append(parts, &pb.HandOverRequest{}), proto.Size(loss)
		}
		last := parts[len(parts)-1]
		last.Losses = append(last.Losses, loss)
	}
	return parts
}
